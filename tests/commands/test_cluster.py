import json
import re

from click.testing import CliRunner

from orchestrator.cli import main
from tests.launch.cluster_files.editing import CLUSTER, edited
from tests.support.runs import toy, written


def invoked(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_check_prints_nodes_and_gpus_and_as_json_nothing_else():
    assert "Nodes: 1 to 3. GPUs: 0 to 8." in invoked("cluster", "check", CLUSTER / "aws.yaml").stdout
    found = json.loads(invoked("cluster", "check", CLUSTER / "aws-spot.yaml", "--json").stdout)
    assert found["node_types"][2] == {
        **{"name": "l4", "machine": "g6.12xlarge", "head": False, "spot": True},
        **{"min_nodes": 0, "max_nodes": 4, "cpus": 48, "gpus": 4, "accelerator": "L4"},
    }
    assert len(found["placeholders"]) == (CLUSTER / "aws-spot.yaml").read_text().split("\n\n", 1)[1].count("replace-me")


def test_check_exits_2_for_a_file_that_is_wrong_or_absent(tmp_path):
    path, line = edited(tmp_path, "aws.yaml", "GPU: 4", "gpu: 4")
    wrong = invoked("cluster", "check", path, "--json")
    assert (wrong.exit_code, f"{path}:{line}: " in json.loads(wrong.stdout)["error"]) == (2, True)
    absent = invoked("cluster", "check", tmp_path / "absent.yaml")
    assert (absent.exit_code, "cannot read" in absent.stderr) == (2, True)


def test_plan_is_for_the_workers_that_the_cluster_would_give(tmp_path):
    values = toy("Sentences", tmp_path / "run", resources={"gpus": "auto", "workers": {"min": 2, "max": 100}})
    values["training"]["global_batch_size"] = 16
    config = written(values, tmp_path / "config.yaml")
    answer = invoked("plan", config, "training.micro_batch_size=1", "--cluster", CLUSTER / "aws.yaml", "--json")
    plan = json.loads(answer.stdout)
    assert (plan["workers"], plan["device"], plan["accumulation"]) == (8, "cuda", 2)
    assert plan["cluster"]["node_types"] == [{"name": "gpu", "nodes": 2, "workers": 8}]
    words = " ".join(answer.stderr.split())
    assert re.search(r"8 workers on 2 nodes.* gpu \(g5.12xlarge\).* 2 workers on 1 node", words)
    assert not (tmp_path / "run").exists()


def test_plan_exits_2_where_the_config_does_not_fit_or_the_file_does_not_say(tmp_path):
    config = written(
        toy("Sentences", tmp_path / "run", resources={"gpus": "auto", "workers": 9}), tmp_path / "config.yaml"
    )
    too_many = invoked("plan", config, "--cluster", CLUSTER / "gcp.yaml")
    assert too_many.exit_code == 2
    assert too_many.stderr.startswith(f"{config}:")
    assert re.search("9 workers .* at most 8", too_many.stderr)
    unstated = invoked("plan", config, "--cluster", edited(tmp_path, "aws.yaml", "GPU: 4, ", "")[0])
    assert (unstated.exit_code, "its gpu nodes" in unstated.stderr) == (2, True)

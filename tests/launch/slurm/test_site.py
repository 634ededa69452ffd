"""Training under a real SLURM. Its GPUs are only numbers, so the tensors stay on the CPU."""

import json
import re
import sys

import pytest

import orchestrator
from tests.support.command import wait_until
from tests.support.plain import largest_difference
from tests.support.runs import result, rows, toy, weights, written
from tests.support.slurm import ORCHESTRATOR, TELLING_STATUS, finish

pytestmark = pytest.mark.ray

USERS_SCRIPT = """
import os, orchestrator
result = orchestrator.run("config.yaml")
task, gpu = os.environ["SLURM_PROCID"], os.environ["CUDA_VISIBLE_DEVICES"]
print(f"task {task} has {gpu}, got {result.steps}")
"""


def project(folder, trouble=None):
    """A config that was written for one worker on a laptop."""
    folder.mkdir(exist_ok=True)
    if trouble:
        (folder / "trouble").write_text(trouble)
    config = toy(
        "Troubled",
        folder / "run",
        {"trouble_file": str(folder / "trouble"), "at": 5, "dropout": 0.3, "size": 797, "validation": 9},
        training={"duration": "4 epochs", "micro_batch_size": 2},
        optimizer={"name": "adamw", "lr": 0.01, "warmup": "10 steps", "schedule": "cosine"},
        resources={"workers": 1, "gpus": "auto"},
    )
    written(config, folder / "config.yaml")
    return folder


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    config = project(tmp_path_factory.mktemp("local")) / "config.yaml"
    return orchestrator.run(config, ["resources.gpus=none"], in_process=True).output


def workers(printed):
    return sorted(
        re.findall(r"rank \d: host (\w+), process \d+, GPU (\d), which is (cuda:\d) under \w+=(\S+)", printed)
    )


def test_two_jobs_share_a_node_and_each_gives_the_local_runs_weights_on_its_own_gpus(slurm, local, tmp_path):
    slow, quick = project(tmp_path / "slow", "dawdle"), project(tmp_path / "quick")
    (quick / "train.py").write_text(USERS_SCRIPT)
    on_node1 = ["srun", "--nodelist=node1", "--nodes=1", "--ntasks=2"]
    first = slurm.start(slow, *on_node1, "--gpus-per-node=2", *TELLING_STATUS, *ORCHESTRATOR, "run", "config.yaml")
    wait_until(lambda: (slow / "run").exists() or first.poll() is not None)
    second = slurm.start(quick, *on_node1, "--gpus-per-task=1", sys.executable, "train.py")
    by_script = finish(second)
    assert first.poll() is None, finish(first)
    (slow / "trouble").unlink()
    by_command = finish(first)

    assert workers(by_command) == [("node1", "0", "cuda:0", "0,1"), ("node1", "1", "cuda:1", "0,1")]
    assert workers(by_script) == [("node1", "2", "cuda:0", "2,3"), ("node1", "3", "cuda:1", "2,3")]
    assert sorted(re.findall(r"task \d: \d+", by_command)) == ["task 0: 0", "task 1: 0"]
    assert sorted(re.findall(r"task \d has .*", by_script)) == ["task 0 has 2, got 400", "task 1 has 3, got 400"]
    for folder, printed in ((slow, by_command), (quick, by_script)):
        assert largest_difference(weights(folder / "run"), weights(local)) < 1e-12
        assert printed.count("Training on 2 devices with dtype float64: world size 2, gloo, master address 127.") == 1
        assert printed.count("Completed at step 400") == printed.count("resources.workers is set aside") == 1
    assert slurm.leftovers() == []


def test_a_job_on_two_hosts_is_warned_saves_is_requeued_and_ends_with_the_unbroken_runs_weights(slurm, local, tmp_path):
    project(tmp_path, "dawdle")
    options = ["--nodes=2", "--gpus-per-node=1", "--time=30", "--submit", "--json"]
    printed = slurm.run(tmp_path, *ORCHESTRATOR, "slurm", "config.yaml", *options)
    job = json.loads(printed[printed.index("{") :])["job_id"]
    log = tmp_path / f"slurm-{job}.out"

    wait_until(lambda: (tmp_path / "trouble.met").exists() or (log.exists() and "srun: error" in log.read_text()))
    slurm.run(tmp_path, "scancel", "--signal=USR1", job)
    slurm.wait_until(job, "PENDING", "COMPLETED", "FAILED")
    stopped = result(tmp_path / "run")
    assert stopped["status"] == "interrupted", log.read_text()
    assert 3 <= stopped["steps"] < 400
    (tmp_path / "trouble").unlink()
    ended = slurm.wait_until(job, "COMPLETED", "FAILED")

    printed = log.read_text()
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), printed
    assert f"Job {job} is requeued" in printed
    assert f"Resuming from the checkpoint at step {stopped['steps']}." in printed
    assert workers(printed) == [("node1", "0", "cuda:0", "0")] * 2 + [("node2", "0", "cuda:0", "0")] * 2
    assert printed.count("world size 2, gloo, master address 10.77.0.") == 2
    assert largest_difference(weights(tmp_path / "run"), weights(local)) < 1e-12
    assert rows(tmp_path / "run") == [pytest.approx(row, abs=1e-12) for row in rows(local)]
    assert slurm.leftovers() == []

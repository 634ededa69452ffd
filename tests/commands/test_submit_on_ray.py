"""Jobs on a real head with a token, which sees neither the project nor this package."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import plain
from tests.support.clusters import Cluster
from tests.support.heads import Tunnel, blind_to, build_wheel, python_without_us, start_with_dashboard
from tests.support.programs import need_namespaces
from tests.support.runs import TOYS, column, result, toy, weights, written

pytestmark = pytest.mark.ray

SECRET = "hunter2$HOME${HOME}'; \\ $$x"
TASK = """
import os
from pathlib import Path
from gated import Gated

class Reading(Gated):
    def __init__(self, gate):
        assert Path("data/size.txt").samefile(Path(__file__).parent / "data/size.txt")
        super().__init__(gate, size=int(Path("data/size.txt").read_text()))

    def loss(self, model, batch):
        if "PASSWORD" in os.environ:
            from only_in_the_index import ONE
            self.gate.with_name(f"seen-by-{os.getpid()}").write_text(f"{ONE} {os.environ['PASSWORD']}")
        return super().loss(model, batch)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need_namespaces()
    python = python_without_us(tmp_path_factory.mktemp("python"))
    with Cluster({"PYTHONPATH": None}) as started:
        started.laptop = tmp_path_factory.mktemp("laptop")
        start_with_dashboard(started, blind_to([started.laptop], python))
        yield started


@pytest.fixture
def tmp_path(cluster, tmp_path):
    """The project, where commands start."""
    (folder := cluster.laptop / tmp_path.name).mkdir()
    for file in (TOYS, TOYS.with_name("gated.py")):
        shutil.copy(file, folder)
    return folder


@pytest.fixture
def ours(command, cluster):
    def start(*arguments, **variables):
        return command(*arguments, environment=cluster.environment | {"RAY_ADDRESS": cluster.url} | variables)

    return start


def write_config(folder, task, options=None, **sections):
    values = toy("", "runs/toy", options, resources={"workers": 2}, **sections)
    values["task"]["name"] = task
    written(values, folder / "config.yaml")


def logged_steps(text):
    return [int(step) for step in re.findall(r"^step +(\d+)/60", text, re.MULTILINE)]


def test_a_job_outlasts_its_follower_saves_when_stopped_and_resumes_to_a_plain_loops_weights(ours, cluster, tmp_path):
    """One test, since each job takes long to start. The first needs a package and a secret, and the second neither."""
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/size.txt").write_text("29")
    (tmp_path / ".gitignore").write_text("data/\n")
    build_wheel(index := cluster.scratch / "index", "only_in_the_index", "ONE = 1")
    (tmp_path / "needs.txt").write_text(f"--no-index\n--find-links {index}\nonly-in-the-index\nnumpy")
    (gate := cluster.scratch / "gate").write_text("4")
    write_config(tmp_path, "task.py:Reading", {"gate": str(gate)}, training={"duration": "60 steps"})
    submit = ["submit", "config.yaml", "--include", "data"]
    with_extras = [*submit, "--requirements", "needs.txt", "--env", "PASSWORD"]
    output = Path(f"{cluster.scratch}/orchestrator-runs{tmp_path}/runs/toy")

    first = ours(*with_extras, "--detach", "--json", PASSWORD=SECRET).finish(0)
    job = json.loads(first.stdout)["job"]
    assert first.stderr.count(f"{output} on") == first.stderr.count("lacks only-in-the-index,") == 1

    tunnel = Tunnel(cluster.dashboard_port)
    follower = ours(*with_extras, "--address", tunnel.url, PASSWORD=SECRET)
    follower.wait_until(lambda: 2 in logged_steps(follower.stdout))
    assert f"{job} is already running" in follower.stdout
    tunnel.cut()
    follower.wait_until(lambda: "Trying again" in follower.stdout)
    tunnel.is_cut = False
    gate.write_text("8")
    follower.wait_until(lambda: logged_steps(follower.stdout.partition("Connected again")[2]))
    follower.press_ctrl_c()
    assert f"jobs stop {job}" in follower.finish(130).stdout
    tunnel.close()
    seen = logged_steps(follower.stdout)
    assert seen == list(range(1, len(seen) + 1))
    assert follower.stdout.count("Training on 2 devices") == 1
    assert [file.read_text() for file in cluster.scratch.glob("seen-by-*")] == [f"1 {SECRET}"] * 2

    watcher, stop = ours("jobs", "logs", job, "--follow"), ours("jobs", "stop", job, "--json")
    watcher.wait_until(lambda: "Stopping" in watcher.stdout)
    gate.write_text("1000")
    stopped = json.loads(stop.finish(0).stdout)
    steps = stopped["result"]["steps"]
    assert (stopped["status"], stopped["result"]["status"]) == ("stopped", "interrupted")
    assert len(seen) <= steps < 60
    assert f"Interrupted at step {steps}" in watcher.finish(143).stdout

    gate.unlink()
    resumed = ours(*submit, "resources.workers=1", "--json").finish(0)
    answer = json.loads(resumed.stdout)
    assert answer == result(output) | {"job": answer["job"]}
    assert re.search(rf"Resuming .* step {steps}\b", resumed.stderr)
    assert "lacks" not in resumed.stderr
    assert column(output, "step") == list(range(1, 61))
    expected, *_ = plain.train_sentences(29, 8, 60, lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    assert plain.largest_difference(weights(output), expected) < 1e-12

    listed, status = ours("jobs", "list", "--json"), ours("jobs", "status", answer["job"])
    jobs = [one for one in json.loads(listed.finish(0).stdout)["jobs"] if one["output"] == str(output)]
    assert [(one["id"], one["exit_code"]) for one in jobs] == [(job, 143), (answer["job"], 0)]
    assert "succeeded" in status.finish(0).stdout and "model.safetensors" in status.stdout
    assert not [file for file in output.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert not [one for one in (first, follower, watcher, stop, listed) if "hunter2" in one.stdout + one.stderr]


def test_bad_input_exits_2_whether_the_cluster_or_the_client_finds_it(ours, cluster, tmp_path):
    write_config(tmp_path, "toys.py:Sentences")
    too_many = ours("submit", "config.yaml", "resources.workers=5")
    failures = {
        "refused the token": ours("jobs", "list", RAY_AUTH_TOKEN="hunter2"),
        "token is missing": ours("jobs", "list", RAY_AUTH_TOKEN="", HOME=str(tmp_path)),
        "answers, but": ours("jobs", "list", "--address", cluster.address),
        "no job ../x": ours("jobs", "status", "../x"),
    }
    for message, one in failures.items():
        assert message in one.finish(2).stderr
        assert len(one.stderr.splitlines()) == 1
        assert "hunter2" not in one.stderr
    assert "override: resources.workers: 5 workers" in too_many.finish(2).stdout

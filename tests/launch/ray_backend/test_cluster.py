"""Joining a Ray that is already running."""

import os
import subprocess
import sys

import pytest

from tests.support.clusters import Cluster
from tests.support.free_ports import free_port
from tests.support.runs import result

pytestmark = pytest.mark.ray

TASK = """
import sys
import torch
from orchestrator import Loss, Task

class Line(Task):
    def model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        from .numbers import LENGTH
        return torch.ones(LENGTH, 1) if split == "train" else None

    def loss(self, model, batch):
        from beside import squared
        print("forked:", sys.orig_argv[-1] != sys.argv[-1])
        return Loss(squared(model(batch)), len(batch))
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as started:
        started.start_head(cpus=2)
        yield started.address, started.environment


@pytest.fixture
def config(tmp_path):
    (tmp_path / "project/lines").mkdir(parents=True)
    (tmp_path / "project/lines/__init__.py").touch()
    (tmp_path / "project/lines/task.py").write_text(TASK)
    (tmp_path / "project/lines/numbers.py").write_text("LENGTH = 8")
    (tmp_path / "project/beside.py").write_text("def squared(x): return x.square().sum()")
    path = tmp_path / "project/config.yaml"
    path.write_text("task: {name: 'lines.task:Line'}\ntraining: {duration: 3 steps}\nresources: {workers: 2}\n")
    return path


def test_a_packaged_task_trains_on_a_cluster_which_gets_its_cpus_back(command, cluster, config):
    address, environment = cluster
    run = command("run", config, f"resources.address={address}", environment=environment).finish(0)
    assert [result(config.parent / "runs/config")[key] for key in ("status", "workers")] == ["completed", 2]
    assert (run.stderr, run.processes()) == ("", [])
    assert run.stdout.count("forked: True") == 3  # this Ray has one node, and is ours
    take_both = f"import ray; ray.init({address!r}); assert ray.util.placement_group([{{'CPU': 2}}]).wait(60)"
    take_both += "; assert {actor['NumRestarts'] for actor in ray._private.state.actors().values()} == {0}"
    subprocess.run([sys.executable, "-c", take_both], env=os.environ | environment, check=True, capture_output=True)


def test_more_workers_than_the_cluster_can_hold_are_refused_with_both_numbers(command, cluster, config):
    address, environment = cluster
    run = command("run", config, f"resources.address={address}", "resources.workers=5", environment=environment)
    assert all(part in run.finish(2).stderr for part in ("resources.workers", "5 workers", address, "at most 2"))
    assert not (config.parent / "runs").exists()


def test_a_wrong_token_is_named(command, cluster, config):
    address, environment = cluster
    run = command("run", config, f"resources.address={address}", environment=environment | {"RAY_AUTH_TOKEN": "no"})
    assert "RAY_AUTH_TOKEN" in run.finish(2).stderr


def test_an_address_where_nothing_listens_is_refused(command, config):
    run = command("run", config, f"resources.address=127.0.0.1:{free_port()}").finish(2)
    assert "resources.address" in run.stderr and "127.0.0.1" in run.stderr

"""Training on Ray under a real SLURM. Its GPUs are only numbers, so the tensors stay on the CPU."""

import json
import re
import sys

import pytest

import orchestrator
from tests.support.command import wait_until
from tests.support.plain import largest_difference
from tests.support.runs import result, rows, toy, weights, written
from tests.support.slurm import ORCHESTRATOR, finish

pytestmark = pytest.mark.ray

USERS_SCRIPT = """
import os, orchestrator
result = orchestrator.run("config.yaml")
task, gpu = os.environ["SLURM_PROCID"], os.environ["CUDA_VISIBLE_DEVICES"]
print(f"task {task} has {gpu}, got {result.steps}")
"""


def project(folder, is_held):
    """A config of 60 steps that was written for one worker on a laptop."""
    folder.mkdir()
    if is_held:
        (folder / "gate").write_text("5")
    config = toy(
        "gated.py:Gated",
        folder / "run",
        {"gate": str(folder / "gate"), "dropout": 0.3, "size": 117, "validation": 9},
        training={"duration": "4 epochs", "micro_batch_size": 2},
        optimizer={"name": "adamw", "lr": 0.01, "warmup": "10 steps", "schedule": "cosine"},
        resources={"workers": 1, "gpus": "auto"},
    )
    written(config, folder / "config.yaml")
    return folder


def workers(project):
    logged = (project / "run/train.log").read_text()
    return sorted(re.findall(r"rank \d: host (\w+), process \d+, GPU (\d), which is (cuda:\d) under \w+=(\S+)", logged))


def test_a_requeued_job_on_two_hosts_and_a_script_that_shares_one_both_give_the_local_runs_weights(slurm, tmp_path):
    """One test, since each start of Ray takes long and the two jobs must be on the node at once."""
    batch, script = project(tmp_path / "batch", is_held=True), project(tmp_path / "script", is_held=True)
    options = ["--nodes=2", "--gpus-per-node=1", "--time=30", "--submit", "--json"]
    printed = slurm.run(batch, *ORCHESTRATOR, "slurm", "config.yaml", *options)
    job = json.loads(printed[printed.index("{") :])["job_id"]
    log = batch / f"slurm-{job}.out"
    slurm.wait_until(job, "RUNNING", "FAILED")
    (script / "train.py").write_text(USERS_SCRIPT)
    on_node1 = ["--nodelist=node1", "--nodes=1", "--ntasks=2", "--gpus-per-task=1"]
    srun = slurm.start(script, "srun", *on_node1, sys.executable, "train.py")
    config = project(tmp_path / "local", is_held=False) / "config.yaml"
    local = orchestrator.run(config, ["resources.gpus=none"], in_process=True).output
    wait_until(lambda: (script / "gate.reached").exists() or srun.poll() is not None)
    wait_until(lambda: (batch / "gate.reached").exists() or "srun: error" in log.read_text())
    assert (batch / "gate.reached").exists(), log.read_text()

    (script / "gate").unlink()
    printed = finish(srun)
    assert workers(script) == [("node1", "1", "cuda:0", "1,2"), ("node1", "2", "cuda:1", "1,2")]
    assert sorted(re.findall(r"task \d has .*", printed)) == ["task 0 has 1, got 60", "task 1 has 2, got 60"]
    assert printed.count("world size 2, gloo, master address 127.") == printed.count("Completed at step 60") == 1
    assert printed.count("resources.workers") == 1
    assert largest_difference(weights(script / "run"), weights(local)) < 1e-12

    slurm.run(batch, "scancel", "--signal=USR1", job)
    wait_until(lambda: "Stopping" in log.read_text())
    (batch / "gate").write_text("1000")
    slurm.wait_until(job, "PENDING", "COMPLETED", "FAILED")
    stopped = result(batch / "run")
    assert stopped["status"] == "interrupted", log.read_text()
    assert 3 <= stopped["steps"] < 60
    (batch / "gate").unlink()
    ended = slurm.wait_until(job, "COMPLETED", "FAILED")

    printed = log.read_text()
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), printed
    assert f"{job} is requeued" in printed
    assert re.search(rf"Resuming .* step {stopped['steps']}\b", printed)
    assert workers(batch) == [("node1", "0", "cuda:0", "0")] * 2 + [("node2", "0", "cuda:0", "0")] * 2
    assert printed.count("world size 2, gloo, master address 10.77.0.") == 2
    assert largest_difference(weights(batch / "run"), weights(local)) < 1e-12
    assert rows(batch / "run") == [pytest.approx(row, abs=1e-12) for row in rows(local)]
    assert slurm.leftovers() == []

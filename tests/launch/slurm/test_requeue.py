"""The warning of the time limit and `--restart` in requeued jobs of one task, without Ray."""

import re
import shlex

import pytest

import orchestrator
from tests.support.command import wait_until
from tests.support.runs import result, toy, written
from tests.support.slurm import ORCHESTRATOR


def submit(slurm, folder, config, *options, before="", flags=()):
    written(config, folder / "config.yaml")
    command = before + shlex.join(["srun", *ORCHESTRATOR, "run", "config.yaml", "--in-process", *flags])
    printed = slurm.run(folder, "sbatch", "--parsable", "-o", "log", "--open-mode=append", *options, "--wrap", command)
    return printed.strip()


def test_only_the_warned_task_of_an_array_is_requeued_and_it_resumes_despite_restart(slurm, tmp_path):
    """The last task has the array's own job id."""
    (gate := tmp_path / "gate").write_text("3")
    config = toy("gated.py:Gated", "run", {"gate": str(gate)}, training={"duration": "60 steps"})
    first_only_waits = '[ "$SLURM_ARRAY_TASK_ID" = 1 ] || exec sleep 600; '
    array = submit(slurm, tmp_path, config, "--array=0-1", before=first_only_waits, flags=["--restart"])
    wait_until((tmp_path / "gate.reached").exists)
    slurm.run(tmp_path, "scancel", "--signal=USR1", f"{array}_1")
    gate.write_text("1000")
    assert slurm.wait_until(f"{array}_1", "PENDING", "COMPLETED", "FAILED")["Restarts"] == "1"
    stopped = result(tmp_path / "run")["steps"]
    gate.unlink()

    assert slurm.wait_until(f"{array}_1", "COMPLETED", "FAILED")["JobState"] == "COMPLETED"
    assert slurm.job(f"{array}_0").items() >= {"JobState": "RUNNING", "Restarts": "0"}.items()
    assert re.search(rf"Resuming .* step {stopped}\b", (tmp_path / "log").read_text())
    assert result(tmp_path / "run")["steps"] == 60
    slurm.run(tmp_path, "scancel", array)
    slurm.wait_for_an_empty_queue()


def test_a_job_that_is_warned_before_its_first_step_is_not_requeued(slurm, tmp_path):
    (tmp_path / "task.py").write_text("import time\nopen('preparing', 'w').close()\nwhile True: time.sleep(0.1)\n")
    job = submit(slurm, tmp_path, toy("Sentences", "run") | {"task": {"name": "task.py:Task"}})
    wait_until((tmp_path / "preparing").exists)
    slurm.run(tmp_path, "scancel", "--signal=USR1", job)
    ended = slurm.wait_until(job, "PENDING", "COMPLETED", "FAILED")
    assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("FAILED", "138:0", "0")
    assert re.search(rf"{job} is not requeued.* --time", (tmp_path / "log").read_text())


@pytest.mark.parametrize("first_start", ["never ran", "ended before the move"])
def test_a_requeued_job_restarts_exactly_once(tmp_path, monkeypatch, first_start):
    config = toy("Sentences", tmp_path / "run")
    orchestrator.run(config, in_process=True)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    if first_start == "ended before the move":
        (tmp_path / "task.py").write_text("raise KeyboardInterrupt\n")
        with pytest.raises(KeyboardInterrupt):
            orchestrator.run(config | {"task": {"name": f"{tmp_path}/task.py:Task"}}, in_process=True, restart=True)
    assert not (tmp_path / "run/earlier").exists()
    for requeues in "12":
        monkeypatch.setenv("SLURM_RESTART_COUNT", requeues)
        orchestrator.run(config, in_process=True, restart=True)
        assert len(list((tmp_path / "run/earlier").iterdir())) == 1

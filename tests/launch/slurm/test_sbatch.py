"""Batch scripts, as the real sbatch reads and runs them."""

import json
import os
import re
import sys

import pytest
from click.testing import CliRunner

from orchestrator.cli import main
from orchestrator.config.loading import load_config
from tests.support.runs import ROOT, toy, written
from tests.support.slurm import ORCHESTRATOR

AWKWARD = """a b'c"d $(touch owned) `touch owned` \\ ; #SBATCH %j"""


@pytest.fixture
def script_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*arguments, status=0, **resources):
        written(toy("Sentences", "runs/my run", resources={"gpus": "auto"} | resources), tmp_path / "config.yaml")
        done = CliRunner().invoke(main, ["slurm", "config.yaml", *arguments])
        assert done.exit_code == status, done.output
        return done.output

    return make


@pytest.fixture
def recorder(tmp_path):
    """In Python's place, it notes each task's arguments."""
    path = tmp_path / "bin/python"
    path.parent.mkdir()
    path.write_text(
        f"#!{sys.executable} -S\nimport json, os, sys\n"
        "with open('task-{SLURM_JOB_ID}-{SLURM_PROCID}'.format(**os.environ), 'w') as file:\n"
        "    json.dump(sys.argv[1:], file)\n"
    )
    path.chmod(0o755)
    return path


def test_a_tracker_with_no_server_is_refused_before_the_job_is_queued(script_for, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    assert "Set MLFLOW_TRACKING_URI" in script_for("tracking=mlflow", status=2)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:5000")
    assert script_for("tracking=mlflow").endswith(" tracking=mlflow\n")


def test_a_gpu_gets_four_cpus_unless_the_config_says_how_many(script_for):
    scripts = script_for("--gpus-per-node=2"), script_for("--gpus-per-node=2", cpus_per_worker=2), script_for()
    assert [re.search(r"#SBATCH --cpus-per-task=(\d+)", script)[1] for script in scripts] == ["4", "2", "1"]


def calls(folder):
    return [json.loads(path.read_text()) for path in folder.glob("task-*")]


def test_slurm_grants_what_was_asked_and_every_task_gets_the_users_text_unchanged(
    slurm, script_for, recorder, tmp_path, monkeypatch
):
    (folder := tmp_path / AWKWARD.replace("\\", "")).mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "executable", str(recorder))
    config, override = (
        written(toy("Sentences", "run", resources={"gpus": "auto"}), folder / "c.yaml"),
        "output=x$nil'",
    )
    options = ["--nodes=2", "--gpus-per-node=3", "--time=1-2", "--partition=main", f"--sbatch=--comment={AWKWARD}"]
    done = CliRunner().invoke(main, ["slurm", "c.yaml", override, "resources.cpus_per_worker=2", *options])
    assert done.exit_code == 0, done.output
    (tmp_path / "job.sh").write_text(done.stdout)
    job = slurm.run(tmp_path, "sbatch", "--parsable", "job.sh").strip()

    shown = slurm.wait_until(job, "COMPLETED", "FAILED")
    expected = {"JobState": "COMPLETED", "NumNodes": "2", "NumTasks": "6", "NumCPUs": "12", "Requeue": "1"}
    assert shown.items() >= (expected | {"TimeLimit": "1-02:00:00", "TresPerNode": "gres:gpu:3"}).items()
    assert f"Comment={AWKWARD} " in slurm.run("/", "scontrol", "show", "job", job)
    assert calls(folder) == [["-m", "orchestrator", "run", str(config), override, "resources.cpus_per_worker=2"]] * 6
    assert list(tmp_path.rglob("owned")) == []


@pytest.mark.parametrize("path", sorted((ROOT / "cluster/slurm").iterdir()), ids=lambda path: path.name)
def test_each_script_in_the_cluster_folder_starts_a_command_that_exists_in_all_its_tasks(
    slurm, path, recorder, tmp_path
):
    on_path = {"PATH": f"{recorder.parent}:{os.environ['PATH']}"}
    job = slurm.run(tmp_path, "sbatch", "--parsable", path, "my config.yaml", environment=on_path).strip()
    slurm.wait_for_an_empty_queue()
    assert slurm.job(job)["JobState"] == "COMPLETED"
    assert len(calls(tmp_path)) == {"gpus": 8, "array": 6, "tune": 2}[path.stem]
    written(toy("Sentences", "run"), tmp_path / "config.yaml")
    for _, package, command, config, *overrides in calls(tmp_path):
        assert (package, config, command in main.commands) == ("orchestrator", "my config.yaml", True)
        load_config(tmp_path / "config.yaml", overrides)


def test_a_job_that_slurm_refuses_is_bad_input_with_slurms_reason(slurm, script_for, tmp_path):
    script_for()
    printed = slurm.run(tmp_path, *ORCHESTRATOR, "slurm", "config.yaml", "--partition=absent", "--submit", status=2)
    assert "not queue" in printed
    assert "invalid partition specified: absent" in printed


@pytest.mark.parametrize(("time", "seconds"), [("8", 120), ("2:00", 30), ("0:10:00", 150), ("0-0:4", 60), ("2-0", 300)])
def test_the_warning_leaves_a_short_job_time_to_train(script_for, time, seconds):
    assert f"#SBATCH --signal=USR1@{seconds}\n" in script_for("--time", time)


@pytest.mark.parametrize(
    ("gres", "tasks"), [("gpu:4", 4), ("scratch:9,gpu:a100:2", 2), ("gpu:a100", 1), ("scratch:9", 3)]
)
def test_gpus_that_are_asked_for_by_gres_get_a_task_each(script_for, gres, tasks):
    script = script_for(f"--sbatch=--gres={gres}", workers=3)
    assert f"#SBATCH --ntasks-per-node={tasks}\n" in script
    assert "--gpus" not in script


def test_the_warning_fits_the_least_time_that_slurm_may_grant(script_for):
    assert "#SBATCH --signal=USR1@60\n" in script_for("--time=90", "--sbatch=--time-min=4")


def test_without_gpus_the_configs_workers_are_spread_over_the_nodes(script_for):
    script = script_for("--nodes=2", "--tune", workers=5)
    assert "#SBATCH --ntasks-per-node=3\n" in script
    assert "--gpus" not in script
    assert " orchestrator tune " in script


def test_a_job_of_one_gpu_is_not_held_to_the_laptops_devices(script_for):
    assert script_for("--gpus-per-node=a100:1", workers=2, gpus=[6, 4]).endswith(
        "config.yaml resources.workers=auto resources.gpus=auto\n"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--time=4h"], "--time: expected minutes"),
        (["--time=0"], "--time: expected minutes"),
        (["--gpus-per-node=0"], "--gpus-per-node: expected a count"),
        (["--partition=gpu\nrm -r data"], "no option"),
        (["--sbatch=mem=64G"], "no option"),
        (["--sbatch=--mem 64G"], "no option"),
        (["--gpus-per-node=2", "resources.gpus=none"], "override: resources.gpus: .* would idle"),
        (["--sbatch=--cpus-per-gpu=8"], "Use resources.cpus_per_worker=N"),
        (["--sbatch=--cpus-per-g=8"], "Use resources.cpus_per_worker=N"),
        (["--sbatch=--time=4"], "Use --time in"),
        (["--sbatch=--nodes=2"], "Use --nodes in"),
        (["--sbatch=--gpus=4"], "Use --gpus-per-node in"),
        (["--sbatch=--ntasks=4"], "resources.workers=N"),
        (["--sbatch=--gres=gpu:4", "--gpus-per-node=2"], "both ask for GPUs"),
        (["resources.gpus=[0]"], "Give --gpus-per-node"),
        (["resources.address=auto"], "resources.address=null"),
        (["optimizer.learning_rate=1"], "Did you mean optimizer.lr"),
    ],
)
def test_a_mistake_is_refused_before_the_job_waits_in_the_queue(script_for, arguments, words):
    printed = script_for(*arguments, status=2)
    assert re.search(words, printed)
    assert "#!" not in printed

"""Under a real SLURM, commands that end before Ray starts."""

import re
import sys

import pytest

import orchestrator
from tests.support.command import wait_until
from tests.support.runs import toy, written
from tests.support.slurm import ORCHESTRATOR, PRINT_STATUS

ON_TWO_HOSTS = ("srun", "--nodes=2", "--ntasks=3")
USERS_SCRIPT = """
import os, orchestrator
steps = orchestrator.run("config.yaml").steps
try:
    orchestrator.run("config.yaml", {"optimizer.lr": 0.5})
except orchestrator.InputError as error:
    print(f"task {os.environ['SLURM_PROCID']}: {steps} {'optimizer.lr' in str(error)}")
"""


def statuses(printed):
    return [status for _, status in sorted(re.findall(r"task (\d): (\d+.*)", printed))]


@pytest.fixture
def config(tmp_path):
    return written(toy("Sentences", "run", resources={"gpus": "auto"}), tmp_path / "config.yaml")


def test_a_bad_config_is_reported_once_and_every_task_exits_with_2(slurm, config, tmp_path):
    command = [*PRINT_STATUS, *ORCHESTRATOR, "run", config, "optimizer.learning_rate=1", "--json"]
    printed = slurm.run(tmp_path, *ON_TWO_HOSTS, *command, status=2)
    assert statuses(printed) == ["2"] * 3
    assert printed.count("Did you mean optimizer.lr?") == 2  # in words, and in the one JSON object
    assert printed.count('"error"') == 1


def test_every_task_of_a_users_script_gets_each_result_and_each_exception(slurm, config, tmp_path):
    orchestrator.run(config, ["resources.gpus=none"], in_process=True)
    printed = slurm.run(tmp_path, *ON_TWO_HOSTS, sys.executable, "-c", USERS_SCRIPT)
    assert statuses(printed) == ["6 True"] * 3
    assert printed.count("already finished") == 1


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("", "--in-process", "would idle"),
        ("", "training.seed=$SLURM_PROCID", "another command"),
        ("CUDA_VISIBLE_DEVICES=0", "", "--gpus-per-node=2 --ntasks-per-node=2"),
    ],
)
def test_what_cannot_be_one_run_is_refused_once(slurm, config, tmp_path, before, after, words):
    """The last has each task call its own GPU 0, as at a site that confines tasks to their devices."""
    command = ["bash", "-c", f'{before} "$@" {after}', "-", *PRINT_STATUS, *ORCHESTRATOR, "run", config]
    printed = slurm.run(tmp_path, "srun", "--nodes=1", "--ntasks=2", "--gpus-per-task=1", *command, status=2)
    assert (statuses(printed), printed.count(words)) == (["2", "2"], 1)
    assert not (tmp_path / "run").exists()


def test_when_task_0_is_killed_the_others_say_so_once_and_leave_nothing(slurm, tmp_path):
    (tmp_path / "task.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    config = written(toy("Sentences", "run") | {"task": {"name": "task.py:Task"}}, tmp_path / "config.yaml")
    printed = slurm.run(tmp_path, *ON_TWO_HOSTS, *PRINT_STATUS, *ORCHESTRATOR, "run", config, status=137)
    assert (statuses(printed), printed.count("task 0 was killed")) == (["137", "1", "1"], 1)
    wait_until(lambda: slurm.leftovers() == [], seconds=30)


def test_plan_speaks_once_and_counts_the_tasks_even_from_the_shell_of_srun_pty(slurm, config, tmp_path):
    command = ["srun", "--ntasks=2", *PRINT_STATUS, *ORCHESTRATOR, "plan", config, "--json"]
    printed = slurm.run(tmp_path, *command, environment={"SLURM_PTY_PORT": "4000"})
    assert (statuses(printed), re.findall(r'"workers": (\d+)', printed)) == (["0", "0"], ["2"])

"""`python -m orchestrator tune`, as a user runs it. Each start of Ray is slow, so each test checks much."""

import json
from dataclasses import asdict

import pytest

import orchestrator
from tests.support.bowl import bowl
from tests.support.command import wait_until
from tests.support.runs import written

pytestmark = pytest.mark.ray


def trials(output):
    state = output / "search/search.json"
    return json.loads(state.read_text())["trials"] if state.exists() else []


def statuses(output):
    return [trial["ending"] and trial["ending"]["status"] for trial in trials(output)]


def test_a_predicted_run_gets_the_answer_of_one_process_and_its_steps_are_timed(command, tmp_path):
    sections = {"training": {"duration": "5120 examples", "global_batch_size": 4}, "optimizer": {"schedule": "linear"}}
    config = written(bowl(tmp_path / "out", {"examples": 5120}, {"budget": "200%"}, **sections), tmp_path / "c.yaml")
    run = command("tune", config, "--json").finish(0)
    found = json.loads(run.stdout)
    assert found == json.loads((tmp_path / "out/tune.json").read_text())
    assert run.stderr.index("At most") < run.stderr.index("trial   1")
    assert "2 side by side" in " ".join(run.stderr.split())
    assert found["useful_workers"] and run.processes() == []

    alone = orchestrator.tune(config, {"output": tmp_path / "alone"}, in_process=True)
    assert (asdict(alone.prediction), alone.trials) == (found["prediction"], found["trials"])


def test_a_crash_a_nan_and_a_killed_driver_cost_no_other_trial(command, tmp_path):
    space = {"optimizer.lr": {"grid": [0.1, 0.2]}, "task.options.trouble": {"grid": [None, "nan", "crash"]}}
    options = {"examples": 500, "marks": str(tmp_path / "marks"), "dawdle": 0.02}
    sections = {"training": {"duration": "20 steps"}, "resources": {"workers": 2}}
    config = written(
        bowl(tmp_path / "out", options, {"space": space, "budget": "5 trials"}, **sections), tmp_path / "c.yaml"
    )
    first = command("tune", config)
    first.wait_until(lambda: sum(map(bool, statuses(tmp_path / "out"))) >= 2)
    first.process.kill()
    wait_until(lambda: first.processes() == [], seconds=30)
    ended = [trial for trial in trials(tmp_path / "out") if trial["ending"]]
    assert len(ended) < 5

    second = command("tune", config).finish(0)
    assert f"Resuming after {len(ended)} trials" in second.stdout and second.stderr == ""
    assert statuses(tmp_path / "out") == ["completed", "diverged", "failed", "completed", "diverged"]
    assert all(trial in trials(tmp_path / "out") for trial in ended)
    assert "killed or crashed" in (tmp_path / "out/search/tune.log").read_text()
    processes = [line.split()[1] for line in (tmp_path / "marks").read_text().splitlines() if "model" in line]
    assert len(set(processes)) < len(processes)  # some were reused


def test_trials_that_each_need_the_whole_cluster_run_in_turn_and_a_pruned_one_frees_it(command, tmp_path):
    tune = {"space": {"optimizer.lr": {"grid": [0.3, 0.001, 0.5]}}, "trial_workers": 2}
    sections = {"training": {"duration": "45 steps"}, "evaluation": {"every": "5 steps"}, "resources": {"workers": 2}}
    config = bowl(tmp_path / "out", {"examples": 2000}, tune, **sections)
    run = command("tune", written(config, tmp_path / "c.yaml")).finish(0)
    assert "on 2 CPU workers" in " ".join(run.stdout.split())
    assert statuses(tmp_path / "out") == ["completed", "pruned", "completed"]
    assert json.loads((tmp_path / "out/best/result.json").read_text())["workers"] == 2
    assert (run.stderr, run.processes()) == ("", [])

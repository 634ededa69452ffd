"""The search for the best model, with its trials in this process."""

import json
import signal
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
import torch

import orchestrator
from orchestrator import InputError, TrainingError
from orchestrator.commands import tune as command
from orchestrator.config.loading import load_config
from orchestrator.search.model.full_length import FullLength
from orchestrator.search.model.full_length_summary import words_of
from orchestrator.search.model.results import Point, Run
from orchestrator.search.pools import OwnProcessPool
from tests.support.bowl import bowl, expected_loss
from tests.support.runs import toy
from tests.support.searches import stop_at_trial
from tests.support.toys import points


def short(output, lr=0.05, **tune):
    training = {"duration": "60 steps", "global_batch_size": 16}
    return bowl(output, {"examples": 1000}, tune, training=training, optimizer={"lr": lr, "schedule": "linear"})


def search(config, *overrides, **options):
    return orchestrator.tune(config, overrides, in_process=True, **options)


def trials(output):
    return json.loads((output / "search/search.json").read_text())["trials"]


def said(result):
    return " ".join(str(result).split())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    output = tmp_path_factory.mktemp("whole")
    return output, search(short(output))


def test_best_yaml_is_near_the_closed_forms_best_and_gives_the_value_that_was_said(whole, tmp_path):
    output, result = whole
    size, lr = result.recommended.values()
    least = min(expected_loss(size, rate, 960 // size) for rate in np.geomspace(0.01, 2, 100))
    assert expected_loss(size, lr, 960 // size) < 1.1 * least < expected_loss(16, 0.05, 60)
    assert result.examples_spent <= 9 * 960 and (result.goal, result.is_config_kept) == ("model", False)

    best = orchestrator.run(result.best_config, in_process=True)
    own = orchestrator.run(short(tmp_path), in_process=True)
    assert (result.comparison.other_value, best.examples) == (best.best["val_loss"], 960)
    assert result.comparison.config_value == own.best["val_loss"]
    use, gain, *_, train = str(result).rpartition("\n\n")[2].splitlines()
    assert f"batch {size} " in use and f"{lr:g}" in use and "against" in gain
    assert train.endswith(f"run {output}/best.yaml") and "too short for its data" in said(result)
    assert not [*output.glob("search/trials/*/model.safetensors")]


def test_dozens_of_devices_are_kept_busy_and_change_no_answer(whole, tmp_path, monkeypatch):
    real, next_ended, busy = command._devices, OwnProcessPool.next_ended, []
    monkeypatch.setattr(command, "_devices", lambda *given: (found := real(*given)[0], replace(found, workers=24)))
    monkeypatch.setattr(OwnProcessPool, "next_ended", lambda pool: busy.append(len(pool._waiting)) or next_ended(pool))
    result = search(short(tmp_path / "many"))
    assert result.conclusions[:2] == whole[1].conclusions[:2] and result.comparison == whole[1].comparison
    assert busy[:20] == [24] * 20 and "did not need" in result.conclusions[-1]
    assert search(short(tmp_path / "capped", budget="500%")).examples_spent <= 5 * 960


def test_a_stopped_search_repeats_no_trial_and_a_larger_budget_goes_on(whole, tmp_path, monkeypatch):
    config, calls = short(tmp_path), stop_at_trial(monkeypatch, 4)
    assert "budget ran out" in said(search(config, "tune.budget=2 trials"))
    with pytest.raises(KeyboardInterrupt):
        search(config)
    assert search(config).conclusions[:2] == whole[1].conclusions[:2]
    assert calls == [1, 2, 3, 4, *range(4, whole[1].trials + 1)]
    assert search(config, "tune.budget=50%").conclusions[:2] == whole[1].conclusions[:2]
    with pytest.raises(InputError, match=r"tune\.goal: model there, speed here"):
        search(config, "tune.goal=speed")


def test_the_config_is_kept_as_written_where_nothing_beats_it(tmp_path):
    config = short(tmp_path, lr=1.5, batch_sizes=[16])
    config["optimizer"] |= {"lr": 0.75, "warmup": "5 steps", "scale_lr": {"from_batch_size": 8}}
    result = search(config)
    assert result.is_config_kept and result.recommended == {"global_batch_size": 16, "lr": 1.5}
    assert "Keep the config's" in said(result) and "if you have not yet" in result.summary[-1]
    best, given = (load_config(one)[0] for one in (result.best_config, config))
    assert (best.training, best.optimizer) == (given.training, given.optimizer)


def test_the_answer_names_the_learning_rates_that_are_within_the_noise_of_the_best(tmp_path):
    planner, scatter = FullLength(Point(16, 0.001, 960), [16], 1000, 1, 0), np.array([0.1, -0.1] * 4)
    for lr, parts in {0.001: 2 + scatter, 0.01: 1.01 + scatter, 0.03: np.ones(8), 0.1: 1.5 + scatter}.items():
        planner.results[Point(16, lr, 960)] = [Run(parts.mean(), 960, parts.tolist())]
    use, _, spread = words_of(load_config(short(tmp_path))[0], orchestrator.plan(short(tmp_path)), planner).answer
    assert "learning rate 0.03" in use and "from 0.01 to 0.03" in spread


def test_stages_are_kept_and_only_their_rate_is_searched(tmp_path):
    stages = [{"size": 8, "until": "50%"}, {"size": 16}]
    result = search(short(tmp_path), f"training.global_batch_size={stages}", "training.duration=480 examples")
    plan = orchestrator.plan(result.best_config)
    assert [stage.global_batch_size for stage in plan.stages] == [8, 16] and plan.lr == result.recommended["lr"] > 0.05


def test_a_run_that_overfits_is_called_too_long_and_its_best_weights_are_scored_on_parts(tmp_path):
    sections = {"training": {"duration": "40 epochs"}, "evaluation": {"every": "2 epochs"}}
    config = toy("Points", tmp_path / "search", {"size": 4, "validation": 32}, optimizer={"lr": 0.03}, **sections)
    assert "too long for its data" in said(search(config, "tune.budget=4 trials"))

    alone = orchestrator.run(config | {"output": str(tmp_path / "run")}, in_process=True)
    assert alone.best["step"] < alone.steps
    inputs, targets = points(32, seed=len("validation"))
    with torch.no_grad():
        errors = (orchestrator.load_model(alone.output)(inputs.double()) - targets).square()
    expected = [errors[part::8].mean().item() for part in range(8)]
    assert trials(tmp_path / "search")[0]["ending"]["parts"] == pytest.approx(expected)


def test_a_run_that_keeps_its_last_model_is_ranked_by_that_one(tmp_path):
    sections = {"training": {"duration": "40 epochs"}, "evaluation": {"every": "2 epochs", "keep": "last"}}
    config = toy("Points", tmp_path / "search", {"size": 4, "validation": 32}, optimizer={"lr": 0.03}, **sections)
    result = search(config, "tune.budget=2 trials")
    alone = orchestrator.run(config | {"output": str(tmp_path / "run")}, in_process=True)
    assert result.comparison.config_value == alone.final["val_loss"] > alone.best["val_loss"]


def test_repeats_rank_by_the_mean_and_are_all_kept(tmp_path):
    config = short(tmp_path / "search", repeat={"training.seed": [3, 4]}, budget="6 trials")
    result = search(config)
    first = result.candidates[0]
    changes = [first.settings | {"training.seed": seed, "output": tmp_path / str(seed)} for seed in (3, 4)]
    values = [orchestrator.run(config, one, in_process=True).best["val_loss"] for one in changes]
    assert (first.values, first.mean, first.spread) == (values, fmean(values), stdev(values))
    assert len([*tmp_path.glob("search/search/trials/*/model.safetensors")]) == 6
    assert "±" in (tmp_path / "search/search/tune.log").read_text()


def test_a_long_run_is_predicted_from_trials_of_a_sixteenth_at_most(tmp_path):
    training, optimizer = {"duration": "10240 examples", "global_batch_size": 8}, {"lr": 0.02, "schedule": "linear"}
    result = search(bowl(tmp_path, {"examples": 10_240}, {"budget": "200%"}, training=training, optimizer=optimizer))
    assert max(trial["ending"]["examples"] for trial in trials(tmp_path)) <= 10_240 / 16
    size, lr = result.recommended.values()
    best = min(np.geomspace(0.01, 2, 40), key=lambda rate: expected_loss(size, rate, 10_240 // size))
    assert result.prediction.lr.low < best < result.prediction.lr.high and 1 / 2 < lr / best < 2
    values = [trial["ending"]["curve"][-1][1] for trial in trials(tmp_path) if trial["ending"]["curve"]]
    assert all(row.value in values for row in result.prediction.horizons)
    assert "just below a learning rate that diverges" in " ".join(result.conclusions)
    assert result.useful_workers and orchestrator.plan(result.best_config).lr == lr
    page = Path(orchestrator.report(tmp_path)).read_text()
    assert "The best learning rate, by the run" in page and "Best learning rate</th>" in page


def test_a_run_of_15b_tokens_gets_four_percent(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(OwnProcessPool, "offer", lambda *_: signal.default_int_handler(0, None))
    training = {"duration": "15B tokens", "global_batch_size": 512}
    with pytest.raises(KeyboardInterrupt):
        search(toy("FixedLength", tmp_path, {"size": 100_000}, training=training))
    printed = " ".join(capsys.readouterr().out.split())
    assert "tokens (4.0% of the run)" in printed and "predicted from shorter" in printed


@pytest.mark.parametrize(
    "tune",
    [{"budget": "2 trials"}, {"space": {"optimizer.lr": {"grid": [0.1]}}}, {"goal": "speed", "budget": "3 trials"}],
    ids=["model", "space", "speed"],
)
def test_an_automatic_micro_batch_stays_so_and_shrinks_in_a_trial(tmp_path, tune):
    options, training = {"room": 2, "validation": 9}, {"duration": "20 steps"}
    result = search(toy("cramped.py:Cramped", tmp_path, options, training=training, tune=tune))
    assert "failed" not in [trial["ending"]["status"] for trial in trials(tmp_path)]
    assert load_config(result.best_config)[0].training.micro_batch_size == "auto"


def test_one_trial_of_the_config_is_an_answer_even_where_its_size_is_not_listed(tmp_path):
    result = search(short(tmp_path, budget="1 trial", batch_sizes=[4, 8]))
    assert result.is_config_kept and "budget ran out" in said(result)


def test_a_repeat_that_always_fails_is_named_after_the_first_round(tmp_path):
    with pytest.raises(TrainingError, match=r"(?s)task\.options\.trouble=raise has failed.*a typo in the task"):
        search(short(tmp_path, repeat={"task.options.trouble": [None, "raise"]}))
    assert len(trials(tmp_path)) == 6


def test_where_every_rate_diverges_nothing_is_recommended(tmp_path):
    result = search(short(tmp_path), "task.options.trouble=nan")
    assert result.recommended is None and "No trial gave a finite val_loss" in said(result)
    assert not (tmp_path / "best.yaml").exists()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["tune.goal=model", "tune.target=1"], "target belongs to the goal speed"),
        (["tune.goal=speed", "tune.repeat.training.seed=[0,1]"], "does not go with speed"),
        (["tune.repeat.training.seed=3"], "needs a list"),
        (["tune.repeat.training.seed=[1,1]"], "has a value twice"),
        (["tune.repeat.training.sede=[0,1]"], "Did you mean training.seed"),
        (["tune.repeat.training.seed=[0,-1]"], r"tune\.repeat: training\.seed"),
        (["tune.repeat.optimizer.lr=[1,2]"], "move it to tune.space"),
        (["tune.repeat.resources.workers=[1,2]"], "cannot be searched"),
        (["tune.repeat={data.train: [a, b], data.validation: [c]}"], "as many values"),
        (["tune.budget=50%"], "Raise it"),
        (["tune.batch_sizes=[5000]"], "more than the 1,000"),
        (["optimizer.lr=0"], "first guess"),
    ],
)
def test_a_search_that_cannot_work_is_refused_and_leaves_nothing(tmp_path, overrides, words):
    with pytest.raises(InputError, match=words):
        search(short(tmp_path / "out"), *overrides)
    assert not (tmp_path / "out").exists()

"""The search over `tune.space`, with its trials in this process."""

import itertools
import json
import math
import shutil
import time
from types import SimpleNamespace

import pytest
from scipy import stats

import orchestrator
from orchestrator import InputError, TrainingError
from orchestrator.config.loading import load_config
from orchestrator.search.space import next_settings
from tests.support.bowl import bowl
from tests.support.plain import largest_difference
from tests.support.runs import DIGITS, column, hooked, recipe, weights, written


def spaced(output, space, **tune):
    sections = {"training": {"duration": "45 steps"}, "evaluation": {"every": "5 steps"}}
    return bowl(output, {"examples": 2000}, {"space": space, **tune}, **sections)


def search(config, *overrides):
    return orchestrator.tune(config, overrides, in_process=True)


def trials(output):
    return json.loads((output / "search/search.json").read_text())["trials"]


def test_a_grid_returns_the_config_and_the_model_that_plain_runs_find_best(tmp_path):
    rates, sizes = [0.01, 0.3, 1.9], [8, 32]
    space = {"optimizer": {"lr": {"grid": rates}}, "training.global_batch_size": {"grid": sizes}}
    result = search(spaced(tmp_path / "search", space, prune=False))

    def run(lr, size):
        changes = {"optimizer.lr": lr, "training.global_batch_size": size, "training.duration": "1440 examples"}
        config = spaced(tmp_path / f"{lr}-{size}", {})
        return orchestrator.run(config, changes | {"evaluation.every": "160 examples"}, in_process=True)

    runs = {(lr, size): run(lr, size) for lr in rates for size in sizes}
    best = min(runs, key=lambda settings: runs[settings].best["val_loss"])
    assert (result.trials, tuple(result.best.settings.values())) == (6, best)
    assert largest_difference(weights(result.best.run), weights(runs[best].output)) == 0
    assert orchestrator.load_model(result.best.run)["weights"].shape == (200,)
    assert orchestrator.run(result.best_config, in_process=True).best == runs[best].best
    assert len(list(tmp_path.glob("search/search/trials/*/model.safetensors"))) == 1


def test_poor_and_nan_trials_are_pruned_and_a_failed_one_ends_nothing(tmp_path):
    troubles = [None, "raise", "nan", "nan in validation"]
    result = search(
        spaced(tmp_path, {"optimizer.lr": {"grid": [0.5, 0.001]}, "task.options.trouble": {"grid": troubles}})
    )
    endings = [(trial["ending"]["status"], trial["ending"]["steps"]) for trial in trials(tmp_path)]
    assert endings[:5] == [("completed", 45), ("failed", 0), ("diverged", 0), ("pruned", 5), ("pruned", 5)]
    assert result.best.trial == 1
    assert "a typo in the task" in (tmp_path / "search/tune.log").read_text()


def test_a_warning_about_the_task_is_said_once_for_all_trials(tmp_path):
    tune = {"space": {"optimizer.lr": {"grid": [0.01, 0.1]}}, "prune": False}
    assert search(recipe(tmp_path, training={"micro_batch_size": 4}, hook="in-batch") | {"tune": tune}).trials == 2
    assert (tmp_path / "search/tune.log").read_text().count("depends on the other examples") == 1


@pytest.mark.parametrize("method", ["random", "optuna"])
def test_a_larger_budget_goes_on_as_one_search_would_have(tmp_path, method):
    space = {"optimizer.lr": {"log_uniform": [1e-3, 1]}, "optimizer.options.momentum": {"choice": [0, 0.5]}}
    whole = search(spaced(tmp_path / "whole", space, search=method, budget="13 trials"))
    config = spaced(tmp_path / "parts", space, search=method)
    assert search(config, "tune.budget=4000 examples").examples_spent <= 4000
    assert search(config, "tune.budget=13 trials").best.settings == whole.best.settings
    ours, theirs = ([(t["settings"], t["ending"]["steps"]) for t in trials(tmp_path / n)] for n in ("parts", "whole"))
    assert ours == theirs


def test_a_time_budget_stops_the_trial_that_is_running_and_more_time_finishes_it(tmp_path, monkeypatch):
    config, clock = spaced(tmp_path, {"optimizer.lr": {"choice": [0.1]}}, budget="20 minutes"), itertools.count(0, 100)
    monkeypatch.setattr("orchestrator.search.trials.time", SimpleNamespace(time=lambda: time.time() + next(clock)))
    result = search(config)
    assert [trial["ending"]["status"] for trial in trials(tmp_path)] == ["stopped"]
    assert "No trial ran to its end" in str(result)
    monkeypatch.undo()
    result = search(config, "tune.budget=auto")
    assert json.loads((tmp_path / "best/result.json").read_text())["best"]["val_loss"] == result.best.value
    assert (result.trials, result.examples_spent) == (1, 45 * 32)


def test_values_follow_their_distributions(tmp_path):
    space = {
        "optimizer.lr": {"log-uniform": [1e-5, 1e-1]},
        "training.clip_grad_norm": {"uniform": [1, 3]},
        "training.seed": {"uniform": [1, 3], "whole": True},
    }
    config, drawn = load_config(spaced(tmp_path, space))[0], []
    for _ in range(300):
        drawn.append((next_settings(config, drawn), None))
    rates, norms, seeds = zip(*(settings.values() for settings, _ in drawn), strict=True)
    assert stats.kstest([*map(math.log10, rates)], stats.uniform(-5, 4).cdf).pvalue > 0.01
    assert stats.kstest(norms, stats.uniform(1, 2).cdf).pvalue > 0.01
    assert stats.chisquare([seeds.count(seed) for seed in (1, 2, 3)]).pvalue > 0.01


def test_optuna_closes_in_on_the_optimum(tmp_path):
    config, drawn = load_config(spaced(tmp_path, {"optimizer.lr": {"log_uniform": [1e-6, 1]}}, search="optuna"))[0], []
    for _ in range(40):
        settings = next_settings(config, drawn)
        drawn.append((settings, abs(math.log10(settings["optimizer.lr"]) + 2)))
    assert sorted(value for _, value in drawn[20:])[10] < 0.75  # at random, the median is 1.5


@pytest.mark.parametrize(
    ("space", "words"),
    [
        ({"optimizer.learning_rate": {"choice": [0.1]}}, "Did you mean optimizer.lr"),
        ({"optimizer.lr": [0.1, 0.2]}, "needs one of choice, grid"),
        ({"optimizer.lr": {"unifrom": [0.1, 0.2]}}, "Did you mean uniform"),
        ({"optimizer.lr": {"log_uniform": [0, 1]}}, "bounds above 0"),
        ({"optimizer.lr": {"uniform": [2, 1]}}, "lowest, highest"),
        ({"optimizer.lr": {"uniform": [-1, 1]}}, "optimizer.lr should be greater"),
        ({"training.global_batch_size": {"uniform": [8, 64]}}, "Add whole: true"),
        ({"task.options.dawdel": {"choice": [0]}}, "Did you mean dawdle"),
        ({"resources.workers": {"choice": [1, 2]}}, "cannot be searched"),
    ],
)
def test_a_space_that_cannot_work_is_refused_before_any_trial(tmp_path, space, words):
    with pytest.raises(InputError, match=words):
        search(spaced(tmp_path / "out", space))
    assert not (tmp_path / "out").exists()


def test_trials_that_spend_nothing_do_not_go_on_for_ever(tmp_path):
    with pytest.raises(TrainingError, match="30 trials in a row"):
        search(spaced(tmp_path, {"optimizer.lr": {"uniform": [0, 1]}}, budget="300%"), "task.options.trouble=nan")


def test_a_monitor_that_the_task_lacks_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="does not report val_f1"):
        search(spaced(tmp_path, {"optimizer.lr": {"choice": [0.1]}}), "evaluation.monitor=val_f1")


def test_paths_start_from_the_config_and_an_edited_best_yaml_and_changed_data_are_noticed(tmp_path):
    shutil.copy(DIGITS.with_suffix(".csv").with_stem("digits"), tmp_path / "a.csv")
    space = {
        "data.train": {"grid": ["a.csv"]},
        "training.per_worker_batch_size": {"grid": [8]},
        "optimizer.lr": {"grid": [1, 2]},
    }
    data, training = {"train": "a.csv", "target": "label"}, {"duration": "64 examples"}
    values = {
        "task": {"name": "tabular"},
        "data": data,
        "training": training,
        "tune": {"space": space},
        "output": "out",
    }
    config, without_rates = written(values, tmp_path / "c.yaml"), "tune.space.optimizer.lr=null"
    assert search(config, without_rates).best.settings == {
        "data.train": f"{tmp_path}/a.csv",
        "training.per_worker_batch_size": 8,
    }

    (tmp_path / "out/best.yaml").write_text("edited")
    search(config, without_rates)
    assert next(tmp_path.glob("out/earlier/*/best.yaml")).read_text() == "edited"
    (tmp_path / "a.csv").write_text("".join((tmp_path / "a.csv").read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match="changed since"):
        search(config, without_rates)


def test_repeats_are_never_pruned_and_a_candidate_with_a_failed_one_is_not_ranked(tmp_path):
    space = {"task.options.trouble": {"grid": [None, "nan"]}, "optimizer.lr": {"grid": [0.5, 0.001]}}
    config = spaced(tmp_path / "search", space, repeat={"training.seed": [1, 2]}, budget="7 trials")
    result = search(config)
    statuses = [trial["ending"]["status"] for trial in trials(tmp_path / "search")]
    assert statuses == ["completed"] * 4 + ["diverged"] * 2 and "Not ranked" in str(result)
    changes = [{"optimizer.lr": 0.5, "training.seed": seed, "output": tmp_path / str(seed)} for seed in (1, 2)]
    values = [orchestrator.run(config, one, in_process=True).best["val_loss"] for one in changes]
    assert (result.best.value, result.candidates[0].spread) == pytest.approx((stats.tmean(values), stats.tstd(values)))
    assert largest_difference(weights(result.best.run), weights(tmp_path / "1")) == 0
    assert len([*tmp_path.glob("search/search/trials/*/model.safetensors")]) == 4


def test_the_files_of_folds_go_together_and_follow_a_moved_project(tmp_path):
    header, *rows = DIGITS.with_name("digits.csv").read_text().splitlines(keepends=True)
    (old := tmp_path / "old").mkdir()
    for name, part in {"a.csv": rows[:60], "b.csv": rows[60:100]}.items():
        (old / name).write_text("".join([header, *part]))
    folds = {"data.train": ["a.csv", "b.csv"], "data.validation": ["b.csv", "a.csv"]}
    values = {"task": {"name": "tabular"}, "data": {"train": "a.csv", "target": "label"}, "output": "out"}
    written(values | {"training": {"duration": "2 epochs"}, "tune": {"repeat": folds}}, old / "c.yaml")
    search(old / "c.yaml", "tune.budget=2 trials")
    new = old.rename(tmp_path / "new")
    assert search(new / "c.yaml", "tune.budget=4 trials").trials == 4
    plans = [json.loads(path.read_text()) for path in sorted(new.glob("out/search/trials/*/plan.json"))]
    assert [(plan["train_examples"], plan["validation_examples"]) for plan in plans] == [(60, 40), (40, 60)] * 2


def test_other_batch_sizes_keep_the_joint_validation_batch_and_the_times_of_a_recipe(tmp_path):
    sections = {"optimizer": {"schedule": "step", "milestones": "2 steps"}, "evaluation": {"keep": "last"}}
    tune = {"space": {"training.global_batch_size": {"grid": [4, 7]}}, "prune": False}
    config = hooked(tmp_path, "Pairs", {"is_plain": True}, tune=tune, training={"drop_last": True}, **sections)
    result = search(config, "optimizer.lr=1", "evaluation.every=1 step", "evaluation.mode=max")
    folders = sorted(path.parent for path in tmp_path.glob("search/**/metrics.jsonl"))
    assert [column(folder, "lr").count(1) for folder in folders] == [4, 3]  # the steps that reach 16 examples
    assert {size for folder in folders for size in column(folder, "val_size")} == {(8 + 8 + 5) / 3}
    curves = [column(folder, "val_loss") for folder in folders]
    assert result.best.value == max(curve[-1] for curve in curves) < max(map(max, curves))


TASK_WITH_A_FILE = """
import torch
from orchestrator import Loss, Task

class Mine(Task):
    def __init__(self, table):
        pass
    def model(self):
        return torch.nn.Linear(1, 1)
    def dataset(self, split):
        return torch.arange(8.0)[:, None] + len(split)
    def loss(self, model, batch):
        return Loss(model(batch).square().sum(), len(batch))
"""


def test_a_search_that_goes_on_says_that_a_file_of_the_task_has_changed(tmp_path):
    (tmp_path / "task.py").write_text(TASK_WITH_A_FILE)
    (table := tmp_path / "table.txt").write_text("first")
    config = {
        "task": {"name": f"{tmp_path}/task.py:Mine", "options": {"table": str(table)}},
        "training": {"duration": "1 step", "global_batch_size": 4},
        "tune": {"space": {"optimizer.lr": {"grid": [0.1, 0.01]}}},
        "output": str(tmp_path / "out"),
    }
    assert "task.options.table" not in " ".join(search(config, "tune.budget=1 trial").conclusions)
    table.write_text("second")
    assert "task.options.table" in " ".join(search(config, "tune.budget=2 trials").conclusions)

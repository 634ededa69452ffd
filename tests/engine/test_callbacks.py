"""In `Scripted`, the weight after step n is n + 1, so the saved weight tells which step's model was kept."""

import pytest

from orchestrator import InputError
from tests.support.runs import toy, weights

both_paths = pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["host", "device"])


def scripted(output, script, monitor="val_loss", mode="auto", **early_stopping):
    evaluation = {"every": "1 step", "batch_size": 1, "monitor": monitor, "mode": mode}
    return toy(
        "Scripted",
        output,
        {"script": script},
        training={"duration": f"{len(script)} steps"},
        optimizer={"lr": 1},
        evaluation=evaluation | {"early_stopping": early_stopping or None},
    )


def kept_step(output):
    return weights(output)["weight"].item() - 1


@pytest.mark.parametrize(
    ("script", "settings", "last_step", "best_step"),
    [
        ([5, 4, 4, 6, 4, 1, 1], {"patience": 3}, 5, 2),
        ([5, 6, 6, 4, 6, 6, 6, 1, 1], {"patience": 3}, 7, 4),
        ([5, 4.75, 4.5, 1, 1], {"patience": 2, "min_delta": 0.5}, 3, 3),
        ([5, 4.7, 4.4, 4.3, 4.2, 1, 1], {"patience": 2, "min_delta": 0.5}, 5, 5),
        ([5, 3, 2, 1, 1], {"target": 2}, 3, 3),
        ([0.5, 0.7, 0.9, 1], {"target": 0.8, "monitor": "val_accuracy"}, 3, 3),
        ([0.5, 0.6, 0.7, 0.8, 0.7, 0.6, 1], {"patience": 2, "monitor": "val_accuracy"}, 6, 4),
        ([1, 2, 1, 1], {"patience": 1, "monitor": "val_own", "mode": "max"}, 3, 2),
        (["nan", 5, "inf", 4, "-inf", "nan", 1], {"patience": 2, "target": 0}, 6, 4),
    ],
)
def test_it_stops_where_the_rule_says_and_keeps_the_best(ranks, tmp_path, script, settings, last_step, best_step):
    result = ranks.train(scripted(tmp_path, script, **settings), 2)
    assert (result.status, result.steps, result.best["step"]) == ("early_stopped", last_step, best_step)
    assert kept_step(tmp_path) == best_step


def test_all_ranks_stop_by_the_global_value_when_their_shares_disagree(ranks, tmp_path):
    rank_0_improves_and_rank_1_worsens = [[5, 5], [4, 7], [3, 9], [2, 11], [1, 1]]
    result = ranks.train(scripted(tmp_path, rank_0_improves_and_rank_1_worsens, patience=2), 2)
    assert (result.status, result.steps, result.final["val_loss"]) == ("early_stopped", 3, 6)


def test_patience_survives_a_restart(ranks, tmp_path):
    config = scripted(tmp_path, [1, 2, 3, 4, 5, 6, 7, 8], patience=3)
    assert ranks.train(config, 2, stop_after=3).status == "interrupted"
    result = ranks.train(config, 3)
    assert (result.status, result.steps, kept_step(tmp_path)) == ("early_stopped", 4, 1)


def test_a_run_that_has_stopped_early_takes_no_more_steps_when_started_again(ranks, tmp_path):
    config = scripted(tmp_path, [1, 2, 0, 0], patience=1)
    assert ranks.train(config, 1).steps == ranks.train(config, 2).steps == 2


def test_with_no_finite_validation_value_the_last_model_is_kept(ranks, tmp_path):
    result = ranks.train(scripted(tmp_path, ["nan", "nan"]), 2)
    assert (result.status, result.best["val_loss"], kept_step(tmp_path)) == ("completed", None, 2)


@pytest.mark.parametrize(("as_on_a_gpu", "steps"), [(False, 1), (True, 2)])
def test_a_time_limit_stops_all_ranks_after_an_evaluation(ranks, tmp_path, as_on_a_gpu, steps):
    config = scripted(tmp_path, [9, 8, 7, 6], time_limit="1e-9 seconds")
    config["evaluation"]["every"] = "4 steps"
    result = ranks.train(config, 3, as_on_a_gpu=as_on_a_gpu)
    assert (result.status, result.steps, result.final["val_loss"]) == ("early_stopped", steps, 10 - steps)
    assert "time limit" in result.reason


def test_a_monitor_that_the_task_does_not_report_is_named_with_those_it_does(ranks, tmp_path):
    with pytest.raises(InputError, match="does not report val_onw, only val_loss, val_accuracy, val_own"):
        ranks.train(scripted(tmp_path, [1], monitor="val_onw", mode="min"), 2)


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize(("where", "at", "step"), [("loss", 23, 3), ("after_step", 2, 3), ("metrics", 0, 5)])
def test_a_request_to_stop_on_one_rank_ends_all_at_one_step(ranks, tmp_path, workers, where, at, step):
    training = {"duration": "20 steps", "shuffle": False}
    result = ranks.train(toy("AsksToStop", tmp_path, {"where": where, "at": at}, training=training), workers)
    assert (result.status, result.steps, result.final["step"]) == ("early_stopped", step, step)
    assert "seen it" in result.reason

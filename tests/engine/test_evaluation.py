import pytest
import torch

import orchestrator
from orchestrator import InputError
from tests.support import plain, toys
from tests.support.hooked import SIZE, Fit, mean_loss, start
from tests.support.recipes import rows_of
from tests.support.runs import column, hooked, last_weights, recipe, rows, toy, weights


def test_losses_of_10_0_0_on_two_workers_are_not_padded(ranks, tmp_path):
    options = {"train": [[0, 1]], "validation": [[10, 1], [0, 1], [0, 1]]}
    result = ranks.train(toy("Given", tmp_path, options, evaluation={"batch_size": 1}), 2)
    assert result.final["val_loss"] == pytest.approx(10 / 3, abs=1e-15)


@pytest.mark.parametrize(("workers", "batch_size"), [(1, 4), (1, 100), (2, 1), (2, 13), (3, 4), (3, 100)])
def test_the_loss_is_the_whole_splits_at_any_batch_size(ranks, tmp_path, workers, batch_size):
    evaluation = {"batch_size": batch_size, "every": "6 steps"}
    result = ranks.train(toy("Sentences", tmp_path, {"validation": 13, "dropout": 0.5}, evaluation=evaluation), workers)
    model = toys.NextToken().double()
    model.load_state_dict(weights(tmp_path))
    expected = plain.sentence_loss(model, toys.sentences(13, seed=len("validation")))
    assert result.final["val_loss"] == pytest.approx(expected.item(), abs=1e-13)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_metrics_see_every_row_once_and_in_order(ranks, tmp_path, workers):
    result = ranks.train(toy("Ranked", tmp_path, evaluation={"batch_size": 2}), workers)
    targets = toys.points(9, seed=len("validation"))[1][:, 0].tolist()
    assert result.final["val_weighted"] == pytest.approx(sum(index * y for index, y in enumerate(targets)))


def test_evaluating_more_often_does_not_change_training(ranks, tmp_path):
    for every in ("1 step", "6 steps"):
        options = {"validation": 5, "dropout": 0.5}
        ranks.train(toy("Sentences", tmp_path / every, options, evaluation={"every": every}), 2)
    assert column(tmp_path / "1 step", "train_loss") == column(tmp_path / "6 steps", "train_loss")


def test_the_test_split_is_scored_with_the_best_model_not_the_last(ranks, tmp_path):
    config = toy("Sentences", tmp_path, {"validation": 5, "test": 7}, evaluation={"every": "1 step", "mode": "max"})
    result = ranks.train(config, 2)
    model = toys.NextToken().double()
    model.load_state_dict(weights(tmp_path))
    expected = plain.sentence_loss(model, toys.sentences(7, seed=len("test"))).item()
    assert result.best["step"] < result.steps
    assert result.test == {"step": result.best["step"], "test_loss": pytest.approx(expected, abs=1e-13)}


def test_with_batch_norm_the_logged_loss_is_the_saved_models(ranks, tmp_path):
    result = ranks.train(toy("Points", tmp_path, {"batch_norm": True}, training={"micro_batch_size": 2}), 3)
    model = toys.Points(batch_norm=True).model().double().eval()
    model.load_state_dict(weights(tmp_path))
    inputs, targets = (tensor.double() for tensor in toys.points(9, seed=len("validation")))
    assert result.best["val_loss"] == pytest.approx((model(inputs) - targets).square().mean().item(), abs=1e-13)
    assert torch.equal(model.constant, torch.tensor([0.1, 1.7e9, -torch.inf]).double())


@pytest.mark.parametrize(
    "kind", ["torchmetrics in metrics", "torchmetrics in loss", "all_reduce", "a list on self", "texts"]
)
def test_metrics_that_use_collectives_state_or_text_count_every_row_once(ranks, tmp_path, kind):
    ranks.train(recipe(tmp_path, "Measured", evaluation={"batch_size": 2}, kind=kind), 2)
    total = sum(x.sum().item() for x, _ in rows_of("validation", 5))
    assert column(tmp_path, "val_total") == pytest.approx([total] * 2, abs=1e-12)
    assert ("Rank 0 evaluates alone" in ranks.notes) == (kind in ("torchmetrics in loss", "a list on self"))


@pytest.mark.parametrize(("workers", "size"), [((1,), 1), ((3, 2), 4)], ids=str)
def test_named_sets_are_evaluated_apart_and_a_costly_one_at_its_own_interval(ranks, tmp_path, workers, size):
    evaluation = {"every": "2 steps", "batch_size": size, "intervals": {"costly": "3 steps"}, "monitor": "val_few_loss"}
    result = ranks.train_in_parts(
        hooked(tmp_path, "Sets", evaluation=evaluation, training={"duration": "7 steps"}), *workers
    )
    model, expected = start(Fit()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(plain.batches(SIZE, 8, 7), 1):
        plain.train(model, optimizer, lambda rows: mean_loss(model, rows), [batch])
        whole, few = mean_loss(model, slice(None), "validation").item(), mean_loss(model, slice(4), "few").item()
        row = {
            "step": step,
            "val_loss": (SIZE * whole + 4 * few) / (SIZE + 4),
            "val_whole_loss": whole,
            "val_few_loss": few,
        }
        costly = {"val_costly_loss": whole, "val_costly_step": step} if step in (3, 6, 7) else {}
        expected += [row | costly] * (step not in (1, 5))
    logged = [{key: row[key] for key in row if key != "examples"} for row in rows(tmp_path) if "val_loss" in row]
    assert logged == [pytest.approx(row, abs=1e-12) for row in expected]
    assert result.best["step"] == min(expected, key=lambda row: row["val_few_loss"])["step"]
    assert result.test["test_costly_step"] == result.best["step"]


def test_only_the_evaluations_that_have_the_monitored_value_count_for_patience(ranks, tmp_path):
    evaluation = {"every": "1 step", "intervals": {"costly": "2 steps"}, "early_stopping": {"patience": 1}}
    config = hooked(tmp_path, "Sets", evaluation=evaluation | {"monitor": "val_costly_step", "mode": "min"})
    result = ranks.train(config, 2)
    assert (result.status, result.steps, result.best["step"]) == ("early_stopped", 4, 2)


def test_keep_last_ships_and_tests_the_last_weights_though_an_earlier_evaluation_was_best(ranks, tmp_path):
    evaluation = {"every": "1 step", "monitor": "val_costly_step", "mode": "min", "keep": "last"}
    config = hooked(tmp_path, "Sets", evaluation=evaluation)
    ranks.train(config, 1, stop_after=3)
    assert plain.largest_difference(weights(tmp_path), last_weights(tmp_path)) == 0
    result, model = ranks.train(config, 2), start(Fit())
    plain.train(
        model, torch.optim.SGD(model.parameters(), 0.1), lambda rows: mean_loss(model, rows), plain.batches(SIZE, 8, 6)
    )
    assert plain.largest_difference(weights(tmp_path), model.state_dict()) < 1e-12
    assert (result.best["step"], result.test["step"], result.kept) == (1, 6, "last")
    assert result.test["test_whole_loss"] == pytest.approx(mean_loss(model, slice(None), "test").item(), abs=1e-12)


@pytest.mark.parametrize(
    ("task", "evaluation", "words"),
    [
        ("Sets", {"intervals": {"cheap": "1 step"}}, "It has whole, few, costly"),
        ("Fit", {"intervals": {"costly": "1 step"}}, r"Return \{name: dataset\}"),
        ("Sets", {"intervals": dict.fromkeys(["whole", "few", "costly"], "1 step")}, "every validation set"),
        ("Sets", {"monitor": "val_negative_loss"}, "no validation set called negative"),
        ("Fit", {"global_batch_size": 4}, "only a GlobalBatchTask"),
    ],
)
def test_settings_that_name_no_set_are_refused_by_the_plan(tmp_path, task, evaluation, words):
    with pytest.raises(InputError, match=words):
        orchestrator.plan(hooked(tmp_path, task, evaluation=evaluation))

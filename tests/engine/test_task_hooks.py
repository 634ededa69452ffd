import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import orchestrator
from orchestrator import InputError
from tests.support import plain
from tests.support.hooked import SIZE, Averaged, Fit, Taught, mean_loss, start, table
from tests.support.runs import column, hooked, weights


def test_a_callback_is_called_in_order_keeps_its_state_is_monitored_and_stops_the_run(ranks, tmp_path):
    evaluation = {"monitor": "val_twice", "mode": "min"}
    options, training = {"file": str(tmp_path / "calls")}, {"duration": "9 steps"}
    config = hooked(tmp_path / "run", "Witnessed", options, training=training, evaluation=evaluation)
    result = ranks.train_in_parts(config, 2, 3)
    assert (tmp_path / "calls").read_text().splitlines() == [
        *("start with 0 at 0", "checkpoint at 2", "start with 2 at 2"),
        *("val_loss at 3", "val_loss at 6", "checkpoint at 6", "end at 6"),
    ]
    assert column(tmp_path / "run", "train_steps") == [1, 2, 3, 4, 5, 6]
    assert (result.status, result.best["val_twice"]) == ("early_stopped", 2 * result.best["val_loss"])
    assert ranks.warnings == ""


def test_a_resume_warns_of_a_callbacks_state_that_was_not_saved(ranks, tmp_path):
    ranks.train_in_parts(hooked(tmp_path / "run", "Witnessed", {"file": str(tmp_path / "calls"), "saves": False}), 1, 1)
    assert "Witness.steps" in ranks.warnings


@pytest.mark.parametrize(("decay", "first_step"), [(0.6, 1), (None, 3)])
def test_the_weight_average_is_torchs_and_is_evaluated_tested_and_shipped(ranks, tmp_path, decay, first_step):
    options, evaluation = {"decay": decay, "first_step": first_step}, {"keep": "last"}
    result = ranks.train_in_parts(hooked(tmp_path, "Averaged", options, evaluation=evaluation), 2, 3, 1)
    model = start(Averaged())
    average = AveragedModel(model, multi_avg_fn=decay and get_ema_multi_avg_fn(decay), use_buffers=True).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(plain.batches(SIZE, 8, 6), 1):
        optimizer.zero_grad()
        for part in torch.tensor(batch).split(3):
            (mean_loss(model, part) * len(part) / len(batch)).backward()
        optimizer.step()
        if step >= first_step:
            average.update_parameters(model)
    expected = average.module.state_dict() | {"1.num_batches_tracked": model[1].num_batches_tracked}
    assert plain.largest_difference(weights(tmp_path), expected) < 1e-12
    for split, name, found in (("validation", "val_loss", result.final), ("test", "test_loss", result.test)):
        assert found[name] == pytest.approx(mean_loss(average, slice(None), split).item(), abs=1e-12)
    assert "does not hold" not in ranks.warnings


def test_the_average_covers_a_part_that_is_frozen_at_each_steps_end(ranks, tmp_path):
    ranks.train(hooked(tmp_path, "Toggles", evaluation={"keep": "last"}), 2)
    model = start(Fit())
    average = AveragedModel(model)
    for batch in plain.batches(SIZE, 8, 6):
        for part in (model[0], model[2:]):
            plain.train(model, torch.optim.SGD(part.parameters(), 0.1), lambda rows: mean_loss(model, rows), [batch])
        average.update_parameters(model)
    assert plain.largest_difference(weights(tmp_path), average.module.state_dict()) < 1e-12


@pytest.mark.parametrize("writes", [False, True])
def test_a_callback_that_samples_leaves_no_trace_and_one_that_changes_the_model_is_warned_of(ranks, tmp_path, writes):
    expected = ranks.train(hooked(tmp_path / "without", "Normed"), 2)
    assert ranks.train(hooked(tmp_path / "with", "Sampled", {"writes": writes}), 2).test == expected.test
    assert plain.largest_difference(weights(tmp_path / "with"), weights(tmp_path / "without")) == 0
    assert ("on_train_end changed 0.bias" in ranks.warnings) == writes and "on_evaluation_end" not in ranks.warnings


def test_an_average_that_would_keep_the_first_weights_is_warned_of(ranks, tmp_path):
    ranks.train(hooked(tmp_path, "Averaged", {"decay": 0.9}), 2)
    assert ranks.warnings.count("still 59% of the average") == 1  # 0.9 ** 5


def test_a_fault_in_making_the_callbacks_ends_the_run(ranks, tmp_path):
    with pytest.raises(TypeError, match="decai"):
        ranks.train(hooked(tmp_path, "Misuses", {"how": "typo"}), 1)


def test_a_task_that_has_the_hooks_names_for_its_own_ends_trains_as_one_without(ranks, tmp_path):
    for task in ("OwnNames", "Fit"):
        ranks.train(hooked(tmp_path / task, task), 2)
        assert ranks.warnings == ""
    assert plain.largest_difference(weights(tmp_path / "OwnNames"), weights(tmp_path / "Fit")) == 0
    assert not [one for one in orchestrator.plan(hooked(tmp_path / "plan", "OwnNames")).warnings if "never" in one]


def test_a_hook_with_other_parameters_that_nothing_calls_is_warned_of(tmp_path):
    assert "scheduler(self, optimizer, total_steps)" in str(orchestrator.plan(hooked(tmp_path, "NearMiss")))


def test_a_companion_is_cast_and_in_evaluation_mode_and_not_saved(ranks, tmp_path):
    ranks.train_in_parts(hooked(tmp_path, "Taught", evaluation={"keep": "last"}), 2, 1)
    model, x = start(task := Taught()), table()[0]
    targets = task.teachers[0][1].double()(x)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plain.train(
        model, optimizer, lambda rows: (model(x[rows]) - targets[rows]).square().mean(), plain.batches(SIZE, 8, 6)
    )
    assert plain.largest_difference(weights(tmp_path), model.state_dict()) < 1e-12
    assert ranks.warnings == "" and weights(tmp_path).keys() == Fit().model().state_dict().keys()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("context in dataset", r"context\(\) has no step"),
        ("empty set", "'b' is empty"),
        ("companion inside", "companion 0 is a part of the model"),
        ("unfreeze in loss", "0.weight was unfrozen.* after_step"),
        ("unfreeze outside the optimizer", "no optimizer has it"),
        ("log loss", "'loss' is kept"),
        ("log a list", "given a list"),
        ("log no name", "1.0 is no name"),
        ("steps its scheduler", "steps a StepLR itself"),
        ("no scheduler", "not a function"),
        ("other mode", "mode='min'"),
        ("other optimizer", "the one that it is given"),
        ("negative weight", "example 1 is -1"),
        ("few weights", "each of the 21 examples"),
        ("a class", "instances of Callback"),
        ("other names", "module.0.weight"),
        ("unsafe", "random.Random"),
    ],
)
def test_a_misuse_is_refused_in_words_before_anything_is_saved(ranks, tmp_path, how, words):
    with pytest.raises(InputError, match=words):
        ranks.train(hooked(tmp_path, "Misuses", {"how": how}), 1)
    assert not list(tmp_path.rglob("*.safetensors"))

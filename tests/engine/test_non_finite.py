import pytest
import torch

from orchestrator.events import Note
from tests.support import plain
from tests.support.runs import column, toy, weights
from tests.support.toys import Points, points

both_paths = pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["host", "device"])
SKIP = {"on_non_finite": "skip"}


def spoilt(output, examples, options=None, **training):
    options = {"spoilt": examples, "validation": 0} | (options or {})
    return toy("cramped.py:Spoilt", output, options, training=training, optimizer={"name": "adam", "lr": 0.01})


@both_paths
@pytest.mark.parametrize("bad", ["nan", "inf"])
def test_a_non_finite_loss_on_one_rank_stops_all_and_reaches_no_file(ranks, tmp_path, bad, as_on_a_gpu):
    rows = [[1, 1]] * 5 + [[bad, 1]] + [[1, 1]] * 6
    training = {"global_batch_size": 2, "shuffle": False}
    config = toy("Given", tmp_path, {"train": rows}, training=training, checkpoints={"every": "2 steps"})
    result = ranks.train(config, 2, as_on_a_gpu=as_on_a_gpu)
    assert (result.status, result.steps) == ("failed", 2)
    assert "loss was not finite at step 3" in result.reason
    assert result.reason.endswith("give such a loss by themselves: 5")
    assert weights(tmp_path)["weight"].item() == pytest.approx(0.8)
    assert column(tmp_path, "step") == [1, 2]


@both_paths
def test_a_non_finite_gradient_under_a_finite_loss_stops_too(ranks, tmp_path, as_on_a_gpu):
    config = toy("InfiniteSlope", tmp_path, {"train": [[1, 1]] * 3}, training={"shuffle": False})
    result = ranks.train(config, 1, as_on_a_gpu=as_on_a_gpu)
    assert "gradient was not finite at step 1" in result.reason
    assert result.reason.endswith("its training examples are 0, 1, 2")


@both_paths
@pytest.mark.parametrize("workers", [1, 3])
def test_skipping_gives_a_plain_loop_that_leaves_out_those_batches(ranks, tmp_path, workers, as_on_a_gpu):
    result = ranks.train(spoilt(tmp_path, [7, 30], duration="2 epochs", **SKIP), workers, as_on_a_gpu=as_on_a_gpu)

    torch.manual_seed(0)
    model, (inputs, targets) = Points().model().double(), (part.double() for part in points(40, seed=len("train")))
    clean = [batch for batch in plain.batches(40, 8, 10) if not {7, 30} & set(batch)]
    plain.train(
        model,
        torch.optim.Adam(model.parameters(), 0.01),
        lambda i: (model(inputs[i]) - targets[i]).square().mean(),
        clean,
    )
    assert plain.largest_difference(weights(tmp_path), model.state_dict()) < 1e-12
    assert (result.status, result.steps, result.skipped_steps) == ("completed", 10, 10 - len(clean))
    notes = [event.text for event in ranks.events if isinstance(event, Note)]
    assert len(notes) == result.skipped_steps
    assert all(note.endswith(("themselves: 7.", "themselves: 30.", "themselves: 7, 30.")) for note in notes)


@both_paths
def test_a_skipped_step_leaves_batch_norms_statistics_as_they_were(ranks, tmp_path, as_on_a_gpu):
    for name, steps in (("before", 2), ("after", 3)):
        config = spoilt(tmp_path / name, [17], {"batch_norm": True}, duration=f"{steps} steps", shuffle=False, **SKIP)
        ranks.train(config, 2, as_on_a_gpu=as_on_a_gpu)
    assert plain.largest_difference(weights(tmp_path / "after"), weights(tmp_path / "before")) == 0


def test_skipped_losses_do_not_wear_down_float16s_loss_scale(ranks, tmp_path):
    """Each of them would halve it, and 33 halvings leave no scale to try."""
    config = spoilt(tmp_path, [0], {"size": 16, "magnitude": 0.01}, duration="80 steps", precision="float16", **SKIP)
    assert ranks.train(config, 1).skipped_steps == 40


def test_twenty_skips_in_a_row_end_the_run_though_it_was_resumed_among_them(ranks, tmp_path):
    config = spoilt(tmp_path, list(range(40)), duration="100 steps", **SKIP)
    assert ranks.train(config, 2, stop_after=12).skipped_steps == 12
    result = ranks.train(config, 3)
    assert (result.status, result.skipped_steps) == ("failed", 20)
    assert "at step 20, in epoch 4, which makes 20 steps in a row" in result.reason


@pytest.mark.parametrize("rule", ["stop", "skip"])
def test_weights_that_overflow_from_a_finite_gradient_are_not_saved(ranks, tmp_path, rule):
    """Each step takes 1e308 off the weight, which is finite after one and not after two."""
    sections = {"training": {"on_non_finite": rule}, "optimizer": {"lr": 1e308}, "checkpoints": {"every": "1 step"}}
    result = ranks.train(toy("Given", tmp_path, {"train": [[1, 1]]}, **sections), 1)
    assert "the weights were not finite after step 2" in result.reason
    assert weights(tmp_path)["weight"].item() == -1e308

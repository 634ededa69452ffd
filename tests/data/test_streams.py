import itertools

import pytest
import torch
from torch.utils.data import IterableDataset

import orchestrator
from orchestrator import InputError
from orchestrator.data.examples import Stream
from tests.support import plain
from tests.support.runs import column, toy, weights
from tests.support.toys import Points, points


def plain_loop(batches):
    """Each batch lists (pass, example) pairs."""
    torch.manual_seed(0)
    model, (inputs, targets) = Points().model().double(), points(21, seed=len("train"))

    def loss(pairs):
        passes, rows = torch.tensor(pairs).T
        return (model((inputs[rows] + passes[:, None]).double()) - targets[rows]).square().mean()

    losses = plain.train(model, torch.optim.SGD(model.parameters(), lr=0.1), loss, batches)
    return model, losses


@pytest.mark.parametrize("workers", [1, 3])
def test_a_stream_with_no_length_starts_again_and_fills_every_batch(ranks, tmp_path, workers):
    result = ranks.train(toy("Streamed", tmp_path), workers)
    pairs = [divmod(position, 21) for position in range(48)]
    model, losses = plain_loop([pairs[start : start + 8] for start in range(0, 48, 8)])
    assert column(tmp_path, "train_loss") == pytest.approx(losses, abs=1e-12)
    inputs, targets = points(9, seed=len("validation"))
    assert result.final["val_loss"] == pytest.approx((model(inputs.double()) - targets).square().mean().item(), 1e-12)


def test_a_stream_with_a_length_has_epochs_with_a_short_last_batch(ranks, tmp_path):
    ranks.train(toy("Streamed", tmp_path, {"length": 21}, training={"duration": "2 epochs"}), 2)
    batches = [[(epoch, row) for row in range(21)][start : start + 8] for epoch in (0, 1) for start in (0, 8, 16)]
    assert column(tmp_path, "train_loss") == pytest.approx(plain_loop(batches)[1], abs=1e-12)


def test_a_random_stream_resumes_exactly_on_other_workers_and_through_a_loader(ranks, tmp_path):
    ranks.train(toy("Streamed", tmp_path / "whole", {"noisy": True}), 1)
    config = toy("Streamed", tmp_path / "resumed", {"noisy": True}, training={"loader_processes": 2})
    assert ranks.train(config, 2, stop_after=4).status == "interrupted"
    ranks.train(config, 3)
    assert plain.largest_difference(weights(tmp_path / "whole"), weights(tmp_path / "resumed")) < 1e-12


@pytest.mark.parametrize(
    ("options", "duration", "words"),
    [
        ({"by_rank": True}, "6 steps", "do not split it by rank"),
        ({}, "2 epochs", "has no __len__, so it has no epochs"),
        ({"length": 24}, "6 steps", "ended before the 24 examples"),
        ({"size": 0}, "6 steps", "has no examples"),
    ],
)
def test_a_stream_that_cannot_keep_the_promise_is_refused(ranks, tmp_path, options, duration, words):
    with pytest.raises(InputError, match=words):
        ranks.train(toy("Streamed", tmp_path, options, training={"duration": duration}), 1 + ("by_rank" in options))


def test_the_plan_states_what_a_stream_gets(tmp_path):
    plan = orchestrator.plan(toy("Streamed", tmp_path, training={"duration": "100 examples"}))
    assert (plan.total_steps, plan.validation_examples) == (13, 9)
    assert "Every worker reads all of it" in " ".join(str(plan).split())
    assert any("give evaluation.every in steps" in warning for warning in plan.warnings)


def test_a_validation_stream_with_no_end_is_refused():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.count()

    with pytest.raises(InputError, match="goes on past 1,000,000"):
        Stream(Endless(), "dataset", "validation", 0)


def test_a_split_by_rank_is_found_inside_any_kind_of_batch(ranks, tmp_path):
    with pytest.raises(InputError, match="do not split it by rank"):
        ranks.train(toy("StreamedAsObjects", tmp_path, {"by_rank": True}), 2)

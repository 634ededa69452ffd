import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

import orchestrator
from orchestrator import InputError
from orchestrator.data.examples import Examples, StreamReader
from tests.support import plain
from tests.support.runs import column, toy, weights
from tests.support.toys import Noisy, Points, points

TENSORS = TensorDataset(torch.randn(9, 2), torch.arange(9))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return [2 * tensor for tensor in super().__getitem__(index)]


@pytest.mark.parametrize(
    "dataset", [TENSORS, Doubled(*TENSORS.tensors), Subset(Subset(TENSORS, [8, 6, 4, 2]), [3, 0, 1])]
)
def test_a_batch_is_what_torchs_own_collation_gives(dataset):
    batch = Examples(Points(), dataset, "train", seed=0).batch(np.array([2, 0]), epoch=0)
    expected = default_collate([dataset[2], dataset[0]])
    assert all(torch.equal(ours, torchs) for ours, torchs in zip(batch, expected, strict=True))


def test_tensors_are_fetched_by_the_batch_not_row_by_row(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *_: pytest.fail("fetched a single row"))
    assert Examples(Points(), Subset(TENSORS, [4, 5]), "train", 0).batch(np.array([1]), 0)[1].tolist() == [5]


def test_an_examples_augmentation_depends_on_its_epoch_and_not_on_its_batch():
    examples = Examples(Points(), Subset(Noisy(np.random.rand), range(9)), "train", seed=0)
    alone, among_others = examples.batch(np.array([3]), 0)[0][0], examples.batch(np.array([1, 3]), 0)[0][1]
    assert torch.equal(alone, among_others)
    assert not torch.equal(alone, examples.batch(np.array([3]), 1)[0][0])


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (DataLoader(TENSORS), "Return its dataset"),
        (iter([]), "by position"),
        (TENSORS.tensors, "TensorDataset"),
    ],
)
def test_what_is_not_a_dataset_is_refused_with_the_fix(dataset, words):
    with pytest.raises(InputError, match=words):
        Examples(Points(), dataset, "train", seed=0)


def test_a_dataset_that_augments_whole_batches_is_still_seeded_by_the_example():
    class Batched(Noisy):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    for noise in (np.random.rand, random.random, lambda: torch.rand(())):
        alone, second = (Examples(Points(), Batched(noise), "train", 0).batch(np.array(i), 0) for i in ([3], [1, 3]))
        assert torch.equal(alone[0][0], second[0][1])


def test_torch_and_numpy_do_not_draw_in_lockstep():
    examples = Examples(Points(), Noisy(lambda: 100.0 * (np.random.randint(4) == torch.randint(4, ()))), "train", 0)
    assert (examples.batch(np.arange(20), 0)[0][:, 0] > 50).sum() < 12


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
        ({"by_rank": True}, "6 steps", "by rank"),
        ({}, "2 epochs", "no epochs"),
        ({"length": 24}, "6 steps", "ended before the 24"),
        ({"size": 0}, "6 steps", "has no examples"),
    ],
)
def test_a_stream_that_cannot_keep_the_promise_is_refused(ranks, tmp_path, options, duration, words):
    with pytest.raises(InputError, match=words):
        ranks.train(toy("Streamed", tmp_path, options, training={"duration": duration}), 1 + ("by_rank" in options))


def test_the_plan_states_what_a_stream_gets(tmp_path):
    plan = orchestrator.plan(toy("Streamed", tmp_path, training={"duration": "100 examples"}))
    assert (plan.total_steps, plan.validation_examples) == (13, 9)
    assert "Every worker reads" in " ".join(str(plan).split())
    assert any("evaluation.every in steps" in warning for warning in plan.warnings)


def test_a_validation_stream_with_no_end_is_refused():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.count()

    with pytest.raises(InputError, match="goes on past 1,000,000"):
        StreamReader(Endless(), "dataset", "validation", 0)


def test_a_split_by_rank_is_found_inside_any_kind_of_batch(ranks, tmp_path):
    with pytest.raises(InputError, match="by rank"):
        ranks.train(toy("StreamedAsObjects", tmp_path, {"by_rank": True}), 2)

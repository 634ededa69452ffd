import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    default_collate,
)

import orchestrator
from orchestrator import InputError
from orchestrator.data.examples import Examples, NeedsLargerBatch
from orchestrator.data.stream_reader import StreamReader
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


class OnlyByLists:
    def __len__(self):
        return 4

    def __getitems__(self, indices):
        return [torch.tensor(index) for index in indices]


class NotByLists(list):
    __getitems__ = None


class NegatedByLists(TensorDataset):
    def __getitems__(self, indices):
        return [(-self.tensors[0][index],) for index in indices]


class ByPosition(dict):
    def __getitem__(self, position):
        return list(self.values())[position]


NAMED = {"7": torch.tensor(1), "007": torch.tensor(2), "scan": torch.tensor(3), (0, 1): torch.tensor(4)}
LAYOUTS = {
    "the last rows": lambda: Subset(TENSORS, range(-4, 0)),
    "the last of the last rows": lambda: Subset(Subset(TENSORS, [-1, 0, -3, 4]), [-1, -2, 0]),
    "names": lambda: Subset(NAMED, ["scan", "7", "007"]),
    "names that look like numbers": lambda: Subset(NAMED, ["007", "7", "007"]),
    "mixed keys": lambda: Subset(Subset(NAMED, [(0, 1), "7", "scan"]), [2, 0, 1]),
    "pairs of keys": lambda: Subset(torch.arange(9).reshape(3, 3), [(0, 1), (2, 2), (1, 0)]),
    "slices": lambda: Subset(torch.arange(9), [slice(0, 2), slice(4, 6), slice(5, 7)]),
    "joined": lambda: Subset(ConcatDataset([TENSORS, Subset(TENSORS, [-1])]), torch.tensor([9, -2, 0])),
    "columns": lambda: StackDataset(x=np.eye(3), name=["a", "b", "c"]),
    "an array": lambda: np.arange(6.0).reshape(3, 2),
    "numbered": lambda: {number: torch.tensor(number) for number in range(3)},
    "unsigned": lambda: TensorDataset(torch.arange(3).to(torch.uint16)),
    "nested": lambda: TensorDataset(torch.nested.nested_tensor(list(torch.eye(3)), layout=torch.jagged)),
    "a tuple of rows": lambda: torch.eye(9).unbind(),
    "a dict by position": lambda: ByPosition(a=1, b=2, c=3),
    "only __getitems__": OnlyByLists,
    "__getitems__ is None": lambda: NotByLists([1, 2, 3]),
    "tensors with __getitems__": lambda: NegatedByLists(torch.arange(3)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_is_what_a_dataloader_gives_whatever_the_layout(layout):
    dataset = LAYOUTS[layout]()
    [expected] = DataLoader(dataset, batch_sampler=[[2, 0]])
    assert repr(Examples(Points(), dataset, "train", seed=0).batch(np.array([2, 0]), epoch=0)) == repr(expected)


def test_a_collate_that_the_task_sets_on_itself_is_used():
    task = Points()
    task.collate = len
    assert Examples(task, TENSORS, "train", seed=0).batch(np.array([2, 0]), epoch=0) == 2


def test_an_augmentation_that_only_getitems_has_is_kept():
    class Shifted(list):
        def __getitems__(self, indices):
            return [self[index] + 1 + torch.rand(()) for index in indices]

    assert Examples(Points(), Shifted([0.0, 0.0]), "train", 0).batch(np.arange(2), 0).min() >= 1


def test_a_collate_is_blamed_on_the_micro_batch_only_if_it_takes_the_global_batch():
    task = Points()
    task.collate = lambda rows: torch.tensor(rows).view(4, -1)
    with pytest.raises(NeedsLargerBatch, match=r"one of 2 .* global batch of 4.*evaluation\.batch_size"):
        Examples(task, range(9), "validation", 0, global_batch_size=4).batch(np.arange(2), 0)
    with pytest.raises(RuntimeError, match="size 2"):
        Examples(task, range(9), "validation", 0, global_batch_size=3).batch(np.arange(2), 0)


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
        ({"x": torch.zeros(3), "y": [0, 1, 0]}, "StackDataset"),
        ({"near": TENSORS, "far": TENSORS}, "dict of datasets.*ConcatDataset"),
        ({"near": [TENSORS[0]], "far": [TENSORS[1]]}, "dict of datasets.*ConcatDataset"),
        ([TENSORS, TENSORS], "list of datasets.*ConcatDataset"),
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

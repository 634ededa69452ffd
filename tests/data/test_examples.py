import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from orchestrator import InputError
from orchestrator.data.examples import Examples
from tests.support.toys import Noisy, Points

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

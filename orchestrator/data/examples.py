"""Fetching the examples of one split by position, as collated batches."""

import copy
import os
import sys
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from orchestrator.data.sampler import Indices
from orchestrator.data.seeding import RngState, rng_positions, seed_from
from orchestrator.errors import InputError
from orchestrator.task import Task, defines

ENDLESS = sys.maxsize
"""The size of a training stream that has no length. It starts again whenever it runs out."""
GIVEN = "given"
"""The split name of data that was given to a command, such as `evaluate --data`."""

_MAX_COUNTED = 1_000_000
_END = object()


class Examples:
    """One split's examples. Their randomness depends on the seed, epoch and example, never on who fetches them."""

    def __init__(self, task: Task, dataset: Any, split: str, seed: int) -> None:
        call = f"{type(task).__name__}.dataset({split!r})" if split != GIVEN else f"{type(task).__name__}.dataset_at"
        self._stream = StreamReader(dataset, call, split, seed) if isinstance(dataset, IterableDataset) else None
        if self._stream is None:
            _check_indexable(dataset, call)
        self._task, self._split, self._seed = task, split, seed
        self._size = self._stream.size if self._stream else len(dataset)
        self._rows: Indices | None = None
        self._as_given = dataset
        while type(dataset) is Subset:  # looked through, to keep the fast path and per-example seeds
            rows = np.asarray(dataset.indices, dtype=np.int64)
            self._rows = rows if self._rows is None else rows[self._rows]
            dataset = dataset.dataset
        self._dataset, self._fetches_whole = dataset, hasattr(dataset, "__getitems__")
        self._is_plain_tensors = type(dataset).__getitem__ is TensorDataset.__getitem__ and not defines(task, "collate")

    def __len__(self) -> int:
        return self._size

    @property
    def is_stream(self) -> bool:
        return self._stream is not None

    @property
    def is_endless(self) -> bool:
        return self._size == ENDLESS

    @cached_property
    def lengths(self) -> Indices | None:
        given = None if self._stream else type(self._task).example_lengths(self._task, self._as_given)
        if given is None:
            return None
        lengths = np.asarray(given)
        if lengths.shape != (self._size,) or lengths.dtype.kind not in "iu":
            raise InputError(
                f"{type(self._task).__name__}.example_lengths must return one whole number for each of the "
                f"{self._size:,} examples, not {lengths.dtype} of shape {list(lengths.shape)}."
            )
        return lengths

    def subset(self, size: int) -> "Examples":
        """A subset of `size` examples: spread evenly over the split, or the first of a stream."""
        cut = copy.copy(self)
        cut._size, rows = size, np.arange(size, dtype=np.int64) * self._size // size
        cut._rows = rows if self._rows is None else self._rows[rows]
        return cut

    def batch(self, indices: Indices, epoch: int) -> Any:
        if self._stream:
            streamed = self._stream.examples(indices, epoch)
            seed_from(self._seed, self._split, epoch, int(indices[-1]))
            return self._task.collate(streamed)
        rows = indices if self._rows is None else self._rows[indices]
        if self._is_plain_tensors:
            chosen = torch.from_numpy(rows)
            return [
                tensor.index_select(0, chosen) if tensor.is_cpu else tensor[chosen] for tensor in self._dataset.tensors
            ]
        if self._fetches_whole:
            seed_from(self._seed, self._split, epoch, int(indices[-1]))
            before = rng_positions()
            fetched = self._dataset.__getitems__(rows.tolist())
            is_rows = isinstance(fetched, list) and len(fetched) == len(rows)
            if not is_rows or rng_positions() == before:
                return self._task.collate(fetched)
            self._fetches_whole = False  # it augments, so each example needs its own seed
        examples = []
        for index, row in zip(indices.tolist(), rows.tolist(), strict=True):
            seed_from(self._seed, self._split, epoch, index)
            examples.append(self._dataset[row])
        return self._task.collate(examples)


def _check_indexable(dataset: Any, call: str) -> None:
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise InputError(f"{call} returned a DataLoader. Return its dataset: the batches are made for you.")
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"{call} returned a {type(dataset).__name__}, which cannot be read by position. "
            "Return something with __len__ and __getitem__, or a torch.utils.data.IterableDataset."
        )
    if isinstance(dataset, dict) and 0 not in dataset:
        raise InputError(f"{call} returned a dict. Return torch.utils.data.StackDataset(**it), or a list of examples.")
    if isinstance(dataset, tuple) and dataset and all(isinstance(part, torch.Tensor) for part in dataset):
        raise InputError(
            f"{call} returned a tuple of tensors, which would be {len(dataset)} examples. "
            "Return TensorDataset(*tensors), or a list of examples."
        )


class StreamReader:
    """Reads an `IterableDataset` by position.

    Every worker reads the whole stream and keeps its own micro-batches, so the result is the same on any number
    of workers. The price is that reading does not get quicker with more of them, and that a resume reads again
    up to where it stopped.
    """

    def __init__(self, dataset: Any, call: str, split: str, seed: int) -> None:
        self._dataset, self._call, self._split, self._seed = dataset, call, split, seed
        self._reading: tuple[int, int] | None = None  # the process too, since a forked one shares open files
        self._items: Iterator[Any] = iter(())
        self._position, self._rng_state = 0, RngState.now()
        try:
            self.size = len(dataset)
        except TypeError:
            self.size = ENDLESS if split == "train" else self._count()

    def examples(self, positions: Indices, epoch: int) -> list[Any]:
        wanted = sorted(set(positions.tolist()))
        if self._reading != (os.getpid(), epoch) or wanted[0] < self._position:
            self._start(epoch)
        self._rng_state.restore()  # the stream must not notice what training drew meanwhile
        found = {}
        for position in wanted:
            found[position] = next(islice(self._items, position - self._position, None), _END)
            self._position = position + 1
            if found[position] is _END:
                raise InputError(f"{self._call} ended before the {self.size:,} examples that it should have.")
        self._rng_state = RngState.now()
        return [found[position] for position in positions.tolist()]

    def _start(self, epoch: int) -> None:
        self._reading, self._position = (os.getpid(), epoch), 0
        self._items = self._passes() if self.size == ENDLESS else self._pass(epoch)
        self._rng_state = RngState.now()

    def _pass(self, number: int) -> Iterator[Any]:
        seed_from(self._seed, self._split, "stream", number)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(number)
        yield from self._dataset

    def _passes(self) -> Iterator[Any]:
        for number in range(ENDLESS):
            items = self._pass(number)
            if (first := next(items, _END)) is _END:
                cause = " when it is read again. Open its source in __iter__" if number else ""
                raise InputError(f"{self._call} has no examples{cause}.")
            yield first
            yield from items

    def _count(self) -> int:
        count = sum(1 for _ in islice(self._pass(0), _MAX_COUNTED + 1))
        if count > _MAX_COUNTED:
            raise InputError(f"{self._call} goes on past {_MAX_COUNTED:,} examples. End it, or give it a __len__.")
        return count

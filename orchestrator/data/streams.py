"""An `IterableDataset`, read by position like any other data.

Every worker reads the whole stream and keeps its own micro-batches, so the result is the same on any number
of workers. The price is that reading does not get quicker with more of them, and that a resume reads again
up to where it stopped.
"""

import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from orchestrator.data.order import Indices
from orchestrator.data.seeding import Generators, seed_from
from orchestrator.errors import InputError

ENDLESS = sys.maxsize
"""The size of a training stream that has no length. It starts again whenever it runs out."""

_MOST_COUNTED = 1_000_000
_END = object()


class Stream:
    def __init__(self, dataset: Any, call: str, split: str, seed: int) -> None:
        self._dataset, self._call, self._split, self._seed = dataset, call, split, seed
        self._reading: tuple[int, int] | None = None  # the process too, since a forked one shares open files
        self._items: Iterator[Any] = iter(())
        self._position, self._generators = 0, Generators.now()
        try:
            self.size = len(dataset)
        except TypeError:
            self.size = ENDLESS if split == "train" else self._count()

    def examples(self, positions: Indices, epoch: int) -> list[Any]:
        wanted = sorted(set(positions.tolist()))
        if self._reading != (os.getpid(), epoch) or wanted[0] < self._position:
            self._start(epoch)
        self._generators.restore()  # the stream must not notice what training drew meanwhile
        found = {}
        for position in wanted:
            found[position] = next(islice(self._items, position - self._position, None), _END)
            self._position = position + 1
            if found[position] is _END:
                raise InputError(f"{self._call} ended before the {self.size:,} examples that it should have.")
        self._generators = Generators.now()
        return [found[position] for position in positions.tolist()]

    def _start(self, epoch: int) -> None:
        self._reading, self._position = (os.getpid(), epoch), 0
        self._items = self._passes() if self.size == ENDLESS else self._pass(epoch)
        self._generators = Generators.now()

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
        count = sum(1 for _ in islice(self._pass(0), _MOST_COUNTED + 1))
        if count > _MOST_COUNTED:
            raise InputError(f"{self._call} goes on past {_MOST_COUNTED:,} examples. End it, or give it a __len__.")
        return count

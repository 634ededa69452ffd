"""Reading a plain `IterableDataset` by position."""

import os
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from orchestrator.data.sampler import Indices
from orchestrator.data.seeding import RngState, seed_from
from orchestrator.errors import InputError

ENDLESS = sys.maxsize
"""The size of a training stream that has no length. It starts again whenever it runs out."""
MAX_COUNTED = 1_000_000

_END = object()


class StreamReader:
    """Reads an `IterableDataset` by position.

    Every worker reads the whole stream and keeps its own micro-batches, so the result is the same on any number
    of workers. The price is that reading does not get quicker with more of them, and that a resume reads again
    up to where it stopped.
    """

    def __init__(self, dataset: Any, call: str, split: str, seed: int, reopen: Callable[[], Any] | None = None) -> None:
        self._dataset, self._call, self._split, self._seed = dataset, call, split, seed
        self._reopen, self._is_one_shot = reopen, False
        self._reading: tuple[int, int] | None = None  # the process too, since a forked one shares open files
        self._items: Iterator[Any] = iter(())
        self._position, self._rng_state = 0, RngState.now()
        try:
            self.size = len(dataset)
        except (TypeError, NotImplementedError):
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
        items = iter(()) if self._is_one_shot else self._read(number)
        first = next(items, _END)
        if first is _END and self._reopen:
            self._dataset, self._is_one_shot = self._reopen(), True
            first = next(items := self._read(number), _END)
        if first is _END:
            cause = " when it is read again. Open its source in __iter__" if number or self._reopen else ""
            raise InputError(f"{self._call} has no examples{cause}.")
        yield first
        yield from items

    def _read(self, number: int) -> Iterator[Any]:
        seed_from(self._seed, self._split, "stream", number)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(number)
        yield from self._dataset

    def _passes(self) -> Iterator[Any]:
        for number in range(ENDLESS):
            yield from self._pass(number)

    def _count(self) -> int:
        count = sum(1 for _ in islice(self._read(0), MAX_COUNTED + 1))
        if count > MAX_COUNTED:
            raise InputError(f"{self._call} goes on past {MAX_COUNTED:,} examples. End it, or give it a __len__.")
        return count

"""Reading a `ShardedStream` by position, one shard after another: for evaluation and the checks before training."""

import os
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate, groupby
from typing import Any

from orchestrator.data.forking import in_loader_process
from orchestrator.data.sampler import Indices
from orchestrator.data.shard_reader import ShardReader, unpack
from orchestrator.data.shard_source import ShardSource
from orchestrator.data.sketches import exact_digest
from orchestrator.data.stream_reader import ENDLESS
from orchestrator.errors import InputError

SAMPLE_SIZE = 8
"""The first examples of a training stream, which are read once and serve most checks."""

_MAX_KEPT = 32


class ShardedStreamReader:
    """Opens only the shards that hold the positions, one at a time. With `forks`, a process of its own reads them."""

    def __init__(self, source: ShardSource, forks: bool = False) -> None:
        self.source, self._forks = source, forks
        self._starts = [0, *accumulate(source.lengths or ())]
        self.size = ENDLESS if source.lengths is None else self._starts[-1]
        self._first: list[bytes] = []
        self._reader: tuple[int, int, ShardReader] | None = None  # the process too, since a fork shares open files

    def examples(self, positions: Indices, epoch: int) -> list[Any]:
        wanted = sorted(set(positions.tolist()))
        if self.size == ENDLESS or (self.source.split == "train" and wanted[-1] < _MAX_KEPT):
            if wanted[-1] >= len(self._first):
                self._first = self._run(partial(self._read_first, max(wanted[-1] + 1, SAMPLE_SIZE)))
            return [unpack(self._first[position]) for position in positions.tolist()]
        found = dict(zip(wanted, self._run(partial(self._read_at, wanted)), strict=True))
        return [unpack(found[position]) for position in positions.tolist()]

    def starts_alike(self) -> bool:
        """Whether the first examples are the same when they are read once more."""
        read = partial(self._run, partial(self._read_first, SAMPLE_SIZE))
        first, again = self._first[:SAMPLE_SIZE] or read(), read()
        return exact_digest(list(map(unpack, first))) == exact_digest(list(map(unpack, again)))

    def _run(self, read: Callable[[], list[bytes]]) -> list[bytes]:
        return in_loader_process(read) if self._forks else read()

    def _read_first(self, count: int) -> list[bytes]:
        """Read the stream's first `count` rows. A stream that has fewer starts again."""
        rows: list[bytes] = []
        for shard in range(len(self.source.stream.shards)):
            rows += ShardReader(self.source, shard, epoch=0).read(0, count - len(rows)).checked().rows
            if len(rows) == count:
                break
        if not rows:
            raise InputError(f"{self.source.call} has no examples: read yields nothing for any of its shards.")
        return [rows[position % len(rows)] for position in range(count)]

    def _read_at(self, positions: list[int]) -> list[bytes]:
        rows: list[bytes] = []
        for shard, within in groupby(positions, lambda position: bisect_right(self._starts, position) - 1):
            own = [position - self._starts[shard] for position in within]
            if not (self._reader and self._reader[:2] == (os.getpid(), shard) and self._reader[2].row <= own[0]):
                self._reader = os.getpid(), shard, ShardReader(self.source, shard, epoch=0)
            chunk = self._reader[2].read(own[0], own[-1] + 1 - own[0])
            if chunk.is_last:
                self._reader = None
            rows += [chunk.checked().rows[row - own[0]] for row in own]
        return rows

"""One worker's open shards of a training stream, which its loader processes, if it has any, read ahead."""

import multiprocessing
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.connection import Connection

import torch

from orchestrator.data.forking import collector_paused
from orchestrator.data.interleaving import Lane
from orchestrator.data.loader import init_process
from orchestrator.data.shard_reader import Chunk, ShardReader
from orchestrator.data.shard_source import ShardSource
from orchestrator.errors import Failure, TrainingError


class _OpenShards:
    """The shards that one process has open, all of one pass."""

    def __init__(self, source: ShardSource) -> None:
        self._source, self._epoch = source, 0
        self._readers: dict[int, ShardReader] = {}

    def read(self, epoch: int, shard: int, start: int, count: int) -> Chunk:
        if epoch != self._epoch:  # `drop_last` leaves some open
            self._epoch, self._readers = epoch, {}
        reader = self._readers.pop(shard, None) or ShardReader(self._source, shard, epoch)
        if not (chunk := reader.read(start, count)).is_last:
            self._readers[shard] = reader
        return chunk


class _LoaderProcess:
    """A fork with open shards of its own. A DataLoader's cannot be told which of them is to serve a request."""

    def __init__(self, source: ShardSource) -> None:
        context, self._source = multiprocessing.get_context("fork"), source
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs,), daemon=True)
        with collector_paused(), theirs:
            self._process.start()
        self._thread = ThreadPoolExecutor(1, "shard-loader")
        self._death: TrainingError | None = None

    def submit(self, epoch: int, shard: int, start: int, count: int) -> Future[Chunk]:
        return self._thread.submit(self._ask, epoch, shard, start, count)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._thread.shutdown(cancel_futures=True)
        self._pipe.close()

    def _ask(self, epoch: int, shard: int, start: int, count: int) -> Chunk:
        try:
            self._pipe.send((epoch, shard, start, count))
            chunk: Chunk = self._pipe.recv()
        except (EOFError, OSError):
            self._death = self._death or TrainingError(
                f"A loader process ended while it read {self._source.describe(shard)} of {self._source.call}. It may "
                "have run out of memory. With training.loader_processes at 0, the workers read for themselves."
            )
            return Chunk([], True, self._death)
        return chunk

    def _serve(self, pipe: Connection) -> None:
        init_process()
        self._pipe.close()  # so that the worker's end is noticed
        torch.set_num_threads(1)  # a fork has lost the others
        shards = _OpenShards(self._source)
        with suppress(EOFError, ConnectionError):
            while True:
                pipe.send(shards.read(*pipe.recv()))


@dataclass
class _Buffer:
    """The rows of a shard that have been read and not yet taken."""

    next_row: int
    rows: deque[bytes] = field(default_factory=deque)
    is_last: bool = False
    error: Failure | None = None
    pending: Future[Chunk] | None = None

    def add(self, chunk: Chunk) -> None:
        self.rows += chunk.rows
        self.next_row += len(chunk.rows)
        self.is_last, self.error, self.pending = chunk.is_last, chunk.error, None


class ShardLoader:
    """Holds the next rows of a worker's lanes. Which rows have been taken is for the caller to know."""

    def __init__(self, source: ShardSource, processes: int, workers: int) -> None:
        self._own, self._workers, self._epoch = _OpenShards(source), workers, 0
        self._processes = [_LoaderProcess(source) for _ in range(processes)]
        self._buffers: dict[int, _Buffer] = {}

    def begin(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._buffers = epoch, {}

    def read_ahead(self, lane: Lane, count: int) -> None:
        """Have a loader process work towards holding `count` rows of the lane. This does not wait."""
        buffer = self._buffers.setdefault(lane.shard, _Buffer(lane.row))
        if buffer.pending and buffer.pending.done():
            buffer.add(buffer.pending.result())
        if self._processes and not (buffer.pending or buffer.is_last) and count > len(buffer.rows):
            process = self._processes[lane.place // self._workers % len(self._processes)]
            buffer.pending = process.submit(self._epoch, lane.shard, buffer.next_row, count - len(buffer.rows))

    def peek(self, lane: Lane, count: int) -> Chunk:
        """The lane's next `count` rows, or as many as it has."""
        buffer = self._buffers.setdefault(lane.shard, _Buffer(lane.row))
        while (missing := count - len(buffer.rows)) > 0 and not buffer.is_last:
            if self._processes:
                self.read_ahead(lane, count)
                if buffer.pending:
                    buffer.add(buffer.pending.result())
            else:
                buffer.add(self._own.read(self._epoch, lane.shard, buffer.next_row, missing))
        if len(buffer.rows) > count:
            return Chunk(list(islice(buffer.rows, count)))
        return Chunk(list(buffer.rows), buffer.is_last, buffer.error)

    def take(self, lane: Lane) -> bytes:
        return self._buffers[lane.shard].rows.popleft()

    def forget(self, lane: Lane) -> None:
        del self._buffers[lane.shard]

    def close(self) -> None:
        for process in self._processes:
            process.close()

"""Reading one shard of a `ShardedStream`, with generators of its own, into rows that can go to another process."""

import io
import pickle
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from orchestrator.data.progress import Progress
from orchestrator.data.seeding import RngState, seed_from
from orchestrator.data.shard_source import ShardSource
from orchestrator.data.stream_reader import MAX_COUNTED
from orchestrator.errors import Failure, InputError
from orchestrator.formatting import counted
from orchestrator.run_context import Scope
from orchestrator.storage.retry import is_transient

_END = object()
_COUNTED_AT_ONCE = 64


class Chunk(NamedTuple):
    """Some consecutive examples of a shard, each packed."""

    rows: list[bytes]
    is_last: bool = False
    error: Failure | None = None
    """Why there are no more. It is raised only when the next is needed, however far ahead it was read."""

    def checked(self) -> "Chunk":
        if self.error:
            raise self.error
        return self


class ShardReader:
    """One pass over one shard. What `read` draws depends on the seed, the split, the pass and the shard alone."""

    def __init__(self, source: ShardSource, shard: int, epoch: int) -> None:
        self._source, self._shard, self._epoch = source, shard, epoch
        self._length = None if source.lengths is None else source.lengths[shard]
        self._rng_state: RngState | None = None
        self._failed_at = -1
        self._examples, self.row = _open(source, shard, epoch), 0

    def read(self, start: int, count: int) -> Chunk:
        """Up to `count` rows from `start`, which must not lie before `row`. The global generators are left changed."""
        rows: list[bytes] = []
        if start and start == self._length:  # on a resume
            return Chunk(rows, True)
        if self._rng_state:
            self._rng_state.restore()
        try:
            with Scope(None):  # in which step an example is read depends on the workers
                while self.row < start + count and (example := self._next()) is not _END:
                    packed = [self._packed(example)] if self.row >= start else []
                    self.row += 1
                    if self._length == 0 or (self.row == self._length and self._next() is not _END):
                        raise self._miscounted("more")
                    rows += packed
            is_last = self.row < start + count or self.row == self._length
            if is_last:
                self._check_end(start if count else 0)
        except InputError as error:
            return Chunk(rows, True, error.with_traceback(None))
        self._rng_state = RngState.now()
        return Chunk(rows, is_last)

    def _next(self) -> Any:
        try:
            try:
                return next(self._examples, _END)
            except OSError as error:
                if not is_transient(error) or self.row <= self._failed_at:
                    raise
            # A server may drop a connection that a slow lane has held for hours.
            self._failed_at, self._examples = self.row, _open(self._source, self._shard, self._epoch)
            for _ in range(self.row):
                next(self._examples)
            return next(self._examples, _END)
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            own = [f" at {frame.filename}:{frame.lineno}" for frame in frames if frame.filename == frames[0].filename]
            raise InputError(
                f"Reading {self._place()} failed{''.join(own[-1:])}: {type(error).__name__}: {error}"
            ) from None

    def _packed(self, example: Any) -> bytes:
        try:
            _Packer(file := io.BytesIO(), protocol=5).dump(example)
        except Exception as error:
            raise InputError(
                f"The example in {self._place()} cannot be sent to another worker ({error}). Yield what can be "
                "pickled, such as tensors, arrays, bytes and text."
            ) from None
        return file.getvalue()

    def _place(self) -> str:
        return f"row {self.row:,} (counted from 0) of {self._source.describe(self._shard)} of {self._source.call}"

    def _check_end(self, wanted: int) -> None:
        if self._length not in (None, self.row):
            raise self._miscounted(f"{self.row:,}")
        if self.row < wanted:
            raise InputError(
                f"In {self._source.call}, {self._source.describe(self._shard)} has {counted(self.row, 'example')}, "
                f"but this run has taken {wanted:,} from it. Put the data back, or start again with --restart."
            )

    def _miscounted(self, found: str) -> InputError:
        source = self._source
        claim = "it had when it was counted" if source.stream.lengths is None else "lengths gives for it"
        return InputError(
            f"In {source.call}, {source.describe(self._shard)} does not have the {self._length:,} examples that "
            f"{claim}, but {found}. read must yield that many in every pass."
        )


def _open(source: ShardSource, shard: int, epoch: int) -> Iterator[Any]:
    seed_from(source.seed, source.split, "shard", epoch, shard, device=torch.device("cpu"))
    examples = source.stream.read(source.stream.shards[shard])
    if examples is None or isinstance(examples, str | bytes | Mapping):
        raise TypeError(f"read must yield the examples, or return a list of them, not {type(examples).__name__}")
    yield from examples


def count_rows(source: ShardSource) -> Sequence[int]:
    """The shards' lengths. Unless they are known, this reads them all."""
    if source.lengths is not None:
        return source.lengths
    lengths, left, progress = [], MAX_COUNTED, Progress(f"Counting {source.call}", "examples")
    for shard in range(len(source.stream.shards)):
        reader, is_last = ShardReader(source, shard, epoch=0), False
        while not is_last:
            before = reader.row
            is_last = reader.read(before + _COUNTED_AT_ONCE, 0).checked().is_last
            progress.advance(reader.row - before)
            if reader.row > left:
                steps = ", or give training.duration in steps or examples" * (source.split == "train")
                raise InputError(
                    f"{source.call} goes on past {MAX_COUNTED:,} examples, which is too many to count. Give "
                    f"ShardedStream the shards' lengths{steps}."
                )
        lengths.append(reader.row)
        left -= reader.row
    return lengths


class _Packer(pickle.Pickler):
    """Pickles a tensor's own numbers. torch would write all of the storage that a row is a view of, and slowly."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested or vars(value):
            return NotImplemented
        with suppress(TypeError, RuntimeError):  # NumPy has no bfloat16, for one
            return _from_numpy, (value.numpy(),)
        return value.clone().__reduce_ex__(5)


def _from_numpy(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def unpack(row: bytes) -> Any:
    return pickle.loads(row)

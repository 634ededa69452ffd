"""`ShardedStream`: the dataset for data that is too large for every worker to read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from itertools import count
from numbers import Integral
from typing import Any

from torch.utils.data import IterableDataset

from orchestrator.data.interleaving import Interleaving
from orchestrator.data.seeding import preserve_rng_state
from orchestrator.data.shard_reader import ShardReader, unpack
from orchestrator.data.shard_source import ShardSource
from orchestrator.errors import InputError

_END = object()


class ShardedStream(IterableDataset[Any]):
    """A stream whose shards are divided among the workers. `read(shard)` yields one shard's examples.

    `lanes` shards are open at a time, and give an example in turn. `lengths` are the examples in each shard.
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        *,
        lanes: int | None = None,
        lengths: Iterable[int] | None = None,
    ) -> None:
        if isinstance(shards, Set):
            raise InputError("ShardedStream needs the shards in one order in every process. Give sorted(shards).")
        if isinstance(shards, str | bytes) or not isinstance(shards, Iterable):
            raise InputError(f"ShardedStream needs a list of shards, not {shards!r}. A pattern is not expanded.")
        self.shards, self.read, self.lanes = list(shards), read, lanes
        if not self.shards:
            raise InputError("ShardedStream was given no shards. Check the path or the pattern that lists them.")
        if not callable(read):
            raise InputError(f"ShardedStream needs a function read(shard), not a {type(read).__name__}.")
        if lanes is not None and not (isinstance(lanes, Integral) and int(lanes) > 0):
            raise InputError(f"ShardedStream's lanes must be a whole number above 0, not {lanes!r}.")
        if type(self).__iter__ is not ShardedStream.__iter__ or hasattr(self, "__len__") or hasattr(self, "set_epoch"):
            raise InputError(
                f"{type(self).__name__} has its own __iter__, __len__ or set_epoch, which training would not call. "
                "Do that work in read(shard), and give the size as lengths."
            )
        self.lengths = None if lengths is None else _checked_lengths(lengths, len(self.shards))

    def __iter__(self) -> Iterator[Any]:
        """One pass, in the order of `training.shuffle: false`."""
        order = ShardSource(self).interleaving(shuffle=False)
        return _interleaved(order, lambda shard: iter(self.read(self.shards[shard])))

    def as_trained(self, seed: int = 0, epoch: int = 0, shuffle: bool = True) -> Iterator[Any]:
        """The examples of one pass of training, in its order and with its random numbers."""
        source = ShardSource(self, seed=seed, lengths=self.lengths)

        def examples_of(shard: int) -> Iterator[Any]:
            reader = ShardReader(source, shard, epoch)
            for row in count():
                with preserve_rng_state():
                    chunk = reader.read(row, 1).checked()
                yield from map(unpack, chunk.rows)
                if chunk.is_last:
                    return

        return _interleaved(source.interleaving(shuffle, epoch), examples_of)


def _interleaved(order: Interleaving, examples_of: Callable[[int], Iterator[Any]]) -> Iterator[Any]:
    opened: dict[int, Iterator[Any]] = {}
    while order.lanes:
        if (shard := order.lanes[0].shard) not in opened:
            opened[shard] = examples_of(shard)
        if (example := next(opened[shard], _END)) is _END:
            del opened[shard]
            order.close_shard()
        else:
            order.take_row()
            yield example


def _checked_lengths(lengths: Any, shards: int) -> list[int]:
    is_list = isinstance(lengths, Iterable) and not isinstance(lengths, Mapping | Set)
    given = list(lengths.tolist() if hasattr(lengths, "tolist") else lengths) if is_list else []
    if len(given) != shards or not all(isinstance(one, Integral) and int(one) >= 0 for one in given):
        raise InputError(f"ShardedStream's lengths must list a whole number for each of the {shards:,} shards.")
    return list(map(int, given))

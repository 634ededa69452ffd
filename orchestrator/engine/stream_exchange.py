"""Training on a `ShardedStream`: each open shard is read by one rank, which sends its examples to those that train.

All ranks keep the same `Interleaving`. In each step they tell each other how many rows their shards have ready, so all
work out alike which rows make the global batch. Shards end where they will, so a position cannot belong to a rank.
"""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from orchestrator.data.interleaving import Lane
from orchestrator.data.shard_loader import ShardLoader
from orchestrator.data.shard_source import ShardSource
from orchestrator.engine.distributed import COLLECTIVE_TIMEOUT, World
from orchestrator.errors import Failure, InputError
from orchestrator.maths.batching import Step, ceil_divide

STATE_VERSION = 1

_STEPS_AHEAD = 2
_STEPS_REMEMBERED = 3  # a GPU's results are read a step late
_START_AFRESH = "Put that back, or start again with --restart."


class _Offer(NamedTuple):
    """What all ranks are told of a `Chunk`."""

    sizes: deque[int]
    is_last: bool
    error: Failure | None


class _Row(NamedTuple):
    shard: int
    row: int
    reader: int
    size: int
    packed: bytes | None
    """Only its reader has this."""


class StreamExchange:
    """Hands out a stream's global batches, in order. Every rank makes one, and calls `take` for each step."""

    def __init__(self, source: ShardSource, shuffle: bool, processes: int, world: World) -> None:
        self._source, self._processes, self._world = source, processes, world
        self._order = source.interleaving(shuffle)
        self._identity = {"shards": source.digests()["names"], "lanes": self._order.width}
        self._loader: ShardLoader | None = None
        self._readers: dict[Lane, int] = {}
        self._recent: deque[tuple[int, list[tuple[int, int]]]] = deque(maxlen=_STEPS_REMEMBERED)
        # NCCL would send from the GPU, and so wait for all the work that is queued there.
        needs_own = world.size > 1 and dist.get_backend() != "gloo"
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) if needs_own else None

    def take(self, step: Step, positions: Sequence[int], left: int) -> dict[int, bytes]:
        """The packed examples at these positions of the step's global batch. Later steps will take `left` more."""
        if self._loader is None:
            self._loader = ShardLoader(self._source, self._processes, self._world.size)
        if step.start == 0:
            self._order.begin(step.epoch)
        size, began_in = step.stop - step.start, self._order.epoch
        rows: list[_Row] = []
        while len(rows) < size:
            if not self._order.lanes:
                if self._order.epoch > began_in + len(rows):
                    raise InputError(f"{self._source.call} has no examples when it is read again.")
                self._order.begin(self._order.epoch + 1)
            of_ranks = self._world.all_gather_object((self._offer(size - len(rows)), positions), self._group)
            offers, wanted = zip(*of_ranks, strict=True)
            self._accept({shard: offer for own in offers for shard, offer in own.items()}, rows, size)
        self._recent.append((step.number, [(row.shard, row.row) for row in rows]))
        self._read_ahead(size, left)
        return self._send(rows, wanted)

    def describe(self, step: int) -> list[str]:
        """Where each example of a recent step came from."""
        return [f"row {row:,} of {self._source.describe(shard)}" for shard, row in dict(self._recent)[step]]

    def state_dict(self) -> dict[str, Any]:
        """The place after the last step that was taken. Rows that have only been read ahead are no part of it."""
        return {"version": STATE_VERSION, **self._identity, **self._order.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        call = self._source.call
        if state["version"] > STATE_VERSION:
            raise InputError(
                f"The checkpoint's place in the stream has format version {state['version']}, and this orchestrator "
                f"reads up to {STATE_VERSION}. Upgrade it."
            )
        if state["shards"] != self._identity["shards"]:
            raise InputError(f"{call} had another list of shards when this run began. {_START_AFRESH}")
        if state["lanes"] != self._order.width:
            raise InputError(
                f"{call} had lanes={state['lanes']} when this run began, and has {self._order.width} now, which would "
                f"change the order. {_START_AFRESH}"
            )
        self._order.load_state_dict(state)

    def close(self) -> None:
        if self._loader:
            self._loader.close()
        self._loader = None

    def _offer(self, missing: int) -> dict[int, _Offer]:
        """Read what this rank's shards must give, should none of the open ones end."""
        loader, lanes = self._loader, self._order.lanes
        assert loader is not None
        loader.begin(self._order.epoch)
        self._choose_readers()
        # At least one, so that a resume does all its slow skipping in the first step, before the watchdog looks.
        counts = {lane: max(ceil_divide(missing - turn, len(lanes)), 1) for turn, lane in enumerate(lanes)}
        own = {lane: count for lane, count in counts.items() if self._readers[lane] == self._world.rank}
        for lane, count in own.items():  # so that the loader processes all work at once
            loader.read_ahead(lane, count)
        chunks = {lane.shard: loader.peek(lane, count) for lane, count in own.items()}
        return {shard: _Offer(deque(map(len, one.rows)), one.is_last, one.error) for shard, one in chunks.items()}

    def _choose_readers(self) -> None:
        """A new shard goes to the least busy rank. With loader processes they go in turn, to be opened ahead."""
        size, lanes = self._world.size, self._order.lanes
        self._readers = readers = {lane: self._readers[lane] for lane in lanes if lane in self._readers}
        loads = Counter(readers.values())
        for lane in lanes:
            if lane not in readers:
                ranks = [(lane.place + turn) % size for turn in range(1 if self._processes else size)]
                readers[lane] = min(ranks, key=loads.__getitem__)
                loads[readers[lane]] += 1

    def _accept(self, offers: dict[int, _Offer], rows: list[_Row], size: int) -> None:
        """Add rows in their order, up to the first that has not been read yet."""
        order, loader = self._order, self._loader
        assert loader is not None
        while len(rows) < size and order.lanes and (offer := offers.get((lane := order.lanes[0]).shard)):
            is_own = (reader := self._readers[lane]) == self._world.rank
            if offer.sizes:
                packed = loader.take(lane) if is_own else None
                rows.append(_Row(lane.shard, lane.row, reader, offer.sizes.popleft(), packed))
                order.take_row()
            elif offer.error:
                raise offer.error
            elif offer.is_last:
                order.close_shard()
                if is_own:
                    loader.forget(lane)
            else:
                return

    def _read_ahead(self, size: int, left: int) -> None:
        order, world, loader = self._order, self._world, self._loader
        if not (loader and self._processes and order.lanes and left > 0):
            return
        count = ceil_divide(min(_STEPS_AHEAD * size, left), len(order.lanes))
        for lanes, rows in ((order.lanes, count), (order.upcoming(), 1)):
            for lane in lanes:
                if lane.place % world.size == world.rank:
                    loader.read_ahead(lane, rows)

    def _send(self, rows: list[_Row], wanted: Sequence[Sequence[int]]) -> dict[int, bytes]:
        """Give each rank the rows at its `wanted` positions, in one all-to-all."""
        rank, ranks = self._world.rank, range(self._world.size)
        found = {position: packed for position in wanted[rank] if (packed := rows[position].packed)}
        if len(ranks) == 1:
            return found
        sent = [[packed for one in wanted[to] if to != rank and (packed := rows[one].packed)] for to in ranks]
        arriving = sorted((one for one in wanted[rank] if one not in found), key=lambda one: rows[one].reader)
        sizes = [0] * len(ranks)
        for position in arriving:
            sizes[rows[position].reader] += rows[position].size
        outgoing = np.frombuffer(bytearray().join(packed for own in sent for packed in own), np.uint8)
        incoming, splits = torch.empty(sum(sizes), dtype=torch.uint8), [sum(map(len, own)) for own in sent]
        dist.all_to_all_single(incoming, torch.from_numpy(outgoing), sizes, splits, self._group)
        for position, part in zip(arriving, incoming.split([rows[one].size for one in arriving]), strict=False):
            found[position] = part.numpy().tobytes()
        return found

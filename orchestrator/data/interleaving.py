"""The order of a sharded stream, and a place in it. It depends on neither the workers nor the batch sizes."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from orchestrator.data.sampler import derive_seed, make_sampler


@dataclass(eq=False)
class Lane:
    """An open shard."""

    place: int
    """Where the shard stands in this pass's order."""
    shard: int
    row: int = 0
    """The next to be taken."""


class Interleaving:
    """The first of `lanes` gives an example and goes to the back. If it has none, the next shard goes there instead.

    A pass is over when there are no lanes. Without a seed, the shards are opened as they are listed.
    """

    def __init__(self, shards: int, width: int, seed: int | None, epoch: int = 0) -> None:
        self._sampler = make_sampler(shards, derive_seed(seed or 0, "shards"), shuffle=seed is not None)
        self.width = width
        self.begin(epoch)

    def begin(self, epoch: int) -> None:
        self.epoch, self._opened = epoch, self.width
        self._order: list[int] = self._sampler.indices(epoch, 0, self._sampler.epoch_size).tolist()
        self.lanes = deque(self._lanes_from(0, self.width))

    def take_row(self) -> None:
        self.lanes[0].row += 1
        self.lanes.rotate(-1)

    def close_shard(self) -> None:
        self.lanes.popleft()
        self.lanes += self._lanes_from(self._opened, 1)
        self._opened += 1

    def upcoming(self) -> list[Lane]:
        """The shards of this pass that take the open ones' places."""
        return self._lanes_from(self._opened, self.width)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "opened": self._opened, "open": [[lane.place, lane.row] for lane in self.lanes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.begin(state["epoch"])
        self._opened = state["opened"]
        self.lanes = deque(Lane(place, self._order[place], row) for place, row in state["open"])

    def _lanes_from(self, first: int, count: int) -> list[Lane]:
        return [Lane(place, shard) for place, shard in enumerate(self._order[first : first + count], first)]

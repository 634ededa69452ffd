"""A `ShardedStream` as one split of a run: its lanes, and the names by which its shards are known."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.data.interleaving import Interleaving

if TYPE_CHECKING:
    from orchestrator.data.sharded_stream import ShardedStream

_SHARDS_FOR_A_LANE = 16  # so that a resume reads at most about a sixteenth of the stream again
_MAX_LANES = 64  # one worker must be able to hold them all open
_MAX_NAME = 200


@dataclass(frozen=True)
class ShardSource:
    stream: "ShardedStream"
    call: str = "ShardedStream"
    """What returned it, for messages."""
    split: str = "train"
    seed: int = 0
    lengths: Sequence[int] | None = None
    """As given, or as counted."""

    def lanes(self, shuffle: bool) -> int:
        shards = len(self.stream.shards)
        by_default = min(max(shards // _SHARDS_FOR_A_LANE, 1), _MAX_LANES) if shuffle else 1
        return min(int(self.stream.lanes or by_default), shards)

    def interleaving(self, shuffle: bool, epoch: int = 0) -> Interleaving:
        return Interleaving(len(self.stream.shards), self.lanes(shuffle), self.seed if shuffle else None, epoch)

    def describe(self, shard: int) -> str:
        name = _name_of(self.stream.shards[shard])
        return f"shard {name}" if len(name) <= _MAX_NAME else f"shards[{shard}]"

    def digests(self) -> dict[str, str]:
        """A digest of the folder that all shards are in, and one of their names within it, since data may move."""
        names = list(map(_name_of, self.stream.shards))
        folder = names[0][: os.path.commonprefix(names).rfind("/") + 1]  # noqa: RUF071  a name need not be a path
        parts = {"folder": folder, "names": [name.removeprefix(folder) for name in names]}
        return {key: hashlib.blake2b(json.dumps(one).encode(), digest_size=8).hexdigest() for key, one in parts.items()}


def _name_of(shard: object) -> str:
    """Without what changes from one start to the next: an object's address, or a signed URL's query."""
    name = os.fsdecode(shard) if isinstance(shard, str | os.PathLike) else repr(shard)
    return name.partition("?")[0] if re.match("https?://", name) else re.sub(" at 0x[0-9a-f]+", "", name)

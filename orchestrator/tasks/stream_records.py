"""What a run stores of each `ShardedStream`: which shards it has, and their lengths if they had to be counted."""

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples, NamedExamples
from orchestrator.data.shard_reader import count_rows
from orchestrator.data.shard_source import ShardSource
from orchestrator.errors import InputError

Records = dict[str, dict[str, Any]]
"""By split, and by name within it."""


class ShardLengths:
    """Finds the lengths of shards, so that only the driver reads a stream to count it, and only once."""

    def __init__(self, config: Config, stored: Records) -> None:
        self._stored, self._needs_epochs = stored, config.training.duration.unit == "epochs"
        self._counted: dict[tuple[str, ...], Sequence[int]] = {}
        self.is_on_a_worker = False
        """Whether the records come from the driver of this very start."""

    def measure(self, name: str | None, source: ShardSource) -> Sequence[int] | None:
        key, digests, is_train = _key(source.split, name), source.digests(), source.split == "train"
        stored = self._stored.get(key)
        is_same = stored is not None and stored["names"] == digests["names"]
        if stored and self.is_on_a_worker and not is_same:
            raise InputError(
                f"{source.call} lists other shards on a worker than on the driver, or in another order. Sort the list, "
                "and do not split it by rank: it is shared out for you."
            )
        if source.lengths is not None:
            return source.lengths
        if stored and is_same and (is_train or self.is_on_a_worker):
            lengths: Sequence[int] | None = stored["counted"]
            return lengths
        if is_train and (stored or not self._needs_epochs):
            return None
        if (identity := (key, *digests.values())) not in self._counted:
            self._counted[identity] = count_rows(source)
        return self._counted[identity]


def stream_records(splits: Mapping[str, Examples | None]) -> Records:
    records = {}
    for split, examples in splits.items():
        for name, one in examples.sets.items() if isinstance(examples, NamedExamples) else [(None, examples)]:
            if one and one.sharded:
                source, stream = one.sharded.source, one.dataset
                counted = source.lengths if stream.lengths is None else None
                records[_key(split, name)] = {**source.digests(), "shards": len(stream.shards), "counted": counted}
    return records


def changed_streams(earlier: Records, now: Records) -> list[str]:
    """Refuse other shards for training, in which a checkpoint's place would mean nothing. Describe other changes."""
    was, train = earlier.get("train", {}), now.get("train", {})
    if was.get("names") != train.get("names"):
        before, after = (f"{one['shards']:,} shards" if one else "no ShardedStream" for one in (was, train))
        raise InputError(
            f"The list of training shards has changed since this run started: it had {before}, and has "
            f"{'other ones, or another order' if before == after else after} now. Put the earlier list back, or start "
            "again with --restart."
        )
    changes = {"folder": "are in another folder than", "names": "are not those that it had"}
    return [
        f"The shards of the {key} stream {change} at the last start."
        for key in earlier
        for part, change in changes.items()
        if key in now and earlier[key][part] != now[key][part]
    ]


def _key(split: str, name: str | None) -> str:
    return f"{split}/{name}" if name else split

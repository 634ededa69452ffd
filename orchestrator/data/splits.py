"""Holding rows out of the training data.

A resume works the split out again, so what this module returns for a seed must never change.

Each row has a random key. Each class is sorted by key and spread evenly from 0 to 1, which interleaves the
classes so that any stretch holds them in proportion. Held-out splits take rows from the front of that order,
which leaves out the last row of each class. So a split is, in each class, a range of keys, and finding the
ranges needs no array of all rows other than the sorted keys.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.data import DataConfig
from orchestrator.config.sources import Source
from orchestrator.data.sampler import Indices, derive_seed, scramble
from orchestrator.data.scratch import IN_MEMORY, Scratch, chunks
from orchestrator.errors import InputError

HELD_OUT = ("validation", "test")

_BISECTIONS = 60
_DOUBTFUL_PLACES = 4  # of each class, round where a split ends; rounding cannot move the end further


def held_out_fractions(data: DataConfig) -> dict[str, float]:
    """The fraction of `data.train` that each held-out split takes."""
    return {split: fraction for split in HELD_OUT if isinstance(fraction := getattr(data, split), float)}


def locations_of(data: DataConfig) -> dict[str, str]:
    """The location of each split that has files of its own. A mixture has a `train:<name>` for each source."""
    sources = {key: source.path for key, source in sources_by_key(data).items()}
    places = {split: place for split in ("train", *HELD_OUT) if isinstance(place := getattr(data, split), str)}
    return sources | places


def sources_by_key(data: DataConfig) -> dict[str, Source]:
    """A mixture's sources, by their keys of `locations_of`. Empty if `data.train` is no mixture."""
    return {key_of(str(source.name)): source for source in data.train} if isinstance(data.train, list) else {}


def key_of(source_name: str) -> str:
    """The key of `locations_of` for a source of a mixture."""
    return f"train:{source_name}"


def source_name_of(key: str) -> str:
    return key.partition(":")[2]


def split_of(key: str) -> str:
    """The split that a key of `locations_of` belongs to."""
    return key.partition(":")[0]


def split_rows(
    classes: Indices, fractions: Mapping[str, float], seed: int, scratch: Scratch = IN_MEMORY
) -> dict[str, Indices]:
    """Return the rows of each held-out split, and the rest as "train", each in ascending order.

    `classes` numbers each row's class from 0; pass zeros for a plain split. Each split takes the nearest
    whole number of rows, at least one, from all classes in proportion. Every class keeps a training row.
    """
    order = _Interleaving(classes, seed, scratch)
    sizes: dict[str, int] = {}
    ends = []
    # Test comes first, so that it keeps its rows when the validation fraction changes.
    for name, fraction in sorted(fractions.items()):
        size, spare = max(1, int(fraction * len(classes) + 0.5)), order.spare - sum(sizes.values())
        if size > spare:
            raise InputError(
                f"data.{name} asks for {size:,} of the {len(classes):,} rows, but training can spare only "
                f"{spare:,}. Lower it, or set it to null.",
                key=f"data.{name}",
            )
        sizes[name] = size
        ends.append(order.keys_after(sum(sizes.values())))
    sizes["train"] = len(classes) - sum(sizes.values())

    splits = {name: scratch.empty(size, np.int64) for name, size in sizes.items()}
    unfilled = list(splits.values())
    for rows, own, keys in _keyed(classes, seed):
        ends_passed = sum((keys >= end[own] for end in ends), start=np.zeros(len(rows), np.int8))
        for number, room in enumerate(unfilled):
            chosen = rows[ends_passed == number]
            room[: len(chosen)], unfilled[number] = chosen, room[len(chosen) :]
    return {"train": splits.pop("train"), **splits}


class _Interleaving:
    """The order in which rows are held out, kept as the sorted keys of each class."""

    def __init__(self, classes: Indices, seed: int, scratch: Scratch) -> None:
        count = int(classes.max(initial=0)) + 1
        counts = (np.bincount(own, minlength=count) for own in chunks(classes))
        self._sizes: Indices = sum(counts, start=np.zeros(count, np.int64))
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._spares = np.maximum(self._sizes - 1, 0)
        self.spare = int(self._spares.sum())

        self._keys = scratch.empty(len(classes), np.uint64)
        free = self._starts.copy()
        for _, own, keys in _keyed(classes, seed):
            by_class, sizes = np.argsort(own, kind="stable"), np.bincount(own, minlength=count)
            self._keys[np.repeat(free - (np.cumsum(sizes) - sizes), sizes) + np.arange(len(own))] = keys[by_class]
            free += sizes
        for start, stop in zip(self._starts, free, strict=True):
            self._keys[start:stop].sort()

    def keys_after(self, size: int) -> NDArray[np.uint64]:
        """Each class's first key that is not among the first `size` of the order."""
        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self._rows_up_to(middle).sum() <= size else (low, middle)
        taken = np.maximum(self._rows_up_to(low) - 1, 0)
        own, steps = np.nonzero(taken[:, None] + np.arange(_DOUBTFUL_PLACES) < self._spares[:, None])
        places = taken[own] + steps
        order = np.lexsort((self._keys[self._starts[own] + places], (places + 0.5) / self._sizes[own]))
        taken += np.bincount(own[order[: size - taken.sum()]], minlength=len(taken))
        return np.asarray(self._keys[self._starts + taken])

    def _rows_up_to(self, point: float) -> Indices:
        return np.minimum((point * self._sizes + 0.5).astype(np.int64), self._spares)


def _keyed(classes: Indices, seed: int) -> Iterator[tuple[Indices, Indices, NDArray[np.uint64]]]:
    """Chunks of row numbers, with their classes and keys."""
    start = 0
    for own in chunks(classes):
        rows = np.arange(start, start + len(own))
        yield rows, own, scramble(rows, derive_seed(seed, "split"))
        start += len(own)

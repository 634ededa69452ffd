"""Samplers: the order of the training examples, and their grouping by length within a global batch.

Checkpoints record `ORDER_VERSION`. The order for a version must never change, so it is made with integer arithmetic
alone, and with no library's random generator.
"""

import hashlib
import heapq
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from orchestrator.maths.batching import ceil_divide

ORDER_VERSION = 1

Indices = NDArray[np.int64]

_BLOCK = 1 << 16  # positions worked out at once; also the largest split that is simply sorted
_FEISTEL_ROUNDS = 6


def derive_seed(*parts: int | str) -> int:
    """Hash the parts into 64 bits, each of which depends on all of them."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(values: NDArray[np.integer], key: int) -> NDArray[np.uint64]:
    """Map integers one-to-one to random-looking ones, with SplitMix64's constants."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


class Sampler(ABC):
    """Says which example stands at each position of an epoch.

    The answer depends on the epoch and the position alone, so all ranks agree and a resume needs no state.
    """

    def __init__(self, epoch_size: int) -> None:
        self.epoch_size = epoch_size

    @abstractmethod
    def indices_at(self, epoch: int, positions: Indices) -> Indices:
        """The examples at these positions."""

    def indices(self, epoch: int, start: int, stop: int) -> Indices:
        """The examples at positions `start` up to `stop`."""
        return self.indices_at(epoch, np.arange(start, stop, dtype=np.int64))


def make_sampler(examples: int, seed: int, shuffle: bool, weights: NDArray[np.float64] | None = None) -> Sampler:
    if weights is not None:
        return WeightedSampler(weights, seed)
    return RandomSampler(examples, seed) if shuffle else SequentialSampler(examples)


class SequentialSampler(Sampler):
    """The dataset's own order."""

    def indices_at(self, epoch: int, positions: Indices) -> Indices:
        return positions


class WeightedSampler(Sampler):
    """Draws each position's example by the weights, with replacement."""

    def __init__(self, weights: NDArray[np.float64], seed: int) -> None:
        super().__init__(len(weights))
        edges = np.cumsum(weights / weights.max())
        self._edges, self._seed = edges / edges[-1], seed

    def indices_at(self, epoch: int, positions: Indices) -> Indices:
        key = derive_seed(self._seed, "draws", epoch)
        bits = scramble(positions, key) >> np.uint64(11)  # the 53 that a float holds
        return np.searchsorted(self._edges, bits / 2.0**53, side="right").astype(np.int64)


class RandomSampler(Sampler):
    """One permutation for each epoch. A large one is never held whole."""

    def __init__(self, epoch_size: int, seed: int) -> None:
        super().__init__(epoch_size)
        self._seed = seed
        self._block_id = (-1, -1)
        self._block: Indices = np.empty(0, np.int64)

    def indices(self, epoch: int, start: int, stop: int) -> Indices:
        pieces = [
            self._block_at(epoch, first)[max(start - first, 0) : stop - first]
            for first in range(start - start % _BLOCK, stop, _BLOCK)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def indices_at(self, epoch: int, positions: Indices) -> Indices:
        if self.epoch_size <= _BLOCK:
            return self._block_at(epoch, 0)[positions]
        key = derive_seed(self._seed, "order", epoch)
        return _permute(positions.astype(np.uint64), self.epoch_size, key).astype(np.int64)

    def _block_at(self, epoch: int, first: int) -> Indices:
        if self._block_id != (epoch, first):
            positions = np.arange(first, min(first + _BLOCK, self.epoch_size), dtype=np.uint64)
            key = derive_seed(self._seed, "order", epoch)
            if self.epoch_size <= _BLOCK:
                self._block = np.argsort(scramble(positions, key)).astype(np.int64)
            else:
                self._block = _permute(positions, self.epoch_size, key).astype(np.int64)
            self._block_id = (epoch, first)
        return self._block


class MixtureSampler(Sampler):
    """Interleaves sources, which lie one after another, evenly by their whole-number weights.

    The turns run on across epochs. Each source is gone through in an order of its own before any example comes again.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[int], seed: int, shuffle: bool) -> None:
        super().__init__(sum(sizes))
        self._weights = weights
        self._sources = [
            make_sampler(size, derive_seed(seed, "source", number), shuffle) for number, size in enumerate(sizes)
        ]

    def indices_at(self, epoch: int, positions: Indices) -> Indices:
        turns, total = positions + epoch * self.epoch_size, sum(self._weights)
        if (int(turns.max(initial=0)) + 1) * total >= 1 << 63:
            turns = turns.astype(object)
        indices, places, first = np.empty(len(positions), np.int64), np.arange(len(positions)), 0
        for source, weight in zip(self._sources, self._weights, strict=True):
            # Each source takes its share of the turns that those before it have left.
            drawn = turns * weight // total
            is_own = (turns + 1) * weight // total > drawn
            passes, offsets = np.divmod(drawn[is_own].astype(np.int64), source.epoch_size)
            for number in np.unique(passes).tolist():
                indices[places[is_own][passes == number]] = first + source.indices_at(number, offsets[passes == number])
            turns, places = (turns - drawn)[~is_own], places[~is_own]
            total, first = total - weight, first + source.epoch_size
        return indices


def _permute(positions: NDArray[np.uint64], size: int, key: int) -> NDArray[np.uint64]:
    """Permute the next power of four, and go round again with whatever lands outside the split."""
    half_bits = ((size - 1).bit_length() + 1) // 2
    result = _feistel(positions, half_bits, key)
    while (outside := result >= size).any():
        result[outside] = _feistel(result[outside], half_bits, key)
    return result


def _feistel(values: NDArray[np.uint64], half_bits: int, key: int) -> NDArray[np.uint64]:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for round_number in range(_FEISTEL_ROUNDS):
        left, right = right, left ^ (scramble(right, derive_seed(key, round_number)) & mask)
    return np.asarray((left << shift) | right)


def assign_by_length(lengths: Indices, micro_batch_size: int, rank: int, workers: int) -> dict[int, Indices]:
    """The positions in each of `rank`'s micro-batches, by number.

    What a micro-batch holds, and its number, do not depend on the workers. The costliest goes first, each to
    the worker that has least so far.
    """
    order = np.argsort(lengths, kind="stable")
    return _assign_padded(lengths, order, [*range(0, len(order), micro_batch_size)], rank, workers)


def assign_by_tokens(lengths: Indices, tokens: int, rank: int, workers: int, sorts: bool = True) -> dict[int, Indices]:
    """As `assign_by_length`, with as many examples in a micro-batch as fit in `tokens` when they are padded."""
    order = np.argsort(lengths, kind="stable") if sorts else np.arange(len(lengths))
    return _assign_padded(lengths, order, _starts(lengths[order], tokens), rank, workers)


def assign_packed(lengths: Indices, tokens: int, rank: int, workers: int, sorts: bool = True) -> dict[int, Indices]:
    """As `assign_by_tokens`, for examples that are joined without padding."""
    parts = _packed(lengths, tokens, sorts)
    return {number: parts[number] for number in _balanced([int(lengths[part].sum()) for part in parts], rank, workers)}


def _packed(lengths: Indices, tokens: int, sorts: bool) -> list[Indices]:
    """Few micro-batches of even size: each example, longest first, goes to the one that has least so far."""
    sizes = np.minimum(lengths, tokens).tolist()  # an example that is longer has one to itself
    order = np.argsort(-lengths, kind="stable").tolist() if sorts else range(len(sizes))
    parts: list[list[int]] = [[] for _ in range(max(ceil_divide(sum(sizes), tokens), 1))]
    loads = [(0, number) for number in range(len(parts))]
    for place in order:
        if loads[0][0] + sizes[place] > tokens:
            heapq.heappush(loads, (0, len(parts)))
            parts.append([])
        load, number = loads[0]
        heapq.heapreplace(loads, (load + sizes[place], number))
        parts[number].append(place)
    return [np.array(part, np.int64) for part in parts if part]


def typical_micro_batch_size(lengths: Indices, global_batch_size: int, tokens: int, packs: bool = False) -> int:
    """The mean size of the micro-batches of `tokens`, in global batches of these examples."""
    batches = np.resize(lengths, (max(len(lengths) // global_batch_size, 1), global_batch_size))
    counts = (
        len(_packed(batch, tokens, sorts=True) if packs else _starts(np.sort(batch), tokens)) for batch in batches
    )
    return max(round(batches.size / sum(counts)), 1)


def _starts(lengths: Indices, tokens: int) -> list[int]:
    """Where each micro-batch begins. An example that is longer than `tokens` has one to itself."""
    starts, longest = [0], 0
    for place, length in enumerate(lengths.tolist()):
        longest = max(longest, length)
        if place > starts[-1] and (place - starts[-1] + 1) * longest > tokens:
            starts.append(place)
            longest = length
    return starts


def _assign_padded(lengths: Indices, order: Indices, starts: list[int], rank: int, workers: int) -> dict[int, Indices]:
    costs, stops = _padded_sizes(lengths[order], starts).tolist(), [*starts[1:], len(order)]
    return {number: order[starts[number] : stops[number]] for number in _balanced(costs, rank, workers)}


def _balanced(costs: list[int], rank: int, workers: int) -> list[int]:
    """A rank's micro-batches, when each, costliest first, goes to the worker that has least so far."""
    loads, own = [(0, worker) for worker in range(workers)], []
    for number in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + max(costs[number], 1), worker))
        if worker == rank:
            own.append(number)
    return own


def _padded_sizes(lengths: Indices, starts: Sequence[int]) -> Indices:
    """The size of each micro-batch, when it is padded to its longest example."""
    return np.asarray(np.maximum.reduceat(lengths, starts) * np.diff(starts, append=len(lengths)))


def fraction_saved(lengths: Indices, global_batch_size: int, micro_batch_size: int) -> float:
    """The fraction of these examples' padded size that is saved by sorting each global batch by length."""
    batches = np.split(lengths, range(global_batch_size, len(lengths), global_batch_size))
    as_they_come, grouped = (
        sum(int(_padded_sizes(batch, range(0, len(batch), micro_batch_size)).sum()) for batch in each)
        for each in (batches, map(np.sort, batches))
    )
    return max(1 - grouped / as_they_come, 0) if as_they_come else 0

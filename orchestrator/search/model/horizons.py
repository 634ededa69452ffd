"""The search for a run that is too long to try: shortened runs of several lengths, or horizons."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.search.model.extrapolation import RateLaw
from orchestrator.search.model.planner import Planner
from orchestrator.search.model.results import Point, Round, distance, lowest_point, rounded
from orchestrator.store.trials import HorizonRow

MIN_STEPS = 20
"""Of the shortest horizon, at its largest batch size."""

_LONGEST = 1 / 16  # of the run
_RATES_IN_A_DECADE = (1, 2, 5)
_USUAL_RATES, _MAX_RATES = (6, 4, 4), 14  # that one batch size takes, by horizon
_SIZES_TRIED = 3
_CLIFF, _NEAR_A_CLIFF = 0.5, 5  # as a fraction of the value, and as a factor of the rate


@dataclass(frozen=True)
class Horizon:
    examples: int
    sizes: list[int]


def design_horizons(own: Point, sizes: Sequence[int] | None, max_size: int, allowance: float) -> list[Horizon]:
    """Three horizons, shortest first, that use the allowance. There are none if it is too small to tell anything.

    They are 4 times apart where the shortest can spare it, which fixes a slope twice as well as doublings do.
    """
    for ratio, least_size in ((4, 64), (2, min(4, own.size))):
        trials = sum(rates / ratio**place for place, rates in enumerate(reversed(_USUAL_RATES)))
        longest = min(own.examples * _LONGEST, allowance / (1 + trials * (len(sizes) if sizes else _SIZES_TRIED)))
        lengths = [int(longest / ratio**place) for place in (2, 1, 0)]
        if lengths[0] < MIN_STEPS * (min(sizes) if sizes else least_size):
            continue
        if sizes:
            return [Horizon(length, [size for size in sizes if length >= MIN_STEPS * size]) for length in lengths]
        # The critical size grows with about the square root of the length, and the sizes keep up with it.
        largest = [min(math.sqrt(lengths[0] * length) / MIN_STEPS, 2 * own.size, max_size) for length in lengths]
        return [Horizon(length, _sizes_up_to(limit, own.size)) for length, limit in zip(lengths, largest, strict=True)]
    return []


def _sizes_up_to(limit: float, own: int) -> list[int]:
    """Halvings or doublings of the config's size. They include it wherever they reach it."""
    largest = own * 2.0 ** math.floor(math.log2(limit / own))
    ratio = 4 if largest >= 64 else 2
    if ratio == 4 and largest > own:
        largest = own
    return sorted({max(int(largest / ratio**place), 1) for place in range(_SIZES_TRIED)})


class Horizons(Planner):
    """Brackets the best learning rate of each batch size, one horizon after another."""

    def __init__(self, own: Point, horizons: Sequence[Horizon], exponent: float, allowance: float) -> None:
        """`own` is the config's. `exponent` is the power of the batch size that the learning rate should go with."""
        super().__init__(allowance)
        self.own, self.horizons, self.exponent = own, horizons, exponent
        self.stand_in: Point | None = None
        """The longest trial whose learning rate is as far from its best as the config's is from the whole run's."""

    def rounds(self) -> Iterator[Round]:
        for place, horizon in enumerate(self.horizons):
            while wanted := [point for size in horizon.sizes for point in self._next_at(horizon.examples, size)]:
                if not (points := self.affordable(wanted)):
                    self.is_cut_short = True
                    return
                yield Round(points, self._likely(self.horizons[place:]))
            if not self.rows():
                return
        self.stand_in = self._stand_in()
        if points := self.affordable([self.stand_in]):
            yield Round(points)

    @property
    def may_be_longer(self) -> bool:
        """Whether a larger allowance would have given longer horizons."""
        return self.horizons[-1].examples < int(self.own.examples * _LONGEST)

    def at(self, examples: int, size: int) -> list[Point]:
        return sorted((p for p in self.results if (p.examples, p.size) == (examples, size)), key=lambda p: p.lr)

    def rows(self) -> list[HorizonRow]:
        """One for each horizon and size that gave a value. The values are lower where better."""
        rows = []
        for examples, size in ((horizon.examples, size) for horizon in self.horizons for size in horizon.sizes):
            if tried := self.at(examples, size):
                lr, _ = lowest_point((point.lr, self.value(point)) for point in tried)
                value = min(map(self.value, tried))
                rows.append(HorizonRow(examples, size, lr, value, tried[0].lr < lr < tried[-1].lr))
        return [row for row in rows if math.isfinite(row.value)]

    def is_at_a_cliff(self, size: int) -> bool:
        """Whether, at the size nearest to this, a rate not far above the longest trials' best diverges, or nearly."""
        near = min(self.horizons[-1].sizes, key=lambda other: distance(other, size))
        by_horizon = [tried for horizon in self.horizons if (tried := self.at(horizon.examples, near))]
        lr = min(by_horizon[-1], key=self.value).lr
        for tried in by_horizon:
            best = min(map(self.value, tried))
            if any(self.value(one) - best > _CLIFF * abs(best) for one in tried if lr < one.lr <= _NEAR_A_CLIFF * lr):
                return True
        return False

    def _stand_in(self) -> Point:
        own, rows = self.own, self.rows()
        last = [row for row in rows if row.examples == rows[-1].examples]
        near = min(last, key=lambda row: distance(row.global_batch_size, own.size))
        ratio = own.lr / RateLaw.fit(rows, own.size, self.exponent).at(own.examples, own.size).value
        return Point(near.global_batch_size, _stepped(near.lr * ratio, 0), near.examples)

    def _guess(self, examples: int, size: int) -> float:
        if rows := [row for row in self.rows() if row.examples < examples]:
            return RateLaw.fit(rows, size, self.exponent).at(examples, size).value
        return float(self.own.lr * (size / self.own.size) ** (self.exponent / 2))  # a shorter run bears a higher one

    def _next_at(self, examples: int, size: int) -> list[Point]:
        """Rates around a guess, and then more on the side where the best is the last."""
        is_first = examples == self.horizons[0].examples
        if not (tried := self.at(examples, size)):
            guess, first_steps = self._guess(examples, size), (-3, -1, 0, 1) if is_first else (-1, 0, 1)
            return [Point(size, _stepped(guess, step), examples) for step in first_steps]
        best = min(tried, key=self.value)
        if len(tried) >= _MAX_RATES or self.is_flat(tried):
            return []
        steps = [-1] if best == tried[0] else [1] if best == tried[-1] else [-1, 1]
        points = [replace(best, lr=_stepped(best.lr, step)) for step in steps]
        if not math.isfinite(self.value(best)):
            points = [replace(best, lr=_stepped(best.lr, -3))]
        return [point for point in points if point not in self.results]

    def _likely(self, horizons: Sequence[Horizon]) -> list[Point]:
        guesses = [(one.examples, size, self._guess(one.examples, size)) for one in horizons for size in one.sizes]
        return [
            Point(size, _stepped(lr, step), examples) for step in (0, -1, 1, -2, 2, 3) for examples, size, lr in guesses
        ]


def _stepped(lr: float, steps: int) -> float:
    """The learning rate that is some places further along the series 1, 2, 5, 10."""
    return rounded(10 ** ((round(3 * math.log10(lr)) + steps) / 3), _RATES_IN_A_DECADE)

"""The search for a run that is short enough to try at full length."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.search.model.planner import Planner
from orchestrator.search.model.results import Gain, Point, Round, Run, distance, lowest_point, mean_value, rounded

USUAL_RUNS = 9
"""The automatic budget, in whole runs."""

_STEP = math.sqrt(10)  # between the learning rates of the first look
_MAX_RATES = 12
_SURE_ERRORS, _SURE_FRACTION = 3, 0.05  # a gain past both is not tried again on another seed
# Nor is one of this fraction. A model that is so much worse is so on a few examples, which make its noise look large.
_OBVIOUS_FRACTION = 0.25
_WORTH_A_RUN = 0.003  # of the value, as a parabola promises it
_WORTH_A_HALVING = 0.005  # of the value: half the batch takes twice the steps, and keeps half the GPUs busy
_MAX_SEEDS = 4
_MIN_STEPS = 16  # for a batch size to be tried unasked, or the run to be halved


@dataclass(frozen=True)
class Verdict:
    chosen: Point
    other: Point | None
    """The best point that is not the config's own."""
    gain: Gain | None
    """Of `other` over the config's own, on all the runs that both have had."""
    own_runs: Sequence[Run]
    other_runs: Sequence[Run]
    is_luck: bool = False
    """Whether the config's own is passed over, although it did about as well, since the rates beside it did not."""

    @property
    def noise(self) -> float:
        return self.gain.noise if self.gain else 0.0

    @property
    def means(self) -> tuple[float, float]:
        """The config's own, and the other's."""
        return mean_value(self.own_runs), mean_value(self.other_runs) if self.other_runs else math.inf


class FullLength(Planner):
    """Finds the learning rate at one batch size, tries other sizes, and tests the winner against the config."""

    def __init__(
        self, own: Point, sizes: Sequence[int] | None, max_size: int, exponent: float, allowance: float
    ) -> None:
        """`own` is the config's. `sizes` are the only ones to try, or with None it is halved and doubled.

        `exponent` is the power of the batch size that the learning rate should go with.
        """
        super().__init__(allowance)
        self.own, self._listed, self._exponent = own, sizes, exponent
        self._max_size = min(max_size, own.examples // _MIN_STEPS)
        self.size = min(sizes or [own.size], key=lambda size: distance(size, own.size))
        self._guess = own.lr if self.size == own.size else self._moved(own, self.size).lr

    def rounds(self) -> Iterator[Round]:
        # A tenth comes first since a model that has learnt nothing is as flat around its rate as one at its best.
        wanted = [self.own, *map(self._rung, (0, 1, -2))]
        while wanted:
            if points := self.affordable(wanted):
                yield self._round(points)
            if not self.results.keys() >= {*wanted}:
                self.is_cut_short = True
                return
            wanted = self._next_rates()
        if not math.isfinite(self.value(self._leader())):
            return
        for step in (self._finer_rate, self._other_sizes, self._rates_at_the_best_size):
            while points := self.affordable(step(), self._reserve()):
                yield self._round(points)
        self.is_cut_short |= any(not self.at(size) for size in self._listed or ())
        while points := self._another_seed():
            yield Round(points)
        if self._needs_half_a_run() and (points := self.affordable([_halved(self.verdict().chosen)])):
            yield Round(points)

    def at(self, size: int) -> list[Point]:
        """The points of this size at full length and with the config's seed, by learning rate."""
        found = [point for point in self.results if point == replace(self.own, size=size, lr=point.lr)]
        return sorted(found, key=lambda point: point.lr)

    def best_at(self, size: int) -> Point:
        return min(self.at(size), key=lambda point: (self.value(point), distance(point.lr, self._guess)))

    @property
    def sizes(self) -> list[int]:
        return sorted({point.size for point in self.results})

    def ranked(self) -> list[Point]:
        return sorted((point for size in self.sizes for point in self.at(size)), key=self.value)

    def is_bracketed(self, size: int) -> bool:
        return self.best_at(size) not in (self.at(size)[0], self.at(size)[-1])

    def runs(self, point: Point, seeds: int = _MAX_SEEDS) -> list[Run]:
        return [run for seed in range(seeds) for run in self.results.get(replace(point, seed=seed), ())]

    def verdict(self) -> Verdict:
        if (other := self._challenger()) is None:
            return Verdict(self.own, None, None, self.runs(self.own), [])
        seeds = self._seeds_of(other)
        own_runs, other_runs = self.runs(self.own, seeds), self.runs(other, seeds)
        gain = Gain.of(other_runs, over=own_runs)
        is_luck = other == self._leader() and not gain.is_beyond_noise and self._is_past_a_rise(other)
        chosen = other if other == self._leader() and (gain.is_beyond_noise or is_luck) else self.own
        return Verdict(chosen, other, gain, own_runs, other_runs, is_luck)

    def stops_early(self) -> bool:
        """Whether early stopping, and not the duration, has decided the chosen runs' length."""
        return all(run.examples < self.own.examples for run in self.runs(self.verdict().chosen))

    def _needs_half_a_run(self) -> bool:
        """Whether it takes one to say if the run is too short."""
        has_steps = self.own.examples >= _MIN_STEPS * self.own.size
        return has_steps and not (self.stops_early() or self.overfits() or self.is_flat(self.ranked()))

    def overfits(self) -> bool:
        """Whether the chosen runs were best in their first two thirds, and clearly worse at the end."""
        runs = self.runs(self.verdict().chosen)
        return all(run.best_at <= 2 / 3 and run.final_value > run.value + 0.01 * abs(run.value) for run in runs)

    def gain_over_half_the_length(self) -> Gain | None:
        half = self.results.get(_halved(self.verdict().chosen))
        return Gain.of(self.results[self.verdict().chosen], over=half) if half else None

    def _rung(self, number: int) -> Point:
        return replace(self.own, size=self.size, lr=rounded(self._guess * _STEP**number) if number else self._guess)

    def _moved(self, point: Point, size: int) -> Point:
        return replace(point, size=size, lr=rounded(point.lr * (size / point.size) ** self._exponent))

    def _next_rates(self) -> list[Point]:
        """Go on past the best rate while it is the highest or lowest, and then fill the gaps beside it."""
        tried = self.at(self.size)
        rungs = [round(math.log(point.lr / self._guess, _STEP)) for point in tried]
        if len(tried) >= _MAX_RATES:
            return []
        if not math.isfinite(self.value(best := self.best_at(self.size))):
            return [self._rung(rungs[0] - 2)]
        if self.is_flat(tried):
            return [self._rung(rungs[-1] + 2), self._rung(rungs[0] - 2)]
        rung = rungs[tried.index(best)]
        if best in (tried[0], tried[-1]):
            direction, is_far = 1 if best == tried[-1] else -1, abs(rung) > 3
            return [self._rung(rung + direction * (2 if is_far else 1))]
        return [self._rung(beside) for beside in (rung - 1, rung + 1) if beside not in rungs]

    def _bottom(self, size: int) -> tuple[Point, float]:
        lr, value = lowest_point((point.lr, self.value(point)) for point in self.at(size))
        return replace(self.own, size=size, lr=lr), value

    def _finer_rate(self) -> list[Point]:
        (bottom, value), tried = self._bottom(self.size), self.at(self.size)
        lr, best = rounded(bottom.lr), self.value(self.best_at(self.size))
        is_new = all(distance(lr, point.lr) > math.log(1.3) for point in tried)
        return [replace(bottom, lr=lr)] if is_new and best - value > _WORTH_A_RUN * abs(best) else []

    def _other_sizes(self) -> list[Point]:
        """Half and twice the best size so far, or else those that are listed."""
        leader = self._leader()
        if self._listed is not None:
            sizes = sorted(self._listed, key=lambda size: distance(size, self.size))
        else:
            sizes = self.half_and_twice(leader.size)
        return [self._moved(self._bottom(leader.size)[0], size) for size in sizes if not self.at(size)]

    def half_and_twice(self, size: int) -> list[int]:
        return [other for other in (size // 2, size * 2) if 1 <= other <= self._max_size]

    def _rates_at_the_best_size(self) -> list[Point]:
        """For the sizes whose best rate is not bracketed, best first: twice or half of it."""
        sizes = [size for size in self.sizes if size != self.size and self._may_recommend(size)]
        for best in sorted(map(self.best_at, sizes), key=self.value):
            tried = self.at(best.size)
            factors = [factor for factor, edge in ((1 / 2, tried[0]), (2, tried[-1])) if best == edge]
            if factors and len(tried) < _MAX_RATES:
                return [replace(best, lr=rounded(best.lr * factor)) for factor in factors]
        return []

    def _may_recommend(self, size: int) -> bool:
        return self._listed is None or size in self._listed

    def _leader(self) -> Point:
        """The best point so far. Another batch size changes the run's speed, so it has to earn its place."""
        usual = self.best_at(self.size) if self.at(self.size) else self.own
        others = [self.best_at(size) for size in self.sizes if size != self.size and self._may_recommend(size)]
        better = [point for point in others if Gain.of(self.results[point], over=self.results[usual]).is_beyond_noise]

        def with_its_price(point: Point) -> float:
            halvings = max(math.log2(usual.size / point.size), 0)
            return self.value(point) + (halvings and _WORTH_A_HALVING * halvings * abs(self.value(point)))

        return min([usual, *better], key=with_its_price)

    def _challenger(self) -> Point | None:
        if (leader := self._leader()) != self.own:
            return leader if math.isfinite(self.value(leader)) else None
        others = [p for size in self.sizes for p in self.at(size) if p != self.own and math.isfinite(self.value(p))]
        return min(others, key=self.value, default=None)

    def _seeds_of(self, other: Point) -> int:
        pairs = ({replace(point, seed=seed) for point in (self.own, other)} for seed in range(_MAX_SEEDS))
        return sum(pair <= self.results.keys() for pair in pairs)

    def _is_past_a_rise(self, other: Point) -> bool:
        """Whether the rates between the config's and a better one are much worse than both: its run was luck."""
        low, high = sorted((self.own.lr, other.lr))
        between = [self.value(point) for point in self.at(self.own.size) if low < point.lr < high]
        own = self.value(self.own)
        return self.value(other) < own and any(value > own + _OBVIOUS_FRACTION * abs(own) for value in between)

    def _is_in_doubt(self) -> bool:
        """Whether the leader is not the config's own, and another seed may change what is chosen."""
        verdict, leader, is_repeated = self.verdict(), self._leader(), len(self.results[self.own]) > 1
        if (gain := verdict.gain) is None or is_repeated or leader == self.own or gain.value <= 0 or verdict.is_luck:
            return False
        size = abs(self.value(leader))
        is_obvious = gain.is_beyond_noise and gain.value > _OBVIOUS_FRACTION * size
        is_large = len(verdict.own_runs) > 1 or gain.value > _SURE_FRACTION * size
        return not (is_obvious or (is_large and gain.value > _SURE_ERRORS * gain.noise))

    def _another_seed(self) -> list[Point]:
        if not self._is_in_doubt() or (seed := self._seeds_of(leader := self._leader())) == _MAX_SEEDS:
            return []
        pair = [replace(point, seed=seed) for point in (self.own, leader)]
        return pair if self.affordable(pair) == pair else []

    def _reserve(self) -> float:
        """What is held back for the second seed, and for the run of half the length."""
        needs_no_seed = len(self.results[self.own]) > 1 or (self._leader() != self.own and not self._is_in_doubt())
        half = _halved(self.own).examples if self._needs_half_a_run() else 0
        return half + (0 if needs_no_seed else 2 * self.own.examples)

    def _round(self, needed: list[Point]) -> Round:
        centre = self._leader() if self.results else self.own
        rates = {rounded(centre.lr * 10 ** (step / 6)) for step in range(-9, 10)}
        sizes = self._listed or [centre.size, *self.half_and_twice(centre.size)]
        rungs = [self._rung(number) for number in (-1, 2, -3, 3)] if len(self.sizes) < 2 else []
        around = [replace(self.own, size=size, lr=lr) for size in sizes for lr in sorted(rates)]
        around.sort(key=lambda point: distance(point.lr, centre.lr) + distance(point.size, centre.size) / 2)
        seeds = [replace(point, seed=1) for point in (self.own, centre) if len(self.results.get(self.own, ())) == 1]
        return Round(needed, [*rungs, *seeds, _halved(centre), *around])


def _halved(point: Point) -> Point:
    return replace(point, examples=math.ceil(point.examples / 2))

"""What a search for the best model asks for and learns, and how it tells a gain from noise. Lower values are better."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

import numpy as np

ROUND_NUMBERS = (1, 1.5, 2, 3, 5, 7)
"""The learning rates of one decade. The loss is too flat around its best to tell finer ones apart."""

_MIN_PARTS = 4


@dataclass(frozen=True)
class Point:
    """A run to try, on each of `tune.repeat`."""

    size: int
    lr: float
    examples: int
    """Its length, over which it follows the config's schedule."""
    seed: int = 0
    """What is added to the config's seed."""


@dataclass(frozen=True)
class Round:
    needed: list[Point]
    likely: list[Point] = field(default_factory=list)
    """What later rounds may need, likeliest first. Only devices that would be idle run these."""


@dataclass(frozen=True)
class Run:
    """How one run of a point went."""

    value: float
    """That of the model which it keeps, or infinity."""
    examples: int
    parts: Sequence[float] = ()
    """The same on parts of the validation split. NaN where there is none."""
    final_value: float = math.inf
    best_at: float = 1.0
    """The fraction of its length after which it was best."""


def mean_value(runs: Sequence[Run]) -> float:
    return fmean(run.value for run in runs)


@dataclass(frozen=True)
class Gain:
    """By how much some runs are better than others of the same seeds or folds."""

    value: float
    noise: float
    """Its standard error, or 0 where nothing tells."""

    @classmethod
    def of(cls, runs: Sequence[Run], over: Sequence[Run]) -> "Gain":
        """The noise is that of the differences, in which what is hard for every model cancels.

        It is the larger of their scatter over the runs and over the parts, since each holds some of the other.
        """
        pairs = list(zip(runs, over, strict=True))
        gaps = [other.value - own.value for own, other in pairs]
        if not all(map(math.isfinite, gaps)):
            return cls(math.inf if math.isfinite(mean_value(runs)) else -math.inf, 0.0)
        of_seeds = _standard_error(gaps)
        if len({len(run.parts) for run in (*runs, *over)}) > 1:
            return cls(fmean(gaps), of_seeds)
        by_part = np.mean([np.subtract(other.parts, own.parts) for own, other in pairs], axis=0)
        known = by_part[np.isfinite(by_part)].tolist()
        return cls(fmean(gaps), max(of_seeds, _standard_error(known) if len(known) >= _MIN_PARTS else 0))

    @property
    def is_beyond_noise(self) -> bool:
        """One standard error is enough: a change that noise alone has caused costs nothing on average."""
        return self.value > self.noise


def _standard_error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def rounded(lr: float, numbers: Sequence[float] = ROUND_NUMBERS) -> float:
    """The nearest of these numbers, in any decade."""
    decade = math.floor(math.log10(lr))
    return min((float(f"{number}e{decade}") for number in (*numbers, 10)), key=lambda near: distance(near, lr))


def distance(one: float, other: float) -> float:
    return abs(math.log(one / other))


def lowest_point(tried: Iterable[tuple[float, float]]) -> tuple[float, float]:
    """The learning rate and value at the bottom of a parabola through the best of those tried and its neighbours.

    Where there is no such parabola, they are the best one's.
    """
    rates, values = zip(*sorted(tried), strict=True)
    best = values.index(min(values))
    if not 0 < best < len(rates) - 1 or not math.isfinite(values[best - 1] + values[best + 1]):
        return rates[best], values[best]
    near = slice(best - 1, best + 2)
    curvature, slope, _ = np.polyfit(np.log(rates[near]) - math.log(rates[best]), values[near], 2).tolist()
    if curvature <= 0:
        return rates[best], values[best]
    shift = -slope / (2 * curvature)
    # Beside a cliff the parabola dips far too deep, so it may fall only by what the gentler side rises.
    dip = min(curvature * shift**2, min(values[best - 1], values[best + 1]) - values[best])
    return rates[best] * math.exp(shift), values[best] - dip

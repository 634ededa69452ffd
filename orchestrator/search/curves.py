"""The arithmetic of a search: when a learning curve reaches a target, and the critical batch size. Lower is better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, linear_regression, median

Curve = Sequence[tuple[int, float]]
"""Steps in ascending order, each with the value then. A value that is not finite is +inf."""

_FINE, _COARSE, _BLIND = 1.12, 1.41, 1.2  # from one evaluation's step to the next
_HOPELESS_LAG = 2.5

_REACH = 32  # how far beyond the sizes tried a fit is looked for
_POINTS_PER_DOUBLING = 32
_MIN_SCATTER = 0.1  # of log steps: a few points may lie on the curve by luck, and other seeds would not
_STUDENT_90 = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86)  # by degrees of freedom, from 1
NORMAL_90 = 1.645


def evaluation_steps(expected: float | None, limit: int) -> tuple[int, ...]:
    """Steps a fixed ratio apart around the expected crossing, so that every batch size is timed as finely."""
    if expected is None:
        steps = [_BLIND**power for power in range(math.ceil(math.log(limit, _BLIND)))]
    else:
        beyond = math.ceil(math.log(max(limit / expected, 1), _FINE))
        steps = [expected * _FINE**power for power in range(-6, beyond)]
        steps += [steps[0] / _COARSE**power for power in range(1, 5)]
    return (*sorted({step for step in map(math.ceil, steps) if step < limit}), limit)


def smoothed(curve: Curve) -> Curve:
    """The median of each three. One lucky evaluation counts for nothing, and a steady fall is not delayed."""
    values = [value for _, value in curve]
    # At either end, the worse of two.
    padded = [math.inf, *values, math.inf]
    return [(step, median(padded[place : place + 3])) for place, (step, _) in enumerate(curve)]


def best_value(curve: Curve) -> float:
    return min((value for _, value in smoothed(curve)), default=math.inf)


def steps_to(curve: Curve, target: float) -> float | None:
    """Where the smoothed curve first reaches the target, interpolated between evaluations."""
    return _crossing(smoothed(curve), target)


def _crossing(curve: Curve, target: float) -> float | None:
    if curve and curve[0][1] <= target:
        return curve[0][0]
    for (before, above), (after, below) in pairwise(curve):
        if below <= target:
            fraction = (above - target) / (above - below) if math.isfinite(above) else 1
            return float(before * (after / before) ** fraction)
    return None


def is_hopeless(curve: Curve, leader: Curve, target: float) -> bool:
    """Whether the last two values are both clearly worse than the leader was, in well under half the steps."""
    then = [value for step, value in smoothed(leader) if len(curve) > 2 and step <= curve[-1][0] / _HOPELESS_LAG]
    # The margin spares a trial on an early plateau, where noise alone would decide.
    return bool(then) and min(value for _, value in curve[-2:]) > then[-1] + 0.1 * abs(then[-1] - target)


def lag(curve: Curve, leader: Curve) -> float:
    """How many times the leader's steps this took, to get as far as it did."""
    reached = steps_to(leader, curve[-1][1]) if curve else None
    return curve[-1][0] / reached if reached else 1.0


def easy_target(curve: Curve) -> float:
    """A value that the curve passes while it is still falling, and not one that only its noise reaches."""
    smooth, values = smoothed(curve), [value for _, value in curve[-8:] if math.isfinite(value)]
    # For white noise, the median of these is 0.83 standard deviations.
    bends = [
        abs(middle - (left + right) / 2) for left, middle, right in zip(values, values[1:], values[2:], strict=False)
    ]
    noise = median(bends) / 0.83 if bends else 0.0
    earlier = min((value for step, value in smooth if step <= 0.7 * curve[-1][0]), default=smooth[0][1])
    target = max(earlier, best_value(curve) + 2 * noise)
    # Rounded to the easier side, and by little beside the curve's fall.
    fall = max(value for _, value in curve if math.isfinite(value)) - target
    scale = min((abs(size) for size in (fall, target) if size and math.isfinite(size)), default=1)
    digits = 2 - math.floor(math.log10(scale))
    return round(math.ceil(target * 10**digits) / 10**digits, digits) if math.isfinite(target) else best_value(curve)


@dataclass(frozen=True)
class CriticalFit:
    """A fit of steps = fewest × (1 + critical / batch) (McCandlish et al. 2018). None is beyond the sizes' reach."""

    size: float | None
    low: float | None
    high: float | None
    fewest_steps: float | None


def fit_critical(sizes: Sequence[float], steps: Sequence[float]) -> CriticalFit:
    """Least squares in log steps, with the 90% interval of its profile likelihood. It needs three sizes."""
    if len(set(sizes)) < 3:
        return CriticalFit(None, None, None, None)
    first, last = min(sizes) / _REACH, max(sizes) * _REACH
    count = round(math.log2(last / first) * _POINTS_PER_DOUBLING)
    candidates = [first * (last / first) ** (place / count) for place in range(count + 1)]

    def log_fewest(critical: float) -> list[float]:
        return [math.log(taken / (1 + critical / size)) for size, taken in zip(sizes, steps, strict=True)]

    errors = [sum((one - fmean(logs)) ** 2 for one in logs) for logs in map(log_fewest, candidates)]
    least, freedom = min(errors), len(sizes) - 2
    student = _STUDENT_90[min(freedom, len(_STUDENT_90)) - 1]
    allowed = least + max(student**2 * least / freedom, (NORMAL_90 * _MIN_SCATTER) ** 2)
    inside = [place for place, error in enumerate(errors) if error <= allowed]
    size, low, high = (candidates[p] if 0 < p < count else None for p in (errors.index(least), inside[0], inside[-1]))
    return CriticalFit(size, low, high, math.exp(fmean(log_fewest(size))) if size else None)


def exponent(sizes: Sequence[float], rates: Sequence[float]) -> float | None:
    """The power of the batch size that the rate goes with."""
    if len(set(sizes)) < 3:
        return None
    return linear_regression([*map(math.log, sizes)], [*map(math.log, rates)]).slope


def useful_workers(batch_size: int, loads: Sequence[int], seconds: Sequence[float]) -> int | None:
    """The most workers that would each compute for at least half of a step.

    `loads` are the examples that the busiest worker had in steps that took `seconds`. A step is taken to
    cost a fixed time, and a time for each example.
    """
    if len(set(loads)) < 2:
        return None
    # Weighted by 1 / load, or the largest alone would decide the fixed time.
    fixed, each = linear_regression([1 / load for load in loads], [s / n for s, n in zip(seconds, loads, strict=True)])
    return batch_size if fixed <= 0 else min(max(int(each * batch_size / fixed), 1), batch_size)

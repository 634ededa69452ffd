"""Learning curves: when one reaches a target, and whether it keeps up with another. Lower values are better."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

Curve = Sequence[tuple[int, float]]
"""Steps in ascending order, each with the value then. A value that is not finite is +inf."""

_FINE, _COARSE, _BLIND = 1.12, 1.41, 1.2  # from one evaluation's step to the next
_HOPELESS_LAG = 2.5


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
            share = (above - target) / (above - below) if math.isfinite(above) else 1
            return float(before * (after / before) ** share)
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

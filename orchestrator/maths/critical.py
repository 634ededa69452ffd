"""The critical batch size, from steps = fewest × (1 + critical / batch) (McCandlish et al. 2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, linear_regression

_REACH = 32  # how far beyond the sizes tried a fit is looked for
_POINTS_PER_DOUBLING = 32
_LEAST_SCATTER = 0.1  # of log steps: a few points may lie on the curve by luck, and other seeds would not
_STUDENT_90 = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86)  # by degrees of freedom, from 1
_NORMAL_90 = 1.645


@dataclass(frozen=True)
class CriticalFit:
    """None stands for beyond what these sizes can tell."""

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
    allowed = least + max(student**2 * least / freedom, (_NORMAL_90 * _LEAST_SCATTER) ** 2)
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

"""Fitting how the best learning rate, the critical batch size and the loss move with a run's length.

Three lengths cannot fix an exponent alone, so each has a broad prior. Lower values are better.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from orchestrator.search.curves import NORMAL_90
from orchestrator.store.trials import Estimate, HorizonRow

Numbers = NDArray[np.float64]

# Means and standard deviations. Language models' best rates fall with a power of up to about 0.3 of their tokens, and
# their critical batch sizes grow with a power of about 0.5.
_RATE_BY_LENGTH, _CRITICAL_BY_LENGTH, _RATE_BY_SIZE_DEVIATION = (-0.15, 0.2), (0.5, 0.15), 0.25
_FALL_FROM_A_CAP = (-0.5, 0.3)  # between not at all and as 1 / length, which is SGD's on a noisy quadratic
_MIN_RATE_SCATTER, _MIN_VALUE_SCATTER = 0.2, 0.002  # of the log rate, and as a fraction of the value
_BEND = 0.06  # how far an exponent may drift beyond the points that it was fitted to
_EXPONENTS_OF_THE_LOSS = np.geomspace(0.03, 1.5, 40)


@dataclass(frozen=True)
class RateLaw:
    """log lr = a + b log examples + c log batch size, as a Bayesian linear regression."""

    rows: Sequence[HorizonRow]
    centre: Numbers
    weights: Numbers
    covariance: Numbers
    is_capped: bool = False
    """Whether divergence, and not the length, set the trials' best rate. It then starts to fall at some later point."""

    @classmethod
    def fit(cls, rows: Sequence[HorizonRow], size: int, size_exponent: float) -> "RateLaw":
        """The law for use at `size`. If that was tried at several lengths, the other sizes could only bias it."""
        own = [row for row in rows if row.global_batch_size == size]
        rows = own if len(own) > 1 else rows
        logs = _logs(rows)
        inputs, rates = np.column_stack([np.ones(len(rows)), logs - logs.mean(0)]), np.log([row.lr for row in rows])
        fitted, _, rank, _ = np.linalg.lstsq(inputs, rates)
        error = float(np.sum((rates - inputs @ fitted) ** 2))
        variance = max(error / max(len(rows) - int(rank), 1), _MIN_RATE_SCATTER**2)
        prior = np.diag([0, _RATE_BY_LENGTH[1] ** -2, _RATE_BY_SIZE_DEVIATION**-2])
        covariance = np.linalg.inv(inputs.T @ inputs / variance + prior)
        weights = covariance @ (inputs.T @ rates / variance + prior @ [0, _RATE_BY_LENGTH[0], size_exponent])
        return cls(rows, logs.mean(0), weights, covariance)

    @property
    def by_length(self) -> float:
        return float(self.weights[1])

    @property
    def by_size(self) -> float:
        return float(self.weights[2])

    def at(self, examples: float, size: int) -> Estimate:
        logs = np.log([examples, size])
        inputs, tried = np.append(1, logs - self.centre), _logs(self.rows)
        beyond = logs - logs.clip(tried.min(0), tried.max(0))
        fall, spread = (max(beyond[0], 0) * one for one in _FALL_FROM_A_CAP) if self.is_capped else (0, 0)
        if self.is_capped and beyond[1] > 0:  # a larger batch does not lift the cap
            fall -= self.by_size * beyond[1]
        deviation = math.sqrt(inputs @ self.covariance @ inputs + _BEND**2 * beyond @ beyond + spread**2)
        return Estimate(*(math.exp(inputs @ self.weights + fall + side * NORMAL_90 * deviation) for side in (0, -1, 1)))


def _logs(rows: Sequence[HorizonRow]) -> Numbers:
    return np.log(np.array([[row.examples, row.global_batch_size] for row in rows], dtype=np.float64))


class LossLaw:
    """value = floor + scale × (examples / (1 + batch size / critical size)) ^ -exponent.

    The bracket is the examples that a very small batch would need (McCandlish et al. 2018), and the critical size is
    a power of the examples. The three parameters that are not linear lie on a grid, weighted by how well they fit.
    """

    def __init__(self, rows: Sequence[HorizonRow]) -> None:
        columns = np.array([[row.examples, row.global_batch_size, row.value] for row in rows]).T
        self._examples, self._sizes, self._values = columns
        self._longest = self._examples.max()
        self._criticals = np.geomspace(self._sizes.min() / 8, self._sizes.max() * 64, 60)
        axes = np.meshgrid(_EXPONENTS_OF_THE_LOSS, self._criticals, np.linspace(0, 1, 41))
        self._exponent, self._critical, self._growth = (axis.reshape(-1, 1) for axis in axes)

        terms = self._terms(self._examples, self._sizes)
        centred = terms - terms.mean(1, keepdims=True)
        self._scale = np.maximum(centred @ self._values / (centred**2).sum(1), 0)[:, None]
        self._floor = self._values.mean() - self._scale * terms.mean(1, keepdims=True)
        errors = ((self._floor + self._scale * terms - self._values) ** 2).sum(1)
        least = _MIN_VALUE_SCATTER * np.abs(self._values).mean()
        self.scatter = float(max(math.sqrt(errors.min() / max(len(rows) - 5, 1)), least, 1e-12))
        mean, deviation = _CRITICAL_BY_LENGTH
        unlikely = errors / self.scatter**2 + ((self._growth[:, 0] - mean) / deviation) ** 2
        self._weights, self._best = np.exp((unlikely.min() - unlikely) / 2), int(unlikely.argmin())

    @property
    def exponent(self) -> Estimate:
        return self._estimate(self._exponent)

    def value(self, examples: float, size: int) -> Estimate:
        fitted = self._estimate(self._floor + self._scale * self._terms(examples, size))
        fall = abs(self._estimate(self._floor + self._scale * self._terms(self._longest, size)).value - fitted.value)
        return _widened(fitted, math.hypot(self.scatter, _BEND * fall))

    def critical_size(self, examples: float) -> Estimate:
        fitted = self._estimate(np.log(self._critical * (examples / self._longest) ** self._growth))
        widened = _widened(fitted, _BEND * max(math.log(examples / self._longest), 0))
        return Estimate(*map(math.exp, astuple(widened)))

    @property
    def critical_size_lies(self) -> Literal["below", "near", "above"]:
        """Where the critical size lies beside the sizes tried.

        Unless it is near them, its interval is only that of the grid.
        """
        found = self.critical_size(self._longest)
        return (
            "above" if found.high > self._criticals[-3] / 2 else "below" if found.low < self._criticals[2] else "near"
        )

    def measured_critical_size(self, examples: int) -> float | None:
        """The critical size that fits the batch sizes of this length alone, at whatever level their values lie."""
        here = self._examples == examples
        effective = examples / self._longest / (1 + self._sizes[here] / self._criticals[:, None])
        terms = effective ** -self._exponent[self._best]
        best = int((self._scale[self._best] * terms - self._values[here]).var(1).argmin())
        return float(self._criticals[best]) if here.sum() > 1 and 0 < best < len(self._criticals) - 1 else None

    def _terms(self, examples: Numbers | float, sizes: Numbers | int) -> Numbers:
        length = examples / self._longest
        terms: Numbers = (length / (1 + sizes / (self._critical * length**self._growth))) ** -self._exponent
        return terms

    def _estimate(self, values: Numbers) -> Estimate:
        order = np.argsort(values[:, 0], kind="stable")
        share = np.cumsum(self._weights[order]) / self._weights.sum()
        return Estimate(*values[order[np.searchsorted(share, (0.5, 0.05, 0.95))], 0].tolist())


def _widened(estimate: Estimate, deviation: float) -> Estimate:
    """With another source of error, which has this standard deviation."""
    low, high = (math.hypot(end - estimate.value, NORMAL_90 * deviation) for end in (estimate.low, estimate.high))
    return Estimate(estimate.value, estimate.value - low, estimate.value + high)

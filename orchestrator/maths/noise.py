"""The gradient noise scale of McCandlish et al. 2018: the batch at which a gradient's noise equals its signal."""

import math
from typing import NamedTuple

DECAY = 0.9
"""What each measurement leaves of the moving averages."""


class GradientSums(NamedTuple):
    """Of one step, whose micro-batch i has the count b_i and the mean gradient g_i."""

    weighted_squares: float
    """Σ b_i |g_i|²"""
    micro_batches: float
    """Those whose count is not 0."""
    total_count: float
    """Σ b_i"""
    square_of_sum: float
    """|Σ b_i g_i|²"""
    examples: float


class Noise(NamedTuple):
    """Unbiased estimates, so `signal` may be negative. Their ratio is biased, so they are averaged apart."""

    variance: float
    """The trace of the covariance of one example's gradient."""
    signal: float
    """The squared norm of the true gradient."""

    @property
    def scale(self) -> float:
        """In examples. NaN while the signal is lost in the noise."""
        return self.variance / self.signal if self.signal > 0 else math.nan

    def followed_by(self, new: "Noise") -> "Noise":
        """The moving averages. Both start from 0, and the bias of that cancels in their ratio."""
        return Noise(*(DECAY * old + (1 - DECAY) * value for old, value in zip(self, new, strict=True)))


def estimate_noise(sums: GradientSums) -> Noise | None:
    """None where the step cannot tell: it had fewer than two micro-batches to compare, or it overflowed."""
    if sums.micro_batches < 2 or not all(map(math.isfinite, sums)):
        return None
    variance = (sums.weighted_squares - sums.square_of_sum / sums.total_count) / (sums.micro_batches - 1)
    signal = sums.square_of_sum / sums.total_count**2 - variance / sums.total_count
    # So far the variance is that of one of the things counted, such as tokens, of which an example averages several.
    return Noise(variance * sums.examples / sums.total_count, signal)

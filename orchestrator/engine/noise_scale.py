"""The gradient noise scale of McCandlish et al. 2018: the batch at which a gradient's noise equals its signal."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.engine.losses import as_scalar
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.maths.batching import Step

_PIECE = 1 << 22  # numbers cast to float64 at a time

DECAY = 0.9
"""What each measurement leaves of the moving averages."""


class NoiseMeter:
    """Adds up what the noise scale needs of one step. It only reads the gradients, and keeps no copy of them."""

    def __init__(self, parameters: list[Tensor], step: Step, has_terms: bool, strategy: Strategy) -> None:
        self._parameters, self._has_terms, self._strategy = parameters, has_terms, strategy
        self._examples = step.stop - step.start
        self._rows: list[Tensor] = []

    @contextmanager
    def watching(self, size: int, count: int | float | Tensor) -> Iterator[None]:
        """Watch the backward pass of one micro-batch of `size` examples.

        A parameter's hook sees that pass's gradient alone, before it joins the earlier ones or DDP's bucket.
        """
        squares: list[tuple[int, Tensor]] = []

        def note(index: int, gradient: Tensor | None) -> None:
            if gradient is not None:
                squares.append((index, _square(gradient)))

        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                hooks.enter_context(self._strategy.hooking(parameter, partial(note, index)))
            yield
        if len(dict(squares)) < len(squares):
            raise InputError(
                "training.noise_scale cannot be measured, since a parameter gets its gradient in several parts, as "
                "under reentrant activation checkpointing. Pass use_reentrant=False, or set this to null.",
                key="training.noise_scale",
            )
        if self._has_terms:  # each has its own count, so examples are the only common one
            count = size
        weight, square = self._scalar(count), self._added(square for _, square in squares)
        self._rows.append(torch.where(weight > 0, torch.stack([square / weight, torch.ones_like(weight), weight]), 0))

    def sums(self, scale: float | Tensor) -> Tensor:
        """The fields of `GradientSums`. Every rank calls this, after the gradients are shared and before the update."""
        weighted_squares, micro_batches, count = self._strategy.sum_micro_batches(self._rows, self._scalar(0).repeat(3))
        gradients = self._strategy.own_share(one.grad for one in self._parameters if one.grad is not None)
        shared = self._strategy.add_shares(self._added(map(_square, gradients)))
        # Terms add up to a mean over the step's examples, and the strategy has divided the shared gradient.
        unit = (self._scalar(scale) / (self._examples if self._has_terms else 1)).square()
        square_of_sum = shared * self._strategy.divisor**2 / unit
        return torch.stack([weighted_squares / unit, micro_batches, count, square_of_sum, self._scalar(self._examples)])

    def _added(self, squares: Iterable[Tensor]) -> Tensor:
        return torch.stack([self._scalar(0), *squares]).sum()

    def _scalar(self, number: int | float | Tensor) -> Tensor:
        return as_scalar(number, torch.float64, self._strategy.world.device)


def _square(gradient: Tensor) -> Tensor:
    """The squared norm. Two such sums are subtracted, and float32 loses digits over millions of numbers."""
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    numbers = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    norms = [torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in numbers.reshape(-1).split(_PIECE)]
    return torch.stack(norms).square().sum()


class GradientSums(NamedTuple):
    """The sums of one step, whose micro-batch i has the count b_i and the mean gradient g_i."""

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
    """Two unbiased estimates, so `signal` may be negative. Their ratio is biased, so they are averaged apart."""

    variance: float
    """The trace of the covariance of one example's gradient."""
    signal: float
    """The squared norm of the true gradient."""

    @property
    def scale(self) -> float:
        """The noise scale in examples. NaN while the signal is lost in the noise."""
        return self.variance / self.signal if self.signal > 0 else math.nan

    def followed_by(self, new: "Noise") -> "Noise":
        """The moving averages. Both start from 0, and the bias of that cancels in their ratio."""
        return Noise(*(DECAY * old + (1 - DECAY) * value for old, value in zip(self, new, strict=True)))


def estimate_noise(sums: GradientSums) -> Noise | None:
    """One step's estimate, or None if it had fewer than two micro-batches to compare, or overflowed."""
    if sums.micro_batches < 2 or not all(map(math.isfinite, sums)):
        return None
    variance = (sums.weighted_squares - sums.square_of_sum / sums.total_count) / (sums.micro_batches - 1)
    signal = sums.square_of_sum / sums.total_count**2 - variance / sums.total_count
    # So far the variance is that of one of the things counted, such as tokens, of which an example averages several.
    return Noise(variance * sums.examples / sums.total_count, signal)

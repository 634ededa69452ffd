"""What the gradient noise scale needs of one step. It only reads the gradients, and keeps no copy of them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from orchestrator.engine.losses import as_scalar
from orchestrator.engine.world import World
from orchestrator.errors import InputError
from orchestrator.maths.batching import Step

_PIECE = 1 << 22  # numbers cast to float64 at a time


class NoiseMeter:
    def __init__(
        self, parameters: list[Tensor], step: Step, micro_batch_size: int, has_terms: bool, world: World
    ) -> None:
        self._parameters, self._has_terms, self._world = parameters, has_terms, world
        self._examples, self._micro_batch_size = step.stop - step.start, micro_batch_size
        self._sums = torch.zeros(3, dtype=torch.float64, device=world.device)

    @contextmanager
    def watching(self, number: int, count: int | float | Tensor) -> Iterator[None]:
        """Around the backward pass of one micro-batch.

        A parameter's hook sees that pass's gradient alone, before it joins the earlier ones or DDP's bucket.
        """
        squares: list[tuple[int, Tensor]] = []

        def note(index: int, gradient: Tensor | None) -> None:
            if gradient is not None:
                squares.append((index, _square(gradient)))

        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                hooks.enter_context(parameter.register_hook(partial(note, index)))
            yield
        if len(dict(squares)) < len(squares):
            raise InputError(
                "training.noise_scale cannot be measured, since a parameter gets its gradient in several parts, as "
                "under reentrant activation checkpointing. Pass use_reentrant=False, or set this to null.",
                key="training.noise_scale",
            )
        if self._has_terms:  # each has its own count, so examples are the only common one
            count = min(self._micro_batch_size, self._examples - number * self._micro_batch_size)
        weight, square = self._scalar(count), self._added(square for _, square in squares)
        self._sums += torch.where(weight > 0, torch.stack([square / weight, torch.ones_like(weight), weight]), 0)

    def sums(self, multiplier: float | Tensor) -> Tensor:
        """The fields of `GradientSums`. Every rank calls this, after the gradients are shared and before the update."""
        weighted_squares, micro_batches, count = self._world.sum(self._sums)
        shared = self._added(_square(parameter.grad) for parameter in self._parameters if parameter.grad is not None)
        # Terms add up to a mean over the step's examples, and DDP leaves a mean over the ranks.
        unit = (self._scalar(multiplier) / (self._examples if self._has_terms else 1)).square()
        square_of_sum = shared * self._world.size**2 / unit
        return torch.stack([weighted_squares / unit, micro_batches, count, square_of_sum, self._scalar(self._examples)])

    def _added(self, squares: Iterable[Tensor]) -> Tensor:
        return torch.stack([self._scalar(0), *squares]).sum()

    def _scalar(self, number: int | float | Tensor) -> Tensor:
        return as_scalar(number, torch.float64, self._world.device)


def _square(gradient: Tensor) -> Tensor:
    """The squared norm. Two such sums are subtracted, and float32 loses digits over millions of numbers."""
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    numbers = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    norms = [torch.linalg.vector_norm(piece, dtype=torch.float64) for piece in numbers.reshape(-1).split(_PIECE)]
    return torch.stack(norms).square().sum()

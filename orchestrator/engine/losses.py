"""Running a task's `loss`, and checking what it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from orchestrator import compat
from orchestrator.engine.precision import Precision
from orchestrator.errors import InputError
from orchestrator.task import Loss, Task, defines

LossFunction = Callable[[torch.nn.Module, Any], Loss | Mapping[str, Loss]]
Count = int | float | torch.Tensor

ONLY_TERM = ""
MEAN_FOR_A_SUM = (
    "Loss.total seems to be a mean, so the loss and its gradient depend on the micro-batch size. "
    'Return the sum, as with reduction="sum".'
)


class LossModule(torch.nn.Module):
    """The task's loss as a module, for a strategy to wrap. The task is still given the user's own model."""

    def __init__(self, task: Task, model: torch.nn.Module, precision: Precision, compiles: bool) -> None:
        super().__init__()
        self.model, self.precision, self._task = model, precision, task
        # The loss rather than the model, which so stays the user's own, whichever of its methods are called.
        self._compiled = torch.compile(task.loss) if compiles else None
        self.returns_a_mean: bool | None = None
        """What the first micro-batch's loss looked like."""

    def forward(
        self, batch: Any, weights: Mapping[str, torch.Tensor] | None, is_usual: bool
    ) -> tuple[torch.Tensor, Count]:
        """The summed loss and its count. Several terms are added with `weights`, and have a count of 0."""
        # An epoch's short last batch is not worth compiling for, and would cost all the others their fixed shapes.
        with self.precision.autocast():
            terms = loss_terms(self._task, self.model, batch, self._compiled if is_usual else None)
        if self.returns_a_mean is None:
            self.returns_a_mean = any(map(looks_like_a_mean, terms.values()))
        if weights is None:
            return terms[ONLY_TERM].total, terms[ONLY_TERM].count
        if terms.keys() != weights.keys():
            raise InputError(f"loss() has the terms {sorted(terms)}, but counts() has {sorted(weights)}.")
        return torch.stack([terms[name].total.reshape(()) * weights[name] for name in weights]).sum(), 0


def has_terms(task: Task) -> bool:
    return defines(task, "counts")


def loss_terms(task: Task, model: torch.nn.Module, batch: Any, loss: LossFunction | None = None) -> Mapping[str, Loss]:
    """Run the task's loss, or this compiled form of it. A single `Loss` comes back as the term `ONLY_TERM`."""
    returned = (loss or task.loss)(model, batch)
    call, is_several = f"{type(task).__name__}.loss", type(returned) is not Loss and isinstance(returned, Mapping)
    if is_several != has_terms(task):
        raise InputError(f"{call} must return a dict of Loss terms when the task defines counts(batch), and only then.")
    terms: Any = returned if is_several else {ONLY_TERM: returned}
    for term in terms.values():
        if not isinstance(term, Loss):
            raise InputError(f"{call} must return Loss(total=the summed loss, count=...), not a {type(term).__name__}.")
        if not isinstance(term.total, torch.Tensor) or term.total.numel() != 1:
            raise InputError(f"{call} must give Loss.total as a tensor of one number: the sum over the batch.")
        if isinstance(term.count, torch.Tensor) and term.count.numel() != 1:
            raise InputError(f"{call} must give Loss.count as one number: how many things the total sums over.")
    return dict(terms)


def looks_like_a_mean(loss: Loss) -> bool:
    """Whether the last operation behind the total averages, though the total is said to sum over several."""
    operation = loss.total.grad_fn
    averages = type(operation).__name__.startswith("MeanBackward") or compat.reduces_by_mean(operation)
    return averages and bool(loss.count > 1)


def as_scalar(number: Count, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A detached 0-d tensor on the device, made without waiting for it."""
    if isinstance(number, torch.Tensor):
        return number.detach().reshape(()).to(device, dtype, non_blocking=device.type == "cuda")
    return torch.full((), float(number), dtype=dtype, device=device)

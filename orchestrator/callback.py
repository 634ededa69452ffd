"""The callbacks that a task may return from `callbacks()`, and the weight average, which is one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError
from orchestrator.run_context import context

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

_MAX_INITIAL_FRACTION = 0.05


@dataclass(frozen=True)
class Run:
    """What a callback is given of the run on its worker."""

    model: nn.Module
    optimizers: list[Optimizer]
    output: str
    """The run's folder or URI."""
    is_rank_zero: bool
    """True on one worker, for what should happen once, such as writing a file."""
    request_stop: Callable[[str], None]
    warn: Callable[[str], None]
    """Shows and logs a warning, once for all workers."""


class Callback:
    """Subclass this, and return an instance from the task's `callbacks()`. Every worker calls every hook."""

    def on_train_start(self, run: Run) -> None:
        """Called before the first step, also that of a resume, which has called `load_state_dict` by then."""

    def on_step_end(self, run: Run) -> None:
        """Called after each optimizer step and the task's `after_step`, without gradients."""

    def on_evaluation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        """Called with the validation metrics. The model has the weights that were evaluated, in evaluation mode."""

    def on_checkpoint(self, run: Run) -> None:
        """Called before a checkpoint is saved. That may follow a clock, so leave training as it is."""

    def on_train_end(self, run: Run) -> None:
        """Called when the run has completed or stopped early. The model is the one that the run keeps."""

    def evaluation_weights(self) -> Mapping[str, Tensor]:
        """Return parameters and buffers, by name, to evaluate and ship in place of those that train."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return the tensors and plain values that a resume needs. Rank 0's are saved, and every worker loads them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""


class WeightAverage(Callback):
    """Averages the weights after each step. The average is what is evaluated, and saved as `model.safetensors`.

    It is exponential, or with a `decay` of None gives all steps the same weight. It begins with the weights after
    `first_step`, and covers the optimizers' parameters and the floating-point buffers that are saved.
    """

    def __init__(self, decay: float | None = 0.999, first_step: int = 1) -> None:
        if decay is not None and not 0 <= decay < 1:
            raise InputError(f"WeightAverage needs a decay from 0 to below 1, or None, not {decay}.")
        self.decay, self.first_step = decay, max(first_step, 1)
        self._averages: dict[str, Tensor] = {}

    def on_train_start(self, run: Run) -> None:
        self._saved, steps = frozenset(run.model.state_dict()), context().total_steps - self.first_step
        if self.decay and steps > 0 and (fraction := self.decay**steps) > _MAX_INITIAL_FRACTION:
            run.warn(
                f"With a decay of {self.decay:g}, the weights of step {self.first_step:,} are still {fraction:.0%} "
                "of the average at the end, and that is the model which is kept. "
                f"Use a decay of {_MAX_INITIAL_FRACTION ** (1 / steps):.6g} or less, or a later first_step."
            )

    def on_step_end(self, run: Run) -> None:
        from torch.optim.swa_utils import get_ema_multi_avg_fn

        if (count := context().step - self.first_step + 1) < 1:
            return
        averages = self._averages
        # Only what an optimizer has, which spares a copy of a large frozen model.
        trained = {p for optimizer in run.optimizers for group in optimizer.param_groups for p in group["params"]}
        weights: dict[str, Tensor] = {name: p for name, p in run.model.named_parameters() if p in trained}
        weights |= {name: b for name, b in run.model.named_buffers() if b.is_floating_point() and name in self._saved}
        if known := [name for name in weights if name in averages and averages[name].shape == weights[name].shape]:
            update = get_ema_multi_avg_fn(1 - 1 / count if self.decay is None else self.decay)
            update([averages[name] for name in known], [weights[name] for name in known], count)
        averages |= {name: weights[name].detach().clone() for name in sorted(weights.keys() - known)}

    def evaluation_weights(self) -> Mapping[str, Tensor]:
        return self._averages

    def state_dict(self) -> dict[str, Any]:
        return self._averages

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = state

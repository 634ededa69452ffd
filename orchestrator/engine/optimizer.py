"""From summed gradients to new weights: divide once by the global count, clip, and step.

A step is skipped where the count is 0 or a number is not finite.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from orchestrator import compat
from orchestrator.config.schema import Config
from orchestrator.engine.precision import LossScale
from orchestrator.engine.step_stats import COUNT, TOTAL
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.tasks.loading import LoadedTask

_FUSABLE = (SGD, Adam, AdamW, Adagrad)

_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


def build_optimizer(loaded: LoadedTask, model: torch.nn.Module, config: Config, lr: float) -> Optimizer:
    """The task's own optimizer, or the config's: fused where torch has it, and safe to skip a step with."""
    returned = loaded.task.optimizer(model, lr)
    if isinstance(returned, Optimizer):
        optimizer = returned
        _check_config_agrees(optimizer, config, loaded.optimizer_class())
    else:
        groups, optimizer_class = list(returned), loaded.optimizer_class()
        if not groups:
            raise InputError("The task's model has no parameters to train.")
        options: dict[str, Any] = {"lr": lr, **config.optimizer.options}
        if _can_fuse(optimizer_class, model, [options, *(group for group in groups if isinstance(group, dict))]):
            options["fused"] = True
        optimizer = optimizer_class(groups, **options)
    own = set(model.parameters())
    if any(parameter not in own for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError("The optimizer has parameters outside the model, which would be neither shared nor saved.")
    if type(optimizer) is SGD and takes_grad_scale(optimizer):
        _start_momentum_at_zero(optimizer)
    return optimizer


def _check_config_agrees(own: Optimizer, config: Config, configured: type[Optimizer]) -> None:
    returns = f"the task's optimizer() returns its own {type(own).__name__}"
    if config.optimizer.options:
        message = f"optimizer.options would be ignored: {returns}. Remove them, or return parameter groups."
        raise InputError(message, key="optimizer.options")
    if config.lr_scaling_rule == "auto" and isinstance(own, SGD) != issubclass(configured, SGD):
        message = f"optimizer.scale_lr.rule: auto goes by optimizer.name, but {returns}. Choose linear or sqrt."
        if config.optimizer.scale_lr is None:
            message += " The stages of training.global_batch_size use that rule."
        raise InputError(message, key="optimizer.scale_lr.rule")


def takes_grad_scale(optimizer: Optimizer) -> bool:
    """Whether the optimizer's kernel can divide by `grad_scale` and skip on `found_inf`."""
    groups = optimizer.param_groups
    return type(optimizer) in _FUSABLE and all(group["fused"] and not group.get("dampening") for group in groups)


def _can_fuse(optimizer_class: type, model: torch.nn.Module, settings: list[dict[str, Any]]) -> bool:
    is_chosen = any(key in given for given in settings for key in ("fused", "foreach", "differentiable"))
    is_damped = any(given.get("dampening") for given in settings)
    is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # The CPU kernels silently misplace the update of a parameter that is a slice with gaps.
    is_plain = all(
        p.is_floating_point() and p.stride() == torch.empty_like(p, device="meta").stride() for p in trainable
    )
    has_kernel = optimizer_class in _FUSABLE and (optimizer_class is not Adagrad or all(p.is_cpu for p in trainable))
    return has_kernel and is_plain and not (is_chosen or is_damped or is_sparse)


def _start_momentum_at_zero(optimizer: SGD) -> None:
    """Make the momentum buffers, which without dampening is the same as SGD's own start.

    Fused SGD would leave its momentum uninitialised after a skipped first step, and fails on a parameter
    whose first gradient comes later than the others'.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if group["momentum"] and parameter.requires_grad:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


class OptimizerContainer:
    """Optimizers of disjoint parameters behind one step, which share one gradient norm and skip a step together."""

    def __init__(
        self, optimizers: Sequence[Optimizer], max_norm: float | None, loss_scale: LossScale | None, strategy: Strategy
    ) -> None:
        self._optimizers: list[Any] = list(optimizers)
        self._max_norm, self.loss_scale, self._strategy = max_norm, loss_scale, strategy
        self._peak_lrs = [[float(group["lr"]) for group in optimizer.param_groups] for optimizer in optimizers]
        self.parameters = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        self._is_fused = all(map(takes_grad_scale, optimizers))
        # Fused kernels can be told on the device to skip, so that the host never waits for it.
        self._decide = (
            self._decide_on_device if self._is_fused and not strategy.world.may_wait else self._decide_on_host
        )

    def step(self, stats: Tensor, scale: float | Tensor, lr_factor: float) -> Tensor | bool:
        """Step on the gradients of the summed loss times `scale`. Return whether they were unusable."""
        for optimizer, peaks in zip(self._optimizers, self._peak_lrs, strict=True):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * lr_factor
        gradients = [_dense_values(parameter) for parameter in self.parameters if parameter.grad is not None]
        if not gradients:
            return False
        overflowed = self._decide(gradients, stats, scale)
        # Overflows are how float16 finds its scale, until no scale is left to try. A bad loss is not the scale's doing.
        return self.loss_scale.update(stats[TOTAL].isfinite() & overflowed) if self.loss_scale else overflowed

    def state_dict(self) -> dict[str, Any]:
        first, *others = (optimizer.state_dict() for optimizer in self._optimizers)
        state = {"optimizer": first, "loss_scale": self.loss_scale.state_dict() if self.loss_scale else None}
        return state | {"other_optimizers": others} if others else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, own in zip(
            self._optimizers, [state["optimizer"], *state.get("other_optimizers", ())], strict=True
        ):
            optimizer.load_state_dict(own)
        if self.loss_scale:
            self.loss_scale.load_state_dict(state["loss_scale"])

    def _decide_on_host(self, gradients: list[Tensor], stats: Tensor, scale: float | Tensor) -> bool:
        numbers = stats.tolist()
        if self._max_norm is None and stats.is_cpu:
            norm = 0.0 if self._strategy.are_finite(gradients) else math.inf
        else:
            norm = self._strategy.grad_norm(gradients).item()
        divisor = numbers[COUNT] * float(scale)
        if divisor and math.isfinite(norm + numbers[TOTAL] + divisor):
            if self._max_norm is not None:
                divisor *= max((norm / divisor + _CLIP_EPSILON) / self._max_norm, 1)
            self._step_all(gradients, None if divisor == 1 else stats.new_full((), divisor))
        return not math.isfinite(norm)

    def _decide_on_device(self, gradients: list[Tensor], stats: Tensor, scale: float | Tensor) -> Tensor:
        norm, divisor = self._strategy.grad_norm(gradients), stats[COUNT] * scale
        mean_norm = norm / divisor  # a count of 0 makes this infinite or NaN
        found_inf = (~(mean_norm + stats[TOTAL] + divisor).isfinite()).float()
        for optimizer in self._optimizers:
            optimizer.found_inf = found_inf
        if self._max_norm is not None:
            divisor = divisor * ((mean_norm + _CLIP_EPSILON) / self._max_norm).clamp(min=1)
        self._step_all(gradients, divisor)
        return ~norm.isfinite()

    def _step_all(self, gradients: list[Tensor], divisor: Tensor | None) -> None:
        in_kernel = self._is_fused and divisor is not None and divisor.dtype == torch.float32  # it takes no other
        if divisor is not None and not in_kernel:
            compat.divide_all(gradients, divisor)
        for optimizer in self._optimizers:
            optimizer.grad_scale = divisor if in_kernel else None
            optimizer.step()


def _dense_values(parameter: Tensor) -> Tensor:
    """The gradient's numbers, as a tensor that can be scaled in place."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()

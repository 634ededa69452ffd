"""From summed gradients to new weights: divide once by the global count, clip, and step.

A step is skipped where the count is 0 or a number is not finite.

Building the optimizer: fused where torch has it, and safe to skip a step with.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from orchestrator.config.schema import Config
from orchestrator.engine.precision import LossScale
from orchestrator.engine.step_stats import COUNT, TOTAL
from orchestrator.errors import InputError
from orchestrator.tasks.loading import LoadedTask

_FUSABLE = (SGD, Adam, AdamW, Adagrad)

_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


def build_optimizer(opened: LoadedTask, model: torch.nn.Module, config: Config, lr: float) -> Optimizer:
    returned = opened.task.optimizer(model, lr)
    if isinstance(returned, Optimizer):
        optimizer = returned
        _check_config_agrees(optimizer, config, opened.optimizer_class())
    else:
        groups, optimizer_class = list(returned), opened.optimizer_class()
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
    if config.rate_rule == "auto" and isinstance(own, SGD) != issubclass(configured, SGD):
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
    """Without dampening this is the same as SGD's own start.

    Fused SGD would leave its momentum uninitialised after a skipped first step, and fails on a parameter
    whose first gradient comes later than the others'.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if group["momentum"] and parameter.requires_grad:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


class Update:
    def __init__(
        self, optimizer: torch.optim.Optimizer, max_norm: float | None, loss_scale: LossScale | None, may_wait: bool
    ) -> None:
        """Without `may_wait`, a fused optimizer's step never makes the host wait for the device."""
        self._optimizer: Any = optimizer
        self._max_norm, self.loss_scale = max_norm, loss_scale
        self._peak_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._is_fused = takes_grad_scale(optimizer)
        self._decide = self._decide_on_device if self._is_fused and not may_wait else self._decide_on_host

    def apply(self, tally: Tensor, multiplier: float | Tensor, rate_factor: float) -> Tensor | bool:
        """The gradients are those of the summed loss times `multiplier`. Return whether they were unusable."""
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * rate_factor
        gradients = [_dense_values(parameter) for parameter in self.parameters if parameter.grad is not None]
        if not gradients:
            return False
        overflowed = self._decide(gradients, tally, multiplier)
        # Overflows are how float16 finds its scale, until no scale is left to try. A bad loss is not the scale's doing.
        return self.loss_scale.update(tally[TOTAL].isfinite() & overflowed) if self.loss_scale else overflowed

    def _decide_on_host(self, gradients: list[Tensor], tally: Tensor, multiplier: float | Tensor) -> bool:
        numbers = tally.tolist()
        only_finiteness_matters = self._max_norm is None and tally.is_cpu  # there a sum is quicker than a norm
        norm = abs(sum(g.sum().item() for g in gradients)) if only_finiteness_matters else _norm(gradients).item()
        divisor = numbers[COUNT] * float(multiplier)
        if divisor and math.isfinite(norm + numbers[TOTAL] + divisor):
            if self._max_norm is not None:
                divisor *= max((norm / divisor + _CLIP_EPSILON) / self._max_norm, 1)
            self._step(gradients, None if divisor == 1 else tally.new_full((), divisor))
        return not math.isfinite(norm)

    def _decide_on_device(self, gradients: list[Tensor], tally: Tensor, multiplier: float | Tensor) -> Tensor:
        norm, divisor = _norm(gradients), tally[COUNT] * multiplier
        mean_norm = norm / divisor  # a count of 0 makes this infinite or NaN
        self._optimizer.found_inf = (~(mean_norm + tally[TOTAL] + divisor).isfinite()).float()
        if self._max_norm is not None:
            divisor = divisor * ((mean_norm + _CLIP_EPSILON) / self._max_norm).clamp(min=1)
        self._step(gradients, divisor)
        return ~norm.isfinite()

    def _step(self, gradients: list[Tensor], divisor: Tensor | None) -> None:
        in_kernel = self._is_fused and divisor is not None and divisor.dtype == torch.float32  # it takes no other
        self._optimizer.grad_scale = divisor if in_kernel else None
        if divisor is not None and not in_kernel:
            torch._foreach_div_(gradients, divisor)
        self._optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        loss_scale = self.loss_scale.state_dict() if self.loss_scale else None
        return {"optimizer": self._optimizer.state_dict(), "loss_scale": loss_scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        if self.loss_scale:
            self.loss_scale.load_state_dict(state["loss_scale"])


def _norm(gradients: list[Tensor]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    return norm


def _dense_values(parameter: Tensor) -> Tensor:
    """The gradient's numbers, as a tensor that can be scaled in place."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()

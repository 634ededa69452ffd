"""Building the optimizer: fused where torch has it, and safe to skip a step with."""

from typing import Any

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.tasks.opening import OpenTask

_FUSABLE = (SGD, Adam, AdamW, Adagrad)


def build_optimizer(opened: OpenTask, model: torch.nn.Module, config: Config, lr: float) -> Optimizer:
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

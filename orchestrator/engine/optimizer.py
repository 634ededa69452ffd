"""From summed gradients to new weights: divide once by the global count, clip, and step.

A step is skipped where the count is 0 or a number is not finite.
"""

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from orchestrator import compat
from orchestrator.config.schema import Config
from orchestrator.engine.muon import hidden_matrices, muon_with_adamw
from orchestrator.engine.optimizer_sharding import OptimizerSharding, parameters_in
from orchestrator.engine.precision import LossScale
from orchestrator.engine.step_stats import COUNT, TOTAL
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.planning.task_info import check_needs_no_closure
from orchestrator.shards import local
from orchestrator.store.checkpoint_writer import write_optimizer
from orchestrator.store.tensor_files import read_stored
from orchestrator.task import defines
from orchestrator.tasks.loading import LoadedTask

StatePart = tuple[int, str, Any]
"""An optimizer's number, a key of its `state_dict`, and within "state" a parameter's number."""
Norm = Tensor | float

_FUSABLE = (SGD, Adam, AdamW, Adagrad)
_KERNEL_CHOICES = ("fused", "foreach", "capturable")

_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


@dataclass(frozen=True)
class Optimizers:
    """A task's optimizers."""

    by_phase: dict[str | None, list[Optimizer]]
    """A step with only one phase has it under None."""
    takes_unfrozen: bool
    """Whether the task leaves their parameters to us, so that we add those that it unfreezes."""

    @property
    def distinct(self) -> list[Optimizer]:
        return list(dict.fromkeys(chain(*self.by_phase.values())))

    def start_training(self, model: torch.nn.Module, unfrozen: Mapping[str, Tensor]) -> None:
        """Get ready for parameters that have been frozen until now."""
        optimizers, known = self.distinct, set().union(*map(parameters_of, self.distinct))
        hidden = hidden_matrices(model) if type(optimizers[0]).__name__ == "Muon" else set()
        for name, parameter in unfrozen.items():
            if parameter in known:
                continue
            optimizer = optimizers[0 if parameter in hidden else -1]
            if not self.takes_unfrozen or (takes_grad_scale(optimizer) and not _is_plain(parameter)):
                raise InputError(
                    f"{name} was unfrozen during training, but no optimizer has it. Have optimizer() include the "
                    "frozen parameters, as model.parameters() does: they stay as they are until they have a gradient."
                )
            optimizer.param_groups[0]["params"].append(parameter)
        for optimizer in optimizers:
            _start_momentum_at_zero(optimizer)


def parameters_of(optimizer: Optimizer) -> set[Tensor]:
    return set(parameters_in(optimizer))


def build_optimizers(loaded: LoadedTask, model: torch.nn.Module, config: Config, lr: float) -> Optimizers:
    """The task's own optimizers, or the config's: fused where torch has it, and safe to skip a step with."""
    returned, call = loaded.task.optimizer(model, lr), f"{type(loaded.task).__name__}.optimizer"
    has_phases = isinstance(returned, Mapping)
    phases: dict[Any, Any] = dict(cast(Any, returned)) if has_phases else {None: returned}
    for name, one in phases.items():
        phases[name] = list(one) if isinstance(one, Iterable) and not isinstance(one, Tensor) else [one]
    if not (phases and all(phases.values())):
        raise InputError("The task's model has no parameters to train.")
    are_named = all(isinstance(name, str) and name for name in phases)
    if has_phases == are_named and all(isinstance(one, Optimizer) for one in chain(*phases.values())):
        for optimizer in chain(*phases.values()):
            _check_own(optimizer, config, loaded.optimizer_class())
    elif not has_phases and all(map(_is_for_a_group, phases[None])):
        phases = {None: _configured(loaded, model, config, phases[None], {"lr": lr, **config.optimizer.options})}
    else:
        raise InputError(
            f"{call} must return parameters, parameter groups, an optimizer, a list of optimizers that step together, "
            "or {name: optimizer} for phases. Return a scheduler from scheduler(self, optimizer, total_steps)."
        )
    for optimizers in phases.values():
        trained = list(map(parameters_of, optimizers))
        if set().union(*trained) - set(model.parameters()):
            raise InputError("The optimizer has parameters outside the model, which would be neither shared nor saved.")
        if len(set().union(*trained)) < sum(map(len, trained)):
            raise InputError(
                "Two of the task's optimizers have the same parameter. Give each parameter to one of them."
            )
    built = Optimizers(phases, takes_unfrozen=not defines(loaded.task, "optimizer"))
    for optimizer in built.distinct:
        _start_momentum_at_zero(optimizer)
        if _has_modes(optimizer):
            cast(Any, optimizer).train()
    return built


def _configured(
    loaded: LoadedTask, model: torch.nn.Module, config: Config, given: list[Any], options: dict[str, Any]
) -> list[Optimizer]:
    def build(optimizer_class: type[Optimizer], groups: list[Any], settings: dict[str, Any]) -> Optimizer:
        fuses = _can_fuse(optimizer_class, model, [settings, *(group for group in groups if isinstance(group, dict))])
        return optimizer_class(groups, **(settings | {"fused": True} if fuses else settings))

    if config.optimizer.name == "muon":
        return muon_with_adamw(model, given, options, build)
    return [build(loaded.optimizer_class(), given, options)]


def _is_for_a_group(given: object) -> bool:
    is_named = isinstance(given, tuple) and isinstance(given[-1], Tensor)
    return is_named or isinstance(given, Tensor) or (isinstance(given, dict) and "params" in given)


def _has_modes(optimizer: Optimizer) -> bool:
    """Whether it trains other weights than those to evaluate, as schedule-free optimizers do."""
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def _check_own(own: Optimizer, config: Config, configured: type[Optimizer]) -> None:
    check_needs_no_closure(type(own), "The task's optimizer()")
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
    has_kernel = optimizer_class in _FUSABLE and (optimizer_class is not Adagrad or all(p.is_cpu for p in trainable))
    return has_kernel and all(map(_is_plain, trainable)) and not (is_chosen or is_damped or is_sparse)


def _is_plain(parameter: Tensor) -> bool:
    # The fused CPU kernels silently misplace the update of a parameter that is a slice with gaps.
    parameter = local(parameter)
    return parameter.is_floating_point() and parameter.stride() == torch.empty_like(parameter, device="meta").stride()


def _start_momentum_at_zero(optimizer: Optimizer) -> None:
    """Make the momentum buffers, which without dampening is the same as SGD's own start.

    Fused SGD would leave its momentum uninitialised after a skipped first step, and fails on a parameter
    whose first gradient comes later than the others'.
    """
    for group in optimizer.param_groups if type(optimizer) is SGD and takes_grad_scale(optimizer) else ():
        for parameter in group["params"]:
            if group["momentum"] and parameter.requires_grad:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


class OptimizerContainer:
    """Optimizers behind one `state_dict` and one `step`, in which they share a gradient norm, and skip together."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        max_norm: float | None,
        loss_scale: LossScale | None,
        strategy: Strategy,
        sharding: OptimizerSharding,
    ) -> None:
        self.optimizers: list[Any] = list(optimizers)
        self._sharding = sharding
        self._max_norm, self.loss_scale, self._strategy = max_norm, loss_scale, strategy
        self.find_parameters()
        self.has_modes = any(map(_has_modes, optimizers))
        self.is_fused = all(map(takes_grad_scale, optimizers))
        # Clipping within the division by the count saves a pass over the gradients, but rounds otherwise than a loop.
        self._clips_as_torch = strategy.is_ordered
        # Fused kernels can be told on the device to skip, so that the host never waits for it.
        self._decide = self._decide_on_device if self.is_fused and not strategy.world.may_wait else self._decide_on_host

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def find_parameters(self) -> None:
        self.parameters = [parameter for group in self.groups for parameter in group["params"]]
        for optimizer in self.optimizers:
            self._sharding.adopt(optimizer)

    def set_mode(self, is_training: bool) -> None:
        for optimizer in self.optimizers:
            if _has_modes(optimizer):
                self._sharding.run(optimizer, optimizer.train if is_training else optimizer.eval, is_step=False)

    def step(self, stats: Tensor, scale: float | Tensor, wants_norm: bool = False) -> tuple[Tensor | bool, Norm | None]:
        """Step on the gradients of the summed loss times `scale`. Return whether they were unusable, and their norm."""
        found = [(parameter, gradient) for parameter in self.parameters if (gradient := parameter.grad) is not None]
        gradients = [_dense_values(parameter) if gradient.is_sparse else gradient for parameter, gradient in found]
        if not gradients:
            return False, 0.0 if wants_norm else None
        overflowed, norm = self._decide(gradients, stats, scale, wants_norm)
        # Overflows are how float16 finds its scale, until no scale is left to try. A bad loss is not the scale's doing.
        is_unusable = self.loss_scale.update(stats[TOTAL].isfinite() & overflowed) if self.loss_scale else overflowed
        return is_unusable, norm if wants_norm else None

    def state_dict(self) -> dict[str, Any]:
        """The state of all optimizers and of the loss scale. Every rank calls this."""
        first, *others = map(self._sharding.to_save, self.optimizers)
        state = {"optimizer": first, "loss_scale": self.loss_scale.state_dict() if self.loss_scale else None}
        return state | {"other_optimizers": others} if others else state

    def state_parts(self) -> dict[StatePart, Any]:
        """What should be the same on every rank."""
        parts: dict[StatePart, Any] = {}
        for number, optimizer in enumerate(self.optimizers):
            for key, value in optimizer.state_dict().items():
                members = value if key == "state" and isinstance(value, dict) else {None: value}
                parts |= {(number, key, parameter): member for parameter, member in members.items()}
        return {key: part for key, part in parts.items() if not (self._sharding.is_sharded and type(key[2]) is int)}

    def check_storable(self, beside: object = None) -> None:
        """Refuse now a state that the first checkpoint would fail on, of the optimizers or `beside` them."""
        try:
            state = compat.without_values([optimizer.state_dict() for optimizer in self.optimizers])
        except Exception as error:
            raise InputError(f"The optimizer gives no state_dict() to save. Use another. It says: {error}") from None
        with tempfile.TemporaryDirectory() as folder:
            write_optimizer([state, compat.without_values(beside)], Path(folder, "optimizer.pt"))

    def load_state_dict(self, state: dict[str, Any], own_parts: Mapping[StatePart, Any] | None = None) -> None:
        """Load rank 0's `state`, with this rank's `own_parts` in their places. A part that is None is left out."""
        states = [state["optimizer"], *state.get("other_optimizers", ())]
        for (number, key, parameter), part in (own_parts or {}).items():
            owner, name = (states[number], key) if parameter is None else (states[number][key], parameter)
            owner[name] = part
            if part is None:
                del owner[name]
        for optimizer, own in zip(self.optimizers, states, strict=True):
            # Which kernels there are depends on the device, and the checkpoint may come from another.
            for saved, built in zip(own.get("param_groups", ()), optimizer.param_groups, strict=False):
                saved.update({key: built[key] for key in _KERNEL_CHOICES if key in built and key in saved})
            own = read_stored(self._sharding.to_load(optimizer, own))
            optimizer.load_state_dict(_shared_state_on(self._strategy.world.device, own, optimizer))
        if self.loss_scale:
            self.loss_scale.load_state_dict(read_stored(state["loss_scale"]))

    def _decide_on_host(
        self, gradients: list[Tensor], stats: Tensor, scale: float | Tensor, wants_norm: bool
    ) -> tuple[bool, Norm]:
        numbers, needs_norm = stats.tolist(), self._max_norm is not None or not stats.is_cpu
        norm = measured = self._strategy.grad_norm(gradients).item() if needs_norm or wants_norm else math.inf
        if not (needs_norm or math.isfinite(norm)):  # finite gradients may have no finite norm, logged or not
            norm = 0.0 if self._strategy.are_finite(gradients) else math.inf
        divisor = numbers[COUNT] * float(scale)
        mean_norm = measured / divisor if divisor else math.nan
        if divisor and math.isfinite(norm + numbers[TOTAL] + divisor):
            if self._max_norm is not None and self._clips_as_torch:
                self._clip(self._max_norm, stats.new_full((), mean_norm))
            elif self._max_norm is not None:
                divisor *= max((mean_norm + _CLIP_EPSILON) / self._max_norm, 1)
            self._step_all(gradients, None if divisor == 1 else stats.new_full((), divisor))
        return not math.isfinite(norm), mean_norm

    def _decide_on_device(
        self, gradients: list[Tensor], stats: Tensor, scale: float | Tensor, wants_norm: bool
    ) -> tuple[Tensor, Norm]:
        norm, divisor = self._strategy.grad_norm(gradients), stats[COUNT] * scale
        mean_norm = norm / divisor  # a count of 0 makes this infinite or NaN
        found_inf = (~(mean_norm + stats[TOTAL] + divisor).isfinite()).float()
        for optimizer in self.optimizers:
            optimizer.found_inf = found_inf
        if self._max_norm is not None and self._clips_as_torch:
            self._clip(self._max_norm, mean_norm)
        elif self._max_norm is not None:
            divisor = divisor * ((mean_norm + _CLIP_EPSILON) / self._max_norm).clamp(min=1)
        self._step_all(gradients, divisor)
        return ~norm.isfinite(), mean_norm

    def _clip(self, max_norm: float, mean_norm: Tensor) -> None:
        torch.nn.utils.clip_grads_with_norm_(self.parameters, max_norm, mean_norm)

    def _step_all(self, gradients: list[Tensor], divisor: Tensor | None) -> None:
        in_kernel = self.is_fused and divisor is not None and divisor.dtype == torch.float32  # it takes no other
        if divisor is not None and not in_kernel:
            compat.divide_all(list(map(local, gradients)), divisor)
        for optimizer in self.optimizers:
            optimizer.grad_scale = divisor if in_kernel else None
            self._sharding.run(optimizer, optimizer.step)


def _shared_state_on(device: torch.device, state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """torch moves each parameter's state to its device, but not what an optimizer keeps for a group or for all."""
    if device.type == "cpu" or not isinstance(members := state.get("state"), dict):
        return state
    of_parameters = {key: value for key, value in members.items() if isinstance(key, int)}
    shared = state | {"state": {key: value for key, value in members.items() if key not in of_parameters}}
    placed: dict[str, Any] = compat.placed_like(shared, optimizer.state_dict(), device)
    return placed | {"state": placed["state"] | of_parameters}


def _dense_values(parameter: Tensor) -> Tensor:
    """A sparse gradient's numbers, as a tensor that can be scaled in place."""
    assert parameter.grad is not None
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()

"""Casting a new model's weights to the type that `training.precision` trains in, and frozen ones to `frozen_dtype`."""

import re
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch import nn

from orchestrator import compat
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list

WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+|(?<=\.)base_layer\.")
"""What DDP, torch.compile and LoRA add to a name."""

Module = TypeVar("Module", bound=nn.Module)

_NARROW = "_orchestrator_narrow"


def is_named(name: str, pattern: str) -> bool:
    """Whether a pattern of `task.freeze` names this parameter, itself or by a module above it."""
    return any(fnmatchcase(form, glob) for form in (name, WRAPPERS.sub("", name)) for glob in (pattern, f"{pattern}.*"))


def never_trained(model: nn.Module, freeze: Sequence[str], unfreeze: Sequence[str]) -> list[nn.Parameter]:
    """The floating-point parameters that the task has frozen, and those that the config freezes for good."""
    named = list(model.named_parameters(remove_duplicate=False))
    by_config, later = ({p for name, p in named if any(is_named(name, one) for one in of)} for of in (freeze, unfreeze))
    plain = [p for p in model.parameters() if type(p) is nn.Parameter and p.is_floating_point()]
    return [p for p in plain if not p.requires_grad or (p in by_config and p not in later)]


def cast_weights(
    model: nn.Module,
    precision: str,
    frozen: Sequence[nn.Parameter] = (),
    frozen_dtype: str = "",
    is_for_any_use: bool = False,
) -> nn.Module:
    """Cast the model in place, with a warning for the weights that the task itself gave another width than 32 bits.

    `is_for_any_use` says that it may also be called without autocast.
    """
    held = {}
    for parameter in frozen:  # set aside, so that they are never wider than they are now
        held[parameter], parameter.data = parameter.data.to(getattr(torch, frozen_dtype)), parameter.new_empty(0)
    before = {name: tensor.dtype for name, tensor in named_tensors(model).items() if tensor not in held}
    is_double = precision == "float64"
    try:
        model = model.double() if is_double else model.float()
    except ValueError as error:  # how transformers refuses to cast a quantized model
        advice = "If it is quantized, use the one that it was made from, or the huggingface task's own quantize."
        raise InputError(f"The model cannot be cast for training.precision: {precision}. {advice} {error}") from None
    for parameter, values in held.items():
        parameter.data = values
    if held:
        needs_all = is_for_any_use or precision != frozen_dtype
        _widen_in_forward(model, set(held), torch.float64 if is_double else torch.float32, needs_all)
    changed: dict[tuple[torch.dtype, torch.dtype], list[str]] = {}
    for name, tensor in named_tensors(model).items():
        if tensor.is_complex():  # which those two methods leave out
            tensor.data = tensor.data.to(torch.complex128 if is_double else torch.complex64)
        if before.get(name, tensor.dtype) not in (tensor.dtype, torch.float32, torch.complex64):
            changed.setdefault((before[name], tensor.dtype), []).append(name)
    for (old, new), names in changed.items():
        advice = (
            "That loses digits. To keep them, set training.precision to float64."
            if old.itemsize > new.itemsize
            else f"They take {new.itemsize // old.itemsize} times the memory: weights have at least 32 bits, but for "
            "frozen ones under training.frozen_dtype."
        )
        cast = f"from {old} to {new}".replace("torch.", "")
        warnings.warn(f"The model's {abbreviated_list(names, 3)}: cast {cast}. {advice}", stacklevel=1)
    return model


def cast_parameters(model: Module, dtype: torch.dtype, only_trained: bool = False) -> Module:
    """Cast in place. Buffers keep their type, since rotary angles and running variances need their digits."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and (parameter.requires_grad or not only_trained):
            parameter.data = parameter.data.to(dtype)
    return model


def _widen_in_forward(model: nn.Module, narrow: set[nn.Parameter], dtype: torch.dtype, needs_all: bool) -> None:
    """Have each layer compute with its 16-bit weights as if they were of this type, where autocast does not."""
    for layer in model.modules():
        is_norm = isinstance(layer, nn.LayerNorm | nn.GroupNorm) or hasattr(layer, "track_running_stats")
        reads_its_parts = isinstance(layer, nn.MultiheadAttention)
        names = [name for name, one in layer.named_parameters(recurse=reads_its_parts) if one in narrow]
        if names and (is_norm or needs_all) and _NARROW not in vars(layer):
            vars(layer)[_NARROW] = {}
            layer.register_forward_pre_hook(partial(_widen, names, dtype, is_norm))
            layer.register_forward_hook(_put_back, always_call=True)


def _widen(names: list[str], dtype: torch.dtype, is_norm: bool, layer: nn.Module, _: object) -> None:
    for name in names:
        owner, _, own_name = name.rpartition(".")
        narrow = getattr(layer.get_submodule(owner), own_name)
        kind = narrow.device.type
        if is_norm or not (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == narrow.dtype):
            vars(layer)[_NARROW][name] = narrow
            compat.set_parameter(layer, name, narrow.to(dtype))


def _put_back(layer: nn.Module, *_: object) -> None:
    while narrow := vars(layer)[_NARROW]:
        compat.set_parameter(layer, *narrow.popitem())


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and then the buffers, by name."""
    return dict(chain(model.named_parameters(), model.named_buffers()))

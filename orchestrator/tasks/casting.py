"""Casting a new model's weights to the type that `training.precision` trains in."""

import warnings
from itertools import chain

import torch
from torch import nn

from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list


def cast_weights(model: nn.Module, precision: str) -> nn.Module:
    """Cast the model in place, with a warning for the weights that the task itself gave another width than 32 bits."""
    before = {name: tensor.dtype for name, tensor in _weights(model).items()}
    is_double = precision == "float64"
    try:
        model = model.double() if is_double else model.float()
    except ValueError as error:  # how transformers refuses to cast a quantized model
        advice = "If the model is quantized, use the one that it was made from."
        raise InputError(f"The model cannot be cast for training.precision: {precision}. {advice} {error}") from None
    changed: dict[tuple[torch.dtype, torch.dtype], list[str]] = {}
    for name, tensor in _weights(model).items():
        if tensor.is_complex():  # which those two methods leave out
            tensor.data = tensor.data.to(torch.complex128 if is_double else torch.complex64)
        if before.get(name, tensor.dtype) not in (tensor.dtype, torch.float32, torch.complex64):
            changed.setdefault((before[name], tensor.dtype), []).append(name)
    for (old, new), names in changed.items():
        advice = (
            "That loses digits. To keep them, set training.precision to float64."
            if old.itemsize > new.itemsize
            else f"They take {new.itemsize // old.itemsize} times the memory: weights have at least 32 bits."
        )
        cast = f"from {old} to {new}".replace("torch.", "")
        warnings.warn(f"The model's {abbreviated_list(names, 3)}: cast {cast}. {advice}", stacklevel=1)
    return model


def _weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))

"""A stand-in for a model: a copy to try things on, which takes almost no memory however large the model is."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

SMALL_BYTES = 1 << 18


def stand_in(model: nn.Module, tensor_like: Callable[[Tensor], Tensor] | None = None) -> nn.Module | None:
    """A deep copy in which only the small tensors keep their values, or None if the model allows no copy.

    `tensor_like` makes other tensors for it. What the modules merely refer to, such as a tokenizer or an open file, is
    shared and not copied.
    """
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in _leaves(vars(module)):
            if isinstance(value, Tensor):
                memo[id(value)] = (tensor_like or _tensor_like)(value)
            elif not callable(value):  # modules and their hooks are copied
                memo[id(value)] = value
    try:
        copied = copy.deepcopy(model, memo)
    except Exception:  # an object may refuse to be copied in any way
        return None
    # A TorchScript module keeps its parameters out of sight.
    places = {parameter.data_ptr() for parameter in model.parameters() if _is_ordinary(parameter)} - {0}
    return None if any(_is_ordinary(p) and p.data_ptr() in places for p in copied.parameters()) else copied


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    else:
        yield value


def has_own_values(tensor: Tensor) -> bool:
    """Whether this tensor of a stand-in is a true copy."""
    return _is_ordinary(tensor) and tensor.nbytes <= SMALL_BYTES


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether another like it can be made from a shape and a type."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized


def _tensor_like(tensor: Tensor) -> Tensor:
    if not _is_ordinary(tensor):
        return tensor
    # The system gives no memory to pages that nothing writes, and loading a tensor into itself writes nothing.
    like = tensor.detach().clone() if has_own_values(tensor) else torch.empty_like(tensor, device="cpu")
    return nn.Parameter(like, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else like

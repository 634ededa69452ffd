"""Keeping a float64 model of transformers in float64."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def keeping_float64(model: Any) -> AbstractContextManager[Any]:
    """A context in which a float64 model stays in float64.

    Many models cast their norms, rotary angles and softmaxes to float32, meaning to go up from 16 bits. In float64
    that would turn a difference in the last bit between two worker counts into one in the eighth digit.
    """
    wide = (one.dtype for one in model.parameters() if one.is_floating_point() and one.itemsize > 2)
    if next(wide, None) != torch.float64:
        return nullcontext()
    model.set_experts_implementation("eager")  # the grouped kernel has no float64
    if model.is_activation_checkpointing:  # the backward pass runs the layers again, outside this context
        enable_checkpointing(model, context_fn=lambda: (nullcontext(), _NoFloat32()))
    return _NoFloat32()


class _NoFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument


def enable_checkpointing(model: Any, **options: Any) -> None:
    model.activation_checkpointing_enable({"use_reentrant": False, **options})
    # Only reentrant checkpoints need this, and it would send the backward pass through frozen layers.
    model.disable_input_require_grads()

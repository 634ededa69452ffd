"""Fitting a model's state into a safetensors file, which holds only dense tensors of the common types.

The rest, such as complex128 weights or a dict from `get_extra_state`, is one tensor of the bytes of `torch.save`.
"""

import io
from collections.abc import Mapping
from functools import cache
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors.torch import load, save

from orchestrator.errors import InputError

PACKED = "orchestrator.packed_state.1"  # the number is its format's version


def is_plain(value: Any) -> bool:
    """Whether safetensors can hold it as it is."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and is_held(value.dtype)


def pack(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors to write. This refuses what could not be read back without running code."""
    tensors = {key: value.contiguous() for key, value in state.items() if is_plain(value)}
    if rest := {key: value for key, value in state.items() if key not in tensors}:
        for key, value in rest.items():
            _check_safe(key, value)
        tensors[PACKED] = torch.frombuffer(_serialized(rest).getbuffer(), dtype=torch.uint8)
    return tensors


def unpack(tensors: Mapping[str, torch.Tensor], source: object) -> dict[str, Any]:
    """The state that `pack` was given."""
    state = dict(tensors)
    if PACKED in state:
        try:
            state |= torch.load(io.BytesIO(state.pop(PACKED).numpy().tobytes()), "cpu", weights_only=True)
        except (UnpicklingError, RuntimeError):
            raise InputError(f"{source} is damaged, or cannot be loaded without running code.") from None
    return state


@cache
def is_held(dtype: torch.dtype) -> bool:
    try:
        load(save({"probe": torch.zeros(16, dtype=torch.uint8).view(dtype)}))
    except Exception:  # which types it has, and how it refuses the others, depend on its version
        return False
    return True


def _check_safe(key: str, value: Any) -> None:
    try:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(_serialized(value))
    except Exception as error:  # an object may refuse to be pickled in any way
        unsafe = [f"something that cannot be pickled ({error})"]
    if unsafe:
        raise InputError(
            f"The model's state {key} cannot be saved. Keep it to tensors, Python's numbers, text, lists and dicts, "
            f"which load without running code. It holds {', '.join(sorted(unsafe))}."
        )


def _serialized(value: Any) -> io.BytesIO:
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file

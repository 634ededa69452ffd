"""A model's weights as a safetensors file, under the model's own keys."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from orchestrator.errors import InputError
from orchestrator.store.files import FORMAT_VERSION, replacing

# safetensors' own `save_model` refuses weights that are slices of one storage, as an LSTM's are on a GPU.


def save_weights(model: torch.nn.Module, path: Path, step: int) -> None:
    """Tied weights are stored once, under their first key."""
    state, tied = model.state_dict(), aliases(model)
    tensors = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in state.items()
        if key not in tied
    }
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(tensors, partial, {"format": "pt", "format_version": str(FORMAT_VERSION), "step": str(step)})
        partial.chmod(mode)  # safetensors writes a private file, whatever the umask


def load_weights(model: torch.nn.Module, path: Path) -> None:
    try:
        tensors = load_file(path)
    except SafetensorError:
        raise InputError(f"{path} is cut short or damaged. Restore it, or copy it from checkpoints/.") from None
    tensors |= {key: tensors[first] for key, first in aliases(model).items() if first in tensors}
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path} does not fit the task's model. Has the code changed? {reason}") from None


def check_storable(model: torch.nn.Module) -> None:
    """Refuse before training what would fail at the first save."""
    for key, value in model.state_dict().items():
        if not isinstance(value, torch.Tensor):
            raise InputError(f"The model's state {key} is a {type(value).__name__}. Only tensors can be saved.")
        if value.layout != torch.strided:
            raise InputError(f"The model's {key} is sparse and cannot be saved. Register it with persistent=False.")
        if torch.nn.parameter.is_lazy(value):
            raise InputError(f"The model's {key} is lazy. Run one batch through the model in model().")


def aliases(model: torch.nn.Module) -> dict[str, str]:
    """Map each key of a tied weight, other than its first, to that first key."""
    first_keys: dict[object, str] = {}
    tied = {}
    for key, tensor in model.state_dict().items():
        first = first_keys.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), key)
        if first != key and tensor.numel():
            tied[key] = first
    return tied

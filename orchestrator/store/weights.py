"""Writing and loading a model's weights, and checking that they can be. They are under the model's own keys."""

import json
import textwrap
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from orchestrator.compat import placed_like
from orchestrator.data.seeding import preserve_rng_state
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.shards import is_sharded, sharded_like
from orchestrator.stand_in import SMALL_BYTES, has_own_values, stand_in
from orchestrator.storage.paths import StoragePath
from orchestrator.store.formats import FORMAT_VERSION
from orchestrator.store.packing import is_plain, pack, unpack
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.tensor_files import StoredTensor, open_tensors, write_tensors

Weights = dict[str, Any]
"""A model's state: tensors, and whatever its modules' `get_extra_state` return."""
Checksums = dict[str, int]
"""Those of the frozen weights that a run stores only once, by their keys."""

UPDATES = "updates_step"
"""In the metadata of a model's update, the step of the model that it belongs to."""


class StoredWeights(NamedTuple):
    """Weights that have not been read yet."""

    values: Weights
    step: int
    frozen: Checksums


def distinct_weights(model: torch.nn.Module) -> Weights:
    """The model's state, with each tied weight under its first key only."""
    # safetensors' own `save_model` refuses weights that are slices of one storage, as an LSTM's are on a GPU.
    # Training may assign one buffer to another, which in a new model are apart.
    buffers = {key for name, module in model.named_modules() for key, _ in module.named_buffers(name, False, False)}
    tied = aliases(model).keys() - buffers
    return {key: value for key, value in model.state_dict().items() if key not in tied}


def write_weights(weights: Weights, path: Path, step: int) -> None:
    write_tensors(weights, path, metadata_of(step, {}))


def metadata_of(step: int, frozen: Checksums) -> dict[str, str]:
    metadata = {"format": "pt", "format_version": str(FORMAT_VERSION), "step": str(step)}
    return metadata | {"frozen": json.dumps(frozen, sort_keys=True)} if frozen else metadata


def open_weights(path: StoragePath, with_update: bool = True) -> StoredWeights:
    """Read the header of a weights file, and any update of it."""
    found = open_tensors([path])
    frozen = json.loads(found.metadata.get("frozen", "{}"))
    step = int(found.metadata.get("step", 0))
    update = update_of(path, found.metadata) if with_update else StoredWeights({}, 0, {})
    return StoredWeights(found.values | update.values, update.step or step, frozen)


def update_of(path: StoragePath, metadata: Mapping[str, str]) -> StoredWeights:
    """The newer trained weights that a run keeps beside a model which is mostly frozen, until it stops."""
    folder = RunFolder(path.parent)
    with suppress(FileNotFoundError):
        if "frozen" in metadata and path == folder.model:
            found = open_tensors([folder.model_update])
            if found.metadata[UPDATES] == metadata["step"]:
                values = {key: read_for(None, value) for key, value in found.values.items()}
                return StoredWeights(values, int(found.metadata["step"]), {})
    return StoredWeights({}, 0, {})


def read_weights(path: StoragePath, local: Path | None = None) -> Weights:
    """Read a weights file, with any update of it. `local` is a copy on this machine, if there is one already."""
    return _read_weights_and_step(path, local)[0]


def _read_weights_and_step(path: StoragePath, local: Path | None = None) -> tuple[Weights, int]:
    try:
        with nullcontext(local) if local else path.local_copy() as file, safe_open(file, "pt") as opened:
            metadata, keys = opened.metadata() or {}, opened.keys()
            weights = unpack({key: opened.get_tensor(key) for key in keys}, path)
    except SafetensorError:
        raise InputError(f"{path} is cut short or damaged. Restore it, or copy it from checkpoints/.") from None
    update = update_of(path, metadata)
    return weights | update.values, update.step or int(metadata.get("step", 0))


def load_weights(model: torch.nn.Module, path: StoragePath) -> int:
    """Load a file's weights into the model. Return the step that they are from, or 0 if the file does not say."""
    weights, step = _read_weights_and_step(path)
    put_weights(model, weights, path)
    return step


def put_weights(model: torch.nn.Module, weights: Weights, source: StoragePath) -> None:
    try:
        _load_whole(model, weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{source} does not fit the task's model. Has the code changed? {reason}") from None


def as_state_dict(model: torch.nn.Module, weights: Weights) -> Weights:
    """The weights with the modules' versions, without which a module takes them for those of its first version."""
    state = model.state_dict()
    state.clear()
    state.update(weights)
    return state


def read_for(own: Any, value: Any) -> Any:
    """Read a value that is to replace `own`. For a sharded tensor that takes only this rank's rows."""
    if is_sharded(own) and not is_sharded(value) and hasattr(value, "ndim") and value.ndim:
        return sharded_like(own, value)
    if not isinstance(value, StoredTensor):
        return value
    return value.read().to(own.device) if isinstance(own, torch.Tensor) else value.read()


def _load_whole(model: torch.nn.Module, weights: Weights) -> None:
    state = model.state_dict()
    weights = {key: read_for(state.get(key), value) for key, value in weights.items()}
    _resize_buffers(model, weights)
    tied = {key: weights[first] for key, first in aliases(model).items() if first in weights}
    model.load_state_dict(as_state_dict(model, tied | weights | _extra_state_on_gpu(model, weights)))


def _extra_state_on_gpu(model: torch.nn.Module, weights: Weights) -> Weights:
    """torch copies weights to where the model is, but hands `set_extra_state` whatever it is given."""
    extra = {key: value for key, value in weights.items() if key.endswith("_extra_state")}
    device = next((parameter.device for parameter in model.parameters() if parameter.is_cuda), None)
    return placed_like(extra, model.state_dict(), device) if extra and device else {}


def _resize_buffers(model: torch.nn.Module, weights: Weights) -> None:
    """Make room for the buffers that training has filled in or resized, as it does a memory bank."""
    modules, buffers = dict(model.named_modules()), dict(model.named_buffers())
    device = next((parameter.device for parameter in model.parameters()), None)
    for key, value in weights.items():
        owner, _, name = key.rpartition(".")
        if isinstance(value, torch.Tensor) and owner in modules:
            is_unset = getattr(modules[owner], name, False) is None
            if is_unset or (key in buffers and buffers[key].shape != value.shape):
                with suppress(TypeError):  # it is a parameter, which loading goes on to refuse
                    setattr(modules[owner], name, value.to(device, copy=True))


def check_storable(model: torch.nn.Module) -> None:
    """Save and load a stand-in for the model, to refuse before training what a save or a resume would fail on."""
    with preserve_rng_state():
        check_tensors(model)
        if (trial := stand_in(model)) is None:  # only its saving can be tried
            _saved_and_read(model)
            return
        lost = _lost_in_round_trip(trial)
    if lost:
        warnings.warn(
            f"Saving and loading the model does not restore {abbreviated_list(lost)}, so what training does to them is "
            "lost. Keep them in state_dict(), or set their requires_grad to False in model().",
            stacklevel=1,
        )


def check_tensors(model: torch.nn.Module) -> None:
    for key, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and (problem := _problem_with(value)):
            raise InputError(f"The model's {key} {problem}.")


def _problem_with(tensor: torch.Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(tensor):
        return "is lazy. Run one batch through the model in model()"
    if tensor.layout != torch.strided:
        return "is sparse and cannot be saved. Register it with persistent=False"
    if tensor.is_meta:
        return "is on the meta device, so it has no values. Build it on the CPU"
    if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        return "is an expanded view, into which nothing can be loaded. Register a clone() of it"
    return None


def _lost_in_round_trip(trial: torch.nn.Module) -> list[str]:
    """Load a stand-in's saved state into it, and return the trainable parameters that this did not bring back."""
    weights = _saved_and_read(trial)
    trained = {name: parameter for name, parameter in trial.named_parameters() if parameter.requires_grad}
    erased = {name: p.detach().fill_(torch.nan) for name, p in trained.items() if has_own_values(p)}
    try:
        _load_whole(trial, weights)
    except Exception as error:  # the model's own hooks may fail in any way
        raise InputError(
            "The model cannot load its own state_dict(), so the run could not be resumed or used. Make "
            "load_state_dict() take what state_dict() gives. If the model is quantized, use the one that it was made "
            f"from. {textwrap.shorten(f'{type(error).__name__}: {error}', 400)}"
        ) from None
    return [name for name, parameter in trial.named_parameters() if name in erased and parameter.isnan().any()]


def _saved_and_read(model: torch.nn.Module) -> Weights:
    """The model's state as its file would give it back. A large tensor is tried by its first elements."""
    weights = distinct_weights(model)
    for key, value in weights.items():
        is_large = is_plain(value) and value.nbytes > SMALL_BYTES
        sample = value[(slice(1),) * value.ndim] if is_large else value
        try:
            read = unpack(load(save(pack({key: sample.clone() if is_plain(sample) else sample}))), key)
        except (RuntimeError, SafetensorError) as error:
            reason = textwrap.shorten(str(error), 200)
            raise InputError(f"The model's {key} cannot be saved. Keep it in a plain tensor. {reason}") from None
        weights[key] = value if is_large else read[key]
    return weights


def aliases(model: torch.nn.Module) -> dict[str, str]:
    """Map each key of a tied weight, other than its first, to that first key."""
    first_keys: dict[object, str] = {}
    tied = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if (place := _place_of(tensor)) and (first := first_keys.setdefault(place, key)) != key and tensor.numel():
            tied[key] = first
    return tied


def _place_of(value: Any) -> object:
    if is_sharded(value):  # which has no address of its own
        return id(value)
    has_address = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.data_ptr()
    return has_address and (value.data_ptr(), value.dtype, value.shape, value.stride())

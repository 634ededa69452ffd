"""Reading checkpoints and weights, and checking that a model's can be saved and loaded.

A checkpoint is one folder per step, which counts once its manifest, written last, is there. It has no per-rank state,
so any number of workers can resume from it. Weights are a safetensors file under the model's own keys.
"""

import json
import mmap
import os
import re
import textwrap
import warnings
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save, save_file

from orchestrator.compat import placed_like
from orchestrator.data.sampler import ORDER_VERSION
from orchestrator.data.seeding import preserve_rng_state
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.paths import BLOCK_BYTES, StoragePath, copy_tree, move
from orchestrator.storage.retry import Log
from orchestrator.store.formats import FORMAT_VERSION, DamagedFile, read_versioned, write_versioned
from orchestrator.store.packing import is_plain, pack, unpack
from orchestrator.store.records import State
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.stand_in import SMALL_BYTES, has_own_values, stand_in

Weights = dict[str, Any]
"""A model's state: tensors, and whatever its modules' `get_extra_state` return."""

MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"
BEST_WEIGHTS = "best.safetensors"
OPTIMIZER = "optimizer.pt"

_HEADER_START = 8  # of a safetensors file, after the header's size

Fingerprints = dict[str, dict[str, int]]


def distinct_weights(model: torch.nn.Module) -> Weights:
    """The model's state, with each tied weight under its first key only."""
    # safetensors' own `save_model` refuses weights that are slices of one storage, as an LSTM's are on a GPU.
    # Training may assign one buffer to another, which in a new model are apart.
    buffers = {key for name, module in model.named_modules() for key, _ in module.named_buffers(name, False, False)}
    tied = aliases(model).keys() - buffers
    return {key: value for key, value in model.state_dict().items() if key not in tied}


def write_weights(weights: Weights, path: Path, step: int) -> None:
    """Write a safetensors file. Each tensor must have memory of its own, as those of a `HostCopy` have."""
    tensors = pack(weights)
    path.touch()
    mode, metadata = path.stat().st_mode, {"format": "pt", "format_version": str(FORMAT_VERSION), "step": str(step)}
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise
    path.chmod(mode)  # safetensors writes a private file, whatever the umask
    _sort_metadata(path)


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in any order, and equal weights should be equal files."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(_HEADER_START), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(_HEADER_START)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(size))


def read_weights(path: StoragePath) -> Weights:
    return _read_weights_and_step(path)[0]


def _read_weights_and_step(path: StoragePath) -> tuple[Weights, int]:
    try:
        with path.local_copy() as file, safe_open(file, "pt") as opened:
            return unpack(load_file(file), path), int((opened.metadata() or {}).get("step", 0))
    except SafetensorError:
        raise InputError(f"{path} is cut short or damaged. Restore it, or copy it from checkpoints/.") from None


def load_weights(model: torch.nn.Module, path: StoragePath) -> int:
    """Return the step that they are from, or 0 if the file does not say."""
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


def _load_whole(model: torch.nn.Module, weights: Weights) -> None:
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
    for key, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.data_ptr():
            place = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if (first := first_keys.setdefault(place, key)) != key and tensor.numel():
                tied[key] = first
    return tied


@dataclass(frozen=True)
class Checkpoint:
    path: StoragePath
    state: State
    files: Fingerprints = field(default_factory=dict)

    @property
    def best_weights(self) -> StoragePath:
        return self.path / (BEST_WEIGHTS if BEST_WEIGHTS in self.files else WEIGHTS)

    def load(self, model: torch.nn.Module) -> dict[str, Any]:
        """Load the weights into `model` and return the optimizer's state. Neither file can run code."""
        load_weights(model, self.path / WEIGHTS)
        # On its way to a GPU the state is only mapped, so a host's ranks share one copy, which the kernel can drop.
        is_mapped = any(parameter.is_cuda for parameter in model.parameters())
        try:
            with (self.path / OPTIMIZER).local_copy() as file:
                optimizer_state: dict[str, Any] = torch.load(file, _on_host, weights_only=True, mmap=is_mapped)
        except UnpicklingError:
            message = f"{self.path / OPTIMIZER} cannot be loaded without running code, so it is refused."
            raise InputError(message) from None
        return optimizer_state

    def write_manifest(self) -> None:
        values = {"order_version": ORDER_VERSION, "state": asdict(self.state), "files": self.files}
        write_versioned(self.path / MANIFEST, values)


def _on_host(storage: Any, _saved_from: str) -> Any:
    """Copy what is small, since step counts stay on the host, and must not keep hold of a file that will be removed."""
    return storage.clone() if storage.nbytes() < mmap.PAGESIZE else storage


def rewind(folder: RunFolder, log: Log) -> Checkpoint | None:
    """Find the newest whole checkpoint, and clear away those after it."""
    damaged: dict[StoragePath, DamagedFile] = {}
    for path in newest_first(folder):
        if not (path / MANIFEST).is_file():
            log(f"Checkpoint {path.name} is incomplete, as its save was cut off. Going back to before it.")
            path.remove()
            continue
        try:
            checkpoint = _open(path)
        except DamagedFile as error:
            damaged[path] = error
            continue
        for bad, problem in damaged.items():
            (aside := bad.parent / f"damaged-{bad.name}").remove()
            move({bad: aside})
            log(f"{problem}. Going back to the checkpoint before it, {path.name}.")
        return checkpoint
    if damaged:
        problems = "; ".join(map(str, damaged.values()))
        raise InputError(f"No checkpoint is whole: {problems}. Restore one, or start afresh with --restart.")
    return None


def newest_checkpoint(folder: RunFolder) -> Checkpoint:
    """Find the newest whole checkpoint. This leaves the folder as it is, for a run may be using it."""
    for path in newest_first(folder):
        with suppress(DamagedFile, FileNotFoundError):
            return _open(path)
    raise InputError(f"{folder.path} has no whole checkpoint yet.")


def copy_checkpoint(checkpoint: Checkpoint, target: StoragePath) -> None:
    target.remove()
    copy_tree(checkpoint.path, target)
    _open(target)


def remove_checkpoint(path: StoragePath) -> None:
    (path / MANIFEST).unlink()
    path.remove()


def checkpoint_path(folder: RunFolder, step: int) -> StoragePath:
    return folder.checkpoints / f"step-{step:09d}"


def newest_first(folder: RunFolder) -> list[StoragePath]:
    return [path for path in reversed(folder.checkpoints.children()) if re.fullmatch(r"step-\d{9}", path.name)]


def fingerprint(path: StoragePath) -> dict[str, int]:
    size = checksum = 0
    with path.open() as file:
        while block := file.read(BLOCK_BYTES):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}


def _open(path: StoragePath) -> Checkpoint:
    manifest = read_versioned(path / MANIFEST)
    try:
        state, files, order_version = State(**manifest["state"]), dict(manifest["files"]), manifest["order_version"]
    except (KeyError, TypeError, ValueError):
        raise DamagedFile(f"{path / MANIFEST} is damaged") from None
    if order_version != ORDER_VERSION:
        raise InputError(f"{path} uses data order {order_version}, which this orchestrator lacks. Upgrade it.")
    # The state has no checksum, and one wrong digit in its step would put the data and the schedule out.
    if path.name.startswith("step-") and path.name != f"step-{state.step:09}":
        raise DamagedFile(f"{path / MANIFEST} is damaged")
    for name in {WEIGHTS, OPTIMIZER, *files}:
        if not (path / name).is_file() or fingerprint(path / name) != files.get(name):
            raise DamagedFile(f"{path / name} is cut short or damaged")
    return Checkpoint(path, state, files)

"""Reading checkpoints and weights.

A checkpoint is one folder per step, which counts once its manifest, written last, is there. It has no per-rank state,
so any number of workers can resume from it. Weights are a safetensors file under the model's own keys.
"""

import os
import re
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from orchestrator.data.sampler import ORDER_VERSION
from orchestrator.errors import InputError
from orchestrator.storage.paths import BLOCK_BYTES, StoragePath, copy_tree, move
from orchestrator.storage.retry import Log
from orchestrator.store.formats import FORMAT_VERSION, DamagedFile, read_versioned, write_versioned
from orchestrator.store.records import State
from orchestrator.store.run_folder import RunFolder

Weights = dict[str, torch.Tensor]

MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"
BEST_WEIGHTS = "best.safetensors"
OPTIMIZER = "optimizer.pt"

Fingerprints = dict[str, dict[str, int]]


def distinct_weights(model: torch.nn.Module) -> Weights:
    """The model's state, with each tied weight under its first key only."""
    # safetensors' own `save_model` refuses weights that are slices of one storage, as an LSTM's are on a GPU.
    tied = aliases(model)
    return {key: tensor for key, tensor in model.state_dict().items() if key not in tied}


def write_weights(weights: Weights, path: Path, step: int) -> None:
    """Write a safetensors file. Each tensor must have memory of its own, as those of a `HostCopy` have."""
    path.touch()
    mode, metadata = path.stat().st_mode, {"format": "pt", "format_version": str(FORMAT_VERSION), "step": str(step)}
    try:
        save_file({key: tensor.contiguous() for key, tensor in weights.items()}, path, metadata)
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise
    path.chmod(mode)  # safetensors writes a private file, whatever the umask


def read_weights(path: StoragePath) -> Weights:
    try:
        with path.local_copy() as file:
            return load_file(file)
    except SafetensorError:
        raise InputError(f"{path} is cut short or damaged. Restore it, or copy it from checkpoints/.") from None


def load_weights(model: torch.nn.Module, path: StoragePath) -> None:
    put_weights(model, read_weights(path), path)


def put_weights(model: torch.nn.Module, weights: Weights, source: StoragePath) -> None:
    tied = {key: weights[first] for key, first in aliases(model).items() if first in weights}
    try:
        model.load_state_dict(weights | tied)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{source} does not fit the task's model. Has the code changed? {reason}") from None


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
        try:
            with (self.path / OPTIMIZER).local_copy() as file:
                optimizer_state: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
        except UnpicklingError:
            message = f"{self.path / OPTIMIZER} cannot be loaded without running code, so it is refused."
            raise InputError(message) from None
        return optimizer_state

    def write_manifest(self) -> None:
        values = {"order_version": ORDER_VERSION, "state": asdict(self.state), "files": self.files}
        write_versioned(self.path / MANIFEST, values)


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

"""Finding and reading checkpoints. One is a folder, which counts once its manifest, written last, is there.

Any number of workers can resume from it, with any sharding. Format 1 has the weights and the optimizer's state in a
file each. Format 2 has them in a file for each rank, and refers to the frozen weights and the best model.
"""

import json
import mmap
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pickle import UnpicklingError
from typing import Any

import torch

from orchestrator.data.sampler import ORDER_VERSION
from orchestrator.errors import InputError
from orchestrator.storage.paths import BLOCK_BYTES, StoragePath, copy_file, copy_tree, move
from orchestrator.storage.retry import Log
from orchestrator.store.formats import DamagedFile, read_versioned, write_versioned
from orchestrator.store.frozen import AddUp, load_with_frozen
from orchestrator.store.records import State
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.state_json import from_json_and_tensors
from orchestrator.store.tensor_files import open_tensors
from orchestrator.store.weights import Checksums, StoredWeights, load_weights, open_weights

NEWEST_FORMAT = 2
MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"
BEST_WEIGHTS = "best.safetensors"
OPTIMIZER = "optimizer.pt"
STATE = "state.json"
FROZEN = "frozen"
"""The folder in which the frozen weights wait until they are in the run's model."""

_COPY_OF_FROZEN = "frozen.safetensors"
_READERS = 8

Fingerprints = dict[str, dict[str, int]]


def part_name(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05}.safetensors"


def open_parts(folder: StoragePath, files: Fingerprints, kind: str) -> dict[str, Any]:
    """The tensors that the ranks have written, of the "model" or of the "optimizer"."""
    return open_tensors(folder / name for name in sorted(files) if name.startswith(f"{kind}-")).values


@dataclass(frozen=True)
class Checkpoint:
    path: StoragePath
    state: State
    files: Fingerprints = field(default_factory=dict)
    version: int = 1
    frozen: Checksums = field(default_factory=dict)
    best_step: int | None = None
    """In format 2, that of the folder with the best weights, if it has one and that is whole."""

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parent.parent)

    @property
    def best_weights(self) -> StoragePath:
        """A file that has all the best weights. In format 2 it is needed only where their folder is damaged."""
        if self.version > 1:
            return self.run.model
        return self.path / (BEST_WEIGHTS if BEST_WEIGHTS in self.files else WEIGHTS)

    @property
    def frozen_weights(self) -> StoragePath:
        return self.run.model if self.path.name.startswith("step-") else self.path / _COPY_OF_FROZEN

    def weights(self) -> StoredWeights:
        if self.version == 1:
            return open_weights(self.path / WEIGHTS)
        return StoredWeights(open_parts(self.path, self.files, "model"), self.state.step, self.frozen)

    def load_weights(self, model: torch.nn.Module, add_up: AddUp | None = None) -> None:
        """Load the weights into the model, the frozen ones too. A sharded model needs `add_up`."""
        if self.version == 1 and not add_up:
            load_weights(model, self.path / WEIGHTS)
        else:
            load_with_frozen(model, self.weights(), self.path, self.frozen_weights, add_up)

    def read_state(self, is_mapped: bool = False) -> dict[str, Any]:
        """The optimizers' state, and all else beside the weights. In format 2 its tensors are yet to be read."""
        if self.version > 1:
            tensors = open_parts(self.path, self.files, "optimizer")
            return dict(from_json_and_tensors(json.loads((self.path / STATE).read_text()), tensors))
        try:
            with (self.path / OPTIMIZER).local_copy() as file:
                return dict(torch.load(file, _on_host, weights_only=True, mmap=is_mapped))
        except UnpicklingError:
            message = f"{self.path / OPTIMIZER} cannot be loaded without running code, so it is refused."
            raise InputError(message) from None

    def write_manifest(self) -> None:
        values = {"order_version": ORDER_VERSION, "state": asdict(self.state), "files": self.files}
        references = {"frozen": self.frozen, "best_step": self.best_step} if self.version > 1 else {}
        write_versioned(self.path / MANIFEST, values | references, self.version)


def _on_host(storage: Any, _saved_from: str) -> Any:
    """Copy what is small, since step counts stay on the host, and must not keep hold of a file that will be removed."""
    return storage.clone() if storage.nbytes() < mmap.PAGESIZE else storage


def rewind(folder: RunFolder, log: Log) -> Checkpoint | None:
    """Find the newest whole checkpoint, and clear away what was saved after it."""
    checkpoint = _clear_up_to_a_whole_one(folder, log)
    (folder.checkpoints / FROZEN).remove()
    for path in newest_first(folder, "best"):
        if step_of(path) > (checkpoint.state.step if checkpoint else 0):
            remove_checkpoint(path)
    return checkpoint


def _clear_up_to_a_whole_one(folder: RunFolder, log: Log) -> Checkpoint | None:
    damaged: dict[StoragePath, DamagedFile] = {}
    for path in newest_first(folder):
        if not (path / MANIFEST).is_file():
            log(f"Checkpoint {path.name} is incomplete, as its save was cut off. Going back to before it.")
            path.remove()
            continue
        try:
            checkpoint = _with_whole_best(open_checkpoint(path))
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
        raise InputError(f"No checkpoint is intact: {problems}. Restore one, or start again with --restart.")
    return None


def _with_whole_best(checkpoint: Checkpoint) -> Checkpoint:
    """Checkpoints share the best model's folder. Where that is damaged, the run's model may be the same weights."""
    if checkpoint.best_step is None:
        return checkpoint
    try:
        open_best(checkpoint.run, checkpoint.best_step, checks_files=True)
    except DamagedFile:
        if not (checkpoint.run.model.is_file() and open_weights(checkpoint.run.model).step == checkpoint.best_step):
            raise
        return replace(checkpoint, best_step=None)
    return checkpoint


def newest_checkpoint(folder: RunFolder) -> Checkpoint:
    """Find the newest whole checkpoint. This leaves the folder as it is, for a run may be using it."""
    for path in newest_first(folder):
        with suppress(DamagedFile, FileNotFoundError):
            return open_checkpoint(path)
    raise InputError(f"{folder.path} has no whole checkpoint yet.")


def copy_checkpoint(checkpoint: Checkpoint, target: StoragePath) -> None:
    """Make a copy that needs nothing of its run."""
    target.remove()
    copy_tree(checkpoint.path, target)
    if checkpoint.frozen:
        copy_file(checkpoint.frozen_weights, target / _COPY_OF_FROZEN)
    open_checkpoint(target)


def remove_checkpoint(path: StoragePath) -> None:
    (path / MANIFEST).unlink()
    path.remove()


def keep_newest(paths: list[StoragePath], count: int) -> list[StoragePath]:
    """Of these checkpoints, newest first, keep and return `count` that have their manifests. Remove the rest."""
    kept = [path for path in paths if (path / MANIFEST).is_file()][:count]
    for path in paths:
        if path not in kept:
            remove_checkpoint(path)
    return kept


def checkpoint_path(folder: RunFolder, step: int, kind: str = "step") -> StoragePath:
    """The folder of a checkpoint, or of the "best" weights."""
    return folder.checkpoints / f"{kind}-{step:09d}"


def step_of(path: StoragePath) -> int:
    return int(path.name.rpartition("-")[2])


def newest_first(folder: RunFolder, kind: str = "step") -> list[StoragePath]:
    return [path for path in reversed(folder.checkpoints.children()) if re.fullmatch(rf"{kind}-\d{{9}}", path.name)]


def fingerprint(path: StoragePath) -> dict[str, int]:
    size = checksum = 0
    with path.open() as file:
        while block := file.read(BLOCK_BYTES):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}


def open_checkpoint(path: StoragePath, checks_files: bool = True) -> Checkpoint:
    manifest = read_versioned(path / MANIFEST, NEWEST_FORMAT)
    try:
        state, files, order_version = State(**manifest["state"]), dict(manifest["files"]), manifest["order_version"]
        references = (2, dict(manifest["frozen"]), manifest["best_step"]) if "frozen" in manifest else ()
    except (KeyError, TypeError, ValueError):
        raise DamagedFile(f"{path / MANIFEST} is damaged") from None
    if order_version != ORDER_VERSION:
        raise InputError(f"{path} uses data order {order_version}, which this orchestrator lacks. Upgrade it.")
    # The state has no checksum, and one wrong digit in its step would put the data and the schedule out.
    if path.name.startswith("step-") and path.name != f"step-{state.step:09}":
        raise DamagedFile(f"{path / MANIFEST} is damaged")
    if checks_files:
        _check_files(path, files, {STATE} if references else {WEIGHTS, OPTIMIZER})
    return Checkpoint(path, state, files, *references)


def open_best(folder: RunFolder, step: int, checks_files: bool = False) -> StoredWeights:
    path = checkpoint_path(folder, step, "best")
    manifest = read_versioned(path / MANIFEST, NEWEST_FORMAT)
    if not manifest.keys() >= {"files", "frozen"}:
        raise DamagedFile(f"{path / MANIFEST} is damaged")
    if checks_files:
        _check_files(path, manifest["files"], set())
    return StoredWeights(open_parts(path, manifest["files"], "model"), step, manifest["frozen"])


def _check_files(path: StoragePath, files: Fingerprints, needed: set[str]) -> None:
    def check(name: str) -> None:
        if not (path / name).is_file() or fingerprint(path / name) != files.get(name):
            raise DamagedFile(f"{path / name} is cut short or damaged")

    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(check, sorted({*needed, *files})))

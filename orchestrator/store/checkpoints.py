"""Checkpoints: one folder per step, which counts once its manifest, written last, is there.

A checkpoint has no per-rank state, so any number of workers can resume from it.
"""

import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, BinaryIO

import torch

from orchestrator.data.order import ORDER_VERSION
from orchestrator.errors import InputError
from orchestrator.store.files import DamagedFile, read_versioned, replacing, write_versioned
from orchestrator.store.folder import RunFolder
from orchestrator.store.records import State
from orchestrator.store.weights import load_weights, save_weights

_MANIFEST = "manifest.json"
_WEIGHTS = "model.safetensors"
_BEST_WEIGHTS = "best.safetensors"
_OPTIMIZER = "optimizer.pt"
_BLOCK_BYTES = 1 << 24


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: State

    def load(self, model: torch.nn.Module) -> dict[str, Any]:
        """Load the weights into `model` and return the optimizer's state. Neither file can run code."""
        load_weights(model, self.path / _WEIGHTS)
        try:
            optimizer_state: dict[str, Any] = torch.load(self.path / _OPTIMIZER, "cpu", weights_only=True)
        except UnpicklingError:
            raise InputError(
                f"{self.path / _OPTIMIZER} cannot be loaded without running code, so it is refused."
            ) from None
        return optimizer_state


class Checkpoints:
    """Only rank 0 uses this."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._best: BinaryIO | None = None  # held open, so that the user may move the run's model meanwhile

    def keep_best(self, model: torch.nn.Module, step: int) -> None:
        save_weights(model, self._folder.model, step)
        self._hold_best()

    def close(self) -> None:
        if self._best is not None:
            self._best.close()

    def save(self, state: State, model: torch.nn.Module, optimizer_state: dict[str, Any]) -> None:
        path = self._folder.checkpoints / f"step-{state.step:09d}"
        path.mkdir(parents=True)
        save_weights(model, path / _WEIGHTS, state.step)
        if self._best is not None and state.best is not None and not state.is_best:
            # A later best may replace the run's model before a crash takes the run back to here.
            _copy(self._best, path / _BEST_WEIGHTS)
        if state.best is None or not self._folder.model.exists():
            self._publish_best(path)
        with replacing(path / _OPTIMIZER) as partial:
            torch.save(optimizer_state, partial)
            _check_loadable(partial)
        files = {file.name: _fingerprint(file) for file in sorted(path.iterdir())}
        write_versioned(path / _MANIFEST, {"order_version": ORDER_VERSION, "state": asdict(state), "files": files})
        for old in _newest_first(self._folder)[self._keep :]:
            (old / _MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(old)

    def rewind(self, say: Callable[[str], None]) -> Checkpoint | None:
        """Find the newest whole checkpoint, and put the run's model back to what it was then."""
        damaged: dict[Path, DamagedFile] = {}
        for path in _newest_first(self._folder):
            if not (path / _MANIFEST).exists():
                say(f"Checkpoint {path.name} is incomplete, as its save was cut off. Going back to before it.")
                shutil.rmtree(path)
                continue
            try:
                checkpoint = _open(path)
            except DamagedFile as error:
                damaged[path] = error
                continue
            for bad, problem in damaged.items():
                aside = bad.with_name(f"damaged-{bad.name}")
                shutil.rmtree(aside, ignore_errors=True)
                bad.rename(aside)
                say(f"{problem}. Going back to the checkpoint before it, {path.name}.")
            self._publish_best(path)
            return checkpoint
        if damaged:
            problems = "; ".join(map(str, damaged.values()))
            raise InputError(f"No checkpoint is whole: {problems}. Restore one, or start afresh with --restart.")
        return None

    def _publish_best(self, checkpoint: Path) -> None:
        name = _BEST_WEIGHTS if (checkpoint / _BEST_WEIGHTS).exists() else _WEIGHTS
        with (checkpoint / name).open("rb") as source:
            _copy(source, self._folder.model)
        self._hold_best()

    def _hold_best(self) -> None:
        self.close()
        self._best = self._folder.model.open("rb")


def newest_checkpoint(folder: RunFolder) -> Checkpoint:
    """The newest that is whole. It leaves the folder as it is, for a run may be using it."""
    for path in _newest_first(folder):
        with suppress(DamagedFile, FileNotFoundError):
            return _open(path)
    raise InputError(f"{folder.path} has no whole checkpoint yet.")


def copy_checkpoint(checkpoint: Checkpoint, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    _open(shutil.copytree(checkpoint.path, target))


def _newest_first(folder: RunFolder) -> list[Path]:
    return sorted(folder.checkpoints.glob("step-" + "[0-9]" * 9), reverse=True)


def _open(path: Path) -> Checkpoint:
    manifest = read_versioned(path / _MANIFEST)
    try:
        state, files, order_version = State(**manifest["state"]), manifest["files"], manifest["order_version"]
    except (KeyError, TypeError):
        raise DamagedFile(f"{path / _MANIFEST} is damaged") from None
    if order_version != ORDER_VERSION:
        raise InputError(f"{path} uses data order {order_version}, which this orchestrator lacks. Upgrade it.")
    for name, fingerprint in files.items():
        if not (path / name).is_file() or _fingerprint(path / name) != fingerprint:
            raise DamagedFile(f"{path / name} is cut short or damaged")
    return Checkpoint(path, state)


def _fingerprint(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return {"bytes": path.stat().st_size, "crc32": checksum}


def _copy(source: BinaryIO, target: Path) -> None:
    source.seek(0)
    with replacing(target) as partial, partial.open("wb") as file:
        shutil.copyfileobj(source, file, _BLOCK_BYTES)


def _check_loadable(path: Path) -> None:
    """`weights_only` would refuse such state only at the resume, when it is too late."""
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise InputError(
            f"The optimizer's state holds {', '.join(unsafe)}, which cannot be loaded without running code. "
            "Keep it to tensors, numbers, text, lists and dicts."
        )

"""Saving checkpoints and the best model while training goes on. Training waits only for a copy in host memory."""

import copy
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from orchestrator.compat import tensors_by_path
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.storage.retry import Log, backoff_seconds, describe_os_error, retry_io
from orchestrator.store import checkpoints
from orchestrator.store.checkpoints import (
    BEST_WEIGHTS,
    OPTIMIZER,
    WEIGHTS,
    Checkpoint,
    Weights,
    read_weights,
    write_weights,
)
from orchestrator.store.records import State
from orchestrator.store.run_folder import MetricsFile, RunFolder

Tree = TypeVar("Tree")

_MODEL, _CHECKPOINT = "model", "checkpoint"

_Writes = dict[str, Callable[[Path], None]]


@dataclass
class _Write:
    what: str
    make: Callable[[], None]
    due: float
    failures: int = 0


class BackgroundWriter:
    """A thread that makes one write at a time, and retries a failed one until a newer one of its kind replaces it.

    Only one thread may call its methods.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        self._changed = threading.Condition()
        self._waiting: dict[str, _Write] = {}
        self._running: str | None = None
        self._failing: set[str] = set()
        self._fault: BaseException | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="saving", daemon=True)

    def start(self, kind: str, what: str, make: Callable[[], None]) -> None:
        """Queue a write, after `make_way`. `make` must be safe to repeat."""
        with self._changed:
            self._waiting[kind] = _Write(what, make, due=time.monotonic())
            self._changed.notify_all()
        if self._thread.ident is None:
            self._thread.start()

    def has(self, kind: str) -> bool:
        return kind in self._waiting

    def make_way(self, kind: str) -> None:
        """Return once no write of this kind will read its buffers again."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_had_its_turn(kind))
            self._waiting.pop(kind, None)
        self.raise_any_fault()

    def raise_any_fault(self) -> None:
        """Raise what went wrong in the thread, other than a storage error."""
        if self._fault:
            raise self._fault

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Make every write, or raise `StorageFailure`. After an error each has one try, and after Ctrl-C none."""
        try:
            with self._changed:
                if not isinstance(error, KeyboardInterrupt):
                    self._changed.wait_for(lambda: all(map(self._has_had_its_turn, self._waiting)))
                    self._close()  # under the lock, or the thread could start on another try
        finally:
            self._close()
        if error is None:
            self.raise_any_fault()
            for kind, write in list(self._waiting.items()):
                retry_io(f"save {write.what}", write.make, self._log)
                self._note_success(kind)

    def _close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _has_had_its_turn(self, kind: str) -> bool:
        write = self._waiting.get(kind)
        return self._running != kind and (write is None or write.failures > 0 or self._is_closed)

    def _serve(self) -> None:
        while kind := self._next():
            write = self._waiting[kind]
            try:
                self._try(kind, write)
            except BaseException as fault:
                self._fault = fault
                self._close()
            with self._changed:
                self._running = None
                self._changed.notify_all()

    def _next(self) -> str | None:
        with self._changed:
            while not self._is_closed:
                kind = min(self._waiting, key=lambda kind: self._waiting[kind].due, default=None)
                seconds = self._waiting[kind].due - time.monotonic() if kind else None
                if seconds is not None and seconds <= 0:
                    self._running = kind
                    return kind
                self._changed.wait(seconds)
        return None

    def _try(self, kind: str, write: _Write) -> None:
        try:
            write.make()
        except OSError as error:
            write.failures += 1
            write.due = time.monotonic() + backoff_seconds(write.failures)
            if write.failures == 1:
                self._failing.add(kind)
                self._log(
                    f"Warning: could not save {write.what}: {describe_os_error(error)}. What was saved before is "
                    "unharmed. Training goes on, and this is tried again."
                )
        else:
            self._note_success(kind)

    def _note_success(self, kind: str) -> None:
        with self._changed:
            write = self._waiting.pop(kind)
        if kind in self._failing:
            self._failing.remove(kind)
            self._log(f"Saving works again: {write.what} is saved.")


class HostCopy:
    """A copy of tensors in host memory. It reuses its buffers, as getting fresh pages is slower than filling them."""

    def __init__(self) -> None:
        self._buffers: dict[Any, torch.Tensor] = {}

    def take(self, tree: Tree) -> Tree:
        """Copy dicts and lists of tensors and plain values. This overwrites what the last call returned."""
        tensors = tensors_by_path(tree)
        self._buffers = {path: _copied(tensor.detach(), self._buffers.get(path)) for path, tensor in tensors.items()}
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return copy.deepcopy(tree, {id(tensor): self._buffers[path] for path, tensor in tensors.items()})


def _copied(tensor: torch.Tensor, buffer: torch.Tensor | None) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor.to("cpu", copy=True)
    if buffer is None or (buffer.shape, buffer.dtype, buffer.layout) != (tensor.shape, tensor.dtype, tensor.layout):
        buffer = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return buffer.copy_(tensor, non_blocking=tensor.is_cuda)


@dataclass(frozen=True)
class WeightsCopy:
    weights: Weights
    step: int
    memory: HostCopy = field(default_factory=HostCopy)

    def write(self, path: Path) -> None:
        write_weights(self.weights, path, self.step)


class CheckpointWriter:
    """Writes a run's checkpoints and its model, on rank 0. No checkpoint gets ahead of the rows of `metrics`."""

    def __init__(
        self, folder: RunFolder, keep: int, background: BackgroundWriter, metrics: MetricsFile | None = None
    ) -> None:
        self._folder, self._keep, self._background, self._metrics = folder, keep, background, metrics
        self._memory = HostCopy()
        self._newest: Checkpoint | None = None
        self._best_in_checkpoint: WeightsCopy | None = None
        self.best: WeightsCopy | None = None
        """It stays in memory, so that no failed write and no moved file can lose it."""

    def resume_from(self, checkpoint: Checkpoint, keeps_best: bool = True) -> None:
        """Put the run's model back to what it was then."""
        self._newest, state, memory = checkpoint, checkpoint.state, HostCopy()
        best = state.best if keeps_best else None
        step = int(best["step"] or 0) if best else state.step
        model = WeightsCopy(memory.take(read_weights(checkpoint.best_weights)), step, memory)
        self.best = model if best else None
        self._start_publishing(model)

    def keep_best(self, weights: Weights, step: int) -> None:
        self._background.make_way(_MODEL)
        is_being_read = self.best is self._best_in_checkpoint and self._background.has(_CHECKPOINT)
        memory = HostCopy() if self.best is None or is_being_read else self.best.memory
        self.best = WeightsCopy(memory.take(weights), step, memory)
        self._start_publishing(self.best)

    def save(self, state: State, weights: Weights, optimizer_state: dict[str, Any]) -> None:
        self._background.make_way(_CHECKPOINT)
        if self.best is None:  # this checkpoint's weights are about to be the run's model
            self._background.make_way(_MODEL)
        weights, optimizer_state = self._memory.take((weights, optimizer_state))
        self._best_in_checkpoint = self.best
        write = partial(self._write_checkpoint, state, WeightsCopy(weights, state.step), self.best, optimizer_state)
        self._background.start(_CHECKPOINT, f"the checkpoint of step {state.step:,} in {self._folder.path}", write)

    def _start_publishing(self, model: WeightsCopy) -> None:
        what = f"the model of step {model.step:,} in {self._folder.path}"
        self._background.start(_MODEL, what, partial(self._publish, model))

    def _publish(self, model: WeightsCopy) -> None:
        self._folder.path.check_fence()
        with self._folder.model.atomic_write() as file:
            model.write(file)

    def _write_checkpoint(
        self, state: State, latest: WeightsCopy, best: WeightsCopy | None, optimizer_state: object
    ) -> None:
        if self._metrics:
            self._metrics.sync()
        self._folder.path.check_fence()
        path = checkpoints.checkpoint_path(self._folder, state.step)
        writes: _Writes = {WEIGHTS: latest.write, OPTIMIZER: partial(write_optimizer, optimizer_state)}
        if best is not None and not state.is_best:
            # A later best may replace the run's model before a crash takes the run back to here.
            writes[BEST_WEIGHTS] = best.write
        if self._newest is not None and self._newest.path == path and writes.keys() <= self._newest.files.keys():
            whole = Checkpoint(path, state, {name: self._newest.files[name] for name in writes})
            whole.write_manifest()  # its tensors are there, and are not put at risk
        else:
            whole = self._write_whole(path, state, writes)
        self._newest = whole
        self._remove_old()
        if self.best is None or not self._folder.model.is_file():
            self._publish(best or latest)

    def _write_whole(self, path: StoragePath, state: State, writes: _Writes) -> Checkpoint:
        checkpoint = Checkpoint(path, state)
        try:
            path.mkdir()
            if (path / checkpoints.MANIFEST).is_file():
                (path / checkpoints.MANIFEST).unlink()
            for name, write in writes.items():
                with (path / name).atomic_write() as file:
                    write(file)
                    checkpoint.files[name] = checkpoints.fingerprint(StoragePath.of(file))
            checkpoint.write_manifest()
        except OSError:
            if path.local:  # the metrics and the log need the room
                checkpoints.remove_checkpoint(path)
            raise
        _sync_folder_entries(path)
        return checkpoint

    def _remove_old(self) -> None:
        paths = checkpoints.newest_first(self._folder)
        kept = [path for path in paths if (path / checkpoints.MANIFEST).is_file()][: self._keep]
        for path in paths:
            if path not in kept:
                checkpoints.remove_checkpoint(path)


def write_optimizer(optimizer_state: object, path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(optimizer_state, file)
    except RuntimeError as error:  # torch fails again, in words of its own, as it closes the archive
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):  # a resume would find out too late
        raise InputError(
            f"The state of an optimizer, a scheduler or a callback holds {', '.join(unsafe)}, which cannot be loaded "
            "without running code. Keep it to tensors, numbers, text, lists and dicts."
        )


def _sync_folder_entries(checkpoint: StoragePath) -> None:
    """Flush the new names, or a power cut could keep the removal of the old checkpoint and lose the new one."""
    for folder in (checkpoint.local, checkpoint.local.parent) if checkpoint.local else ():
        descriptor = os.open(folder, os.O_RDONLY)
        with suppress(OSError):  # not every file system can
            os.fsync(descriptor)
        os.close(descriptor)

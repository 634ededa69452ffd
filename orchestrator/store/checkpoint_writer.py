"""Saving checkpoints in format 1, and the best model, of a model that rank 0 holds whole."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from orchestrator.compat import tensors_in
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.store import checkpoints
from orchestrator.store.background import BackgroundWriter, HostCopy
from orchestrator.store.checkpoints import BEST_WEIGHTS, OPTIMIZER, WEIGHTS, Checkpoint
from orchestrator.store.records import State, evaluation_step
from orchestrator.store.run_folder import MetricsFile, RunFolder
from orchestrator.store.weights import Weights, read_weights, write_weights

_MODEL, _CHECKPOINT = "model", "checkpoint"

_Writes = dict[str, Callable[[Path], None]]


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
        step = evaluation_step(best) if best else state.step
        model = WeightsCopy(memory.take(read_weights(checkpoint.best_weights)), step, memory)
        self.best = model if best else None
        self._start_publishing(model)

    def keep_best(self, weights: Weights, step: int) -> None:
        self._background.make_way(_MODEL)
        is_being_read = self.best is self._best_in_checkpoint and self._background.has(_CHECKPOINT)
        memory = HostCopy() if self.best is None or is_being_read else self.best.memory
        self.best = WeightsCopy(memory.take(weights), step, memory)
        self._start_publishing(self.best)

    def save(self, state: State, weights: Weights, optimizer_state: dict[str, Any], is_last: bool = False) -> None:
        """Start writing a checkpoint in the background.

        A save that `is_last` takes no copy of what is in host memory already, and returns once it is written.
        """
        self._background.make_way(_CHECKPOINT)
        if self.best is None:  # this checkpoint's weights are about to be the run's model
            self._background.make_way(_MODEL)
        waits = is_last and all(tensor.is_cpu for tensor in tensors_in(weights))
        if not waits:
            weights, optimizer_state = self._memory.take((weights, optimizer_state))
        self._best_in_checkpoint = self.best
        write = partial(self._write_checkpoint, state, WeightsCopy(weights, state.step), self.best, optimizer_state)
        self._background.start(_CHECKPOINT, f"the checkpoint of step {state.step:,} in {self._folder.path}", write)
        if waits:
            self._background.flush([_CHECKPOINT])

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
        checkpoints.keep_newest(checkpoints.newest_first(self._folder), self._keep)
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
        sync_folder_entries(path)
        return checkpoint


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


def sync_folder_entries(checkpoint: StoragePath) -> None:
    """Flush the new names, or a power cut could keep the removal of the old checkpoint and lose the new one."""
    for folder in (checkpoint.local, checkpoint.local.parent) if checkpoint.local else ():
        descriptor = os.open(folder, os.O_RDONLY)
        with suppress(OSError):  # not every file system can
            os.fsync(descriptor)
        os.close(descriptor)

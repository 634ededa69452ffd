"""A run's `model.safetensors`, where it is joined from the ranks' files and is the one home of the frozen weights."""

import math
from collections.abc import Callable
from contextlib import suppress

from orchestrator.storage.paths import StoragePath
from orchestrator.store.formats import DamagedFile
from orchestrator.store.frozen import holds
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.tensor_files import write_tensors
from orchestrator.store.weights import UPDATES, StoredWeights, metadata_of, open_weights

MAX_REWRITTEN_BYTES = 1 << 27
"""With more frozen bytes than this, newer trained weights go in an update beside the file until the run stops."""


class ModelFile:
    """The writer of a run's `model.safetensors`, which rank 0 uses from its saving thread."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._waiting: tuple[StoragePath, Callable[[], StoredWeights]] | None = None
        self.is_lacking = True
        """Whether the frozen weights are neither in the file nor on their way to it."""

    @property
    def has_frozen_waiting(self) -> bool:
        return self._waiting is not None

    def take_frozen(self, folder: StoragePath, weights: Callable[[], StoredWeights]) -> None:
        self._waiting = folder, weights

    def is_complete(self, is_final: bool) -> bool:
        return self._folder.model.is_file() and not (self._waiting or (is_final and self._folder.model_update.exists()))

    def publish(self, trained: StoredWeights, is_final: bool) -> bool:
        """Make these the run's model. Return False where their frozen weights are nowhere to be had."""
        stored = self._waiting[1]() if self._waiting else self._stored()
        if (trained.frozen and self.is_lacking and not self._waiting) or not holds(stored.frozen, trained.frozen):
            self.is_lacking = True
            return False
        frozen = {key: stored.values[key] for key in trained.frozen}
        size = sum(math.prod(one.shape) * one.dtype.itemsize for one in frozen.values())
        if is_final or self._waiting or size <= MAX_REWRITTEN_BYTES:
            self.write(trained._replace(values=trained.values | frozen))
        else:
            with self._folder.model_update.atomic_write() as file:
                write_tensors(trained.values, file, metadata_of(trained.step, {}) | {UPDATES: str(stored.step)})
        return True

    def write(self, whole: StoredWeights) -> None:
        self._folder.path.check_fence()
        with self._folder.model.atomic_write() as file:
            write_tensors(whole.values, file, metadata_of(whole.step, whole.frozen))
        self._folder.model_update.unlink()
        if self._waiting:
            self._waiting[0].remove()
            self._waiting = None

    def _stored(self) -> StoredWeights:
        with suppress(FileNotFoundError, DamagedFile):
            return open_weights(self._folder.model, with_update=False)
        return StoredWeights({}, 0, {})

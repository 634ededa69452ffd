"""Saving checkpoints in format 2, and the best model, for a run that is sharded or has frozen weights.

Each rank writes its own files from a thread, and then a receipt with their checksums. Rank 0's thread writes the
manifest once all receipts are there, and joins the run's model from the files, a block at a time.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from orchestrator.shards import Shard, is_sharded, shard_of
from orchestrator.storage.paths import StoragePath
from orchestrator.storage.retry import Log, retry_io
from orchestrator.store import checkpoints
from orchestrator.store.background import BackgroundWriter, HostCopy, NotYet
from orchestrator.store.checkpoint_writer import sync_folder_entries
from orchestrator.store.checkpoints import FROZEN, MANIFEST, NEWEST_FORMAT, STATE, Checkpoint, Fingerprints
from orchestrator.store.formats import DamagedFile, write_versioned
from orchestrator.store.model_file import ModelFile
from orchestrator.store.records import State
from orchestrator.store.run_folder import MetricsFile, RunFolder
from orchestrator.store.state_json import to_json_and_tensors
from orchestrator.store.tensor_files import write_tensors
from orchestrator.store.weights import Checksums, StoredWeights, Weights, open_weights

Value = TypeVar("Value")

_BEST, _CHECKPOINT = "best", "step"


class Writers(Protocol):
    """The ranks that write."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather_object(self, value: Value) -> list[Value]: ...


@dataclass
class _Save:
    """A folder on its way to storage."""

    kind: str
    step: int
    path: StoragePath
    frozen: Checksums
    checkpoint: tuple[State, Any] | None = None
    """A checkpoint's state, and the JSON of its optimizers' state."""
    best: "_Save | None" = None
    receipts: dict[int, Fingerprints] = field(default_factory=dict)
    """By rank, as far as this one knows."""
    is_given_up: bool = False
    is_whole: bool = False

    @property
    def what(self) -> str:
        named = {_BEST: "the model", _CHECKPOINT: "the checkpoint", FROZEN: "the frozen weights"}[self.kind]
        return f"{named} of step {self.step:,} in {self.path.parent.parent}"

    @property
    def files(self) -> Fingerprints:
        return {name: one for _, receipt in sorted(self.receipts.items()) for name, one in receipt.items()}


class ShardedWriter:
    """Writes a run's checkpoints and its model. All of the `writers` call its methods, at the same steps."""

    def __init__(
        self,
        folder: RunFolder,
        keep: int,
        writers: Writers,
        background: BackgroundWriter,
        log: Log,
        metrics: MetricsFile | None = None,
    ) -> None:
        self._folder, self._keep, self._writers, self._background = folder, keep, writers, background
        self._log, self._metrics, self._model = log, metrics, ModelFile(folder)
        self._memory: dict[str, HostCopy] = defaultdict(HostCopy)
        self._latest: dict[str, _Save] = {}
        # On rank 0, and in its thread.
        self._uncommitted: deque[_Save] = deque()
        self._kept: Callable[[], StoredWeights] | None = None
        self._frozen_in_checkpoint: Checksums = {}
        self._best_step = self._publications = 0
        self._is_published = True

    @property
    def has_best(self) -> bool:
        return _BEST in self._latest

    def resume_from(self, checkpoint: Checkpoint, best_step: int | None, frozen: Checksums, are_stored: bool) -> None:
        """Put the run's model back to what it was then.

        A checkpoint of format 1 must have the `frozen` weights. For format 2, they `are_stored` in the model or not.
        """
        if best_step is not None:
            path = checkpoints.checkpoint_path(self._folder, best_step, _BEST)
            self._latest[_BEST] = _Save(_BEST, best_step, path, frozen, is_whole=True)
        if self._writers.rank:
            return
        self._frozen_in_checkpoint, self._best_step = checkpoint.frozen, best_step or 0
        if best_step is not None and checkpoint.best_step is None:
            best, whole = self._latest[_BEST], open_weights(checkpoint.best_weights)
            best.frozen = whole.frozen if checkpoint.version > 1 else frozen
            checkpoints.remove_checkpoint(best.path)
            self._write_part(best, {"model": _without(whole.values, best.frozen)})
            self._write_manifest(best)
        if checkpoint.version == 1:  # whose file has the frozen weights too
            self._model.write(open_weights(checkpoint.best_weights)._replace(frozen=frozen))
        self._kept = (
            checkpoint.weights if best_step is None else partial(checkpoints.open_best, self._folder, best_step)
        )
        self._is_published = checkpoint.version == 1
        self._model.is_lacking = not are_stored
        self._start_publishing()

    def store_frozen(self, weights: Weights, frozen: Checksums, may_change: bool) -> None:
        """Write the frozen weights, unless they are stored. They are not copied, so one that `may_change` waits."""
        if not (frozen and self._writers.all_gather_object(self._model.is_lacking)[0]):
            return
        self._model.is_lacking = False
        save = _Save(FROZEN, 0, self._folder.checkpoints / FROZEN, frozen)
        self._start(save, {"model": {key: weights[key] for key in frozen}}, copies=False, waits=may_change)

    def keep_best(self, weights: Weights, step: int, frozen: Checksums, is_last: bool = False) -> None:
        """Start writing the best model in the background.

        A save that `is_last` takes no copy, and returns once this rank's files are written.
        """
        save = _Save(_BEST, step, checkpoints.checkpoint_path(self._folder, step, _BEST), frozen)
        self._start(save, {"model": _without(weights, frozen)}, copies=not is_last, waits=is_last)

    def save(self, state: State, weights: Weights, rest: Any, frozen: Checksums, is_last: bool = False) -> None:
        encoded, tensors = to_json_and_tensors(rest)
        path = checkpoints.checkpoint_path(self._folder, state.step)
        save = _Save(_CHECKPOINT, state.step, path, frozen, (state, encoded), self._latest.get(_BEST))
        self._start(save, {"model": _without(weights, frozen), "optimizer": tensors}, not is_last, waits=is_last)

    def finish(self) -> bool:
        """Make every write, and leave the run's model whole. Return False if that lacks its frozen weights."""
        self._background.flush([FROZEN, _BEST, _CHECKPOINT])
        self._share_receipts()
        self._background.flush()
        if not self._writers.rank:
            retry_io(f"save {self._folder.model}", partial(self._publish, is_final=True), self._log)
        return not self._writers.all_gather_object(self._model.is_lacking and not self._is_published)[0]

    def _start(self, save: _Save, parts: Mapping[str, Weights], copies: bool, waits: bool) -> None:
        self._background.make_way(save.kind)
        self._share_receipts()
        if (earlier := self._latest.get(save.kind)) and len(earlier.receipts) < self._writers.size:
            earlier.is_given_up = not earlier.is_whole
        self._latest[save.kind] = save
        own = {kind: _own_part(values, not self._writers.rank) for kind, values in parts.items()}
        write = partial(self._write_part, save, self._memory[save.kind].take(own) if copies else own)
        self._background.start(save.kind, save.what, write)
        if not self._writers.rank:
            self._uncommitted.append(save)
            self._background.start(f"commit {id(save)}", save.what, partial(self._commit, save))
            self._start_publishing(after=save)
        if waits:
            self._background.flush([save.kind])

    def _share_receipts(self) -> None:
        """Tell rank 0 what has been written, which a network file system may be slow to show it."""
        rank = self._writers.rank
        own = {kind: save.receipts[rank] for kind, save in self._latest.items() if rank in save.receipts}
        for other, receipts in enumerate(self._writers.all_gather_object(own)):
            for kind, receipt in receipts.items():
                self._latest[kind].receipts[other] = receipt

    def _write_part(self, save: _Save, parts: Mapping[str, Weights]) -> None:
        rank, receipt = self._writers.rank, {}
        names = {checkpoints.part_name(kind, rank): values for kind, values in parts.items() if values}
        save.path.check_fence()
        try:
            save.path.mkdir()
            for name, values in names.items():
                with (save.path / name).atomic_write() as file:
                    receipt[name] = write_tensors(values, file, {"format": "pt"})
            if save.checkpoint and not rank:
                (save.path / STATE).write_text(json.dumps(save.checkpoint[1]))
                receipt[STATE] = checkpoints.fingerprint(save.path / STATE)
            if rank:
                _receipt_file(save, rank).write_text(json.dumps(receipt))
        except OSError:
            for name in names if save.path.local else ():  # the metrics and the log need the room
                (save.path / name).unlink()
            raise
        save.receipts[rank] = receipt

    def _commit(self, save: _Save) -> None:
        """Saves are committed in the order in which they began."""
        if save is not self._uncommitted[0]:
            raise NotYet
        if save.is_given_up or (save.best and not save.best.is_whole):
            self._log(f"Warning: could not save {save.what} on every worker. What was saved before is unharmed.")
            save.path.remove()
            self._model.is_lacking |= save.kind == FROZEN
        else:
            self._await_receipts(save)
            self._complete(save)
            save.is_whole = True
        self._uncommitted.popleft()

    def _await_receipts(self, save: _Save) -> None:
        for rank in range(self._writers.size):
            if rank not in save.receipts:
                try:
                    save.receipts[rank] = json.loads(_receipt_file(save, rank).read_text())
                except FileNotFoundError:
                    raise NotYet from None

    def _complete(self, save: _Save) -> None:
        """Once all ranks have written their files, write the manifest and remove what the save replaces."""

        def weights() -> StoredWeights:
            return StoredWeights(checkpoints.open_parts(save.path, save.files, "model"), save.step, save.frozen)

        if save.kind == FROZEN:
            self._model.take_frozen(save.path, weights)
            return
        if save.kind == _BEST or not save.best:
            self._kept, self._is_published = weights, False
        if save.kind == _CHECKPOINT:
            if self._model.has_frozen_waiting:  # which no checkpoint may count on
                self._publish()
            if self._metrics:
                self._metrics.sync()
        self._write_manifest(save)
        if save.kind == _CHECKPOINT:
            self._frozen_in_checkpoint = save.frozen
        else:
            self._best_step = save.step
        self._remove_old(save.step if save.checkpoint else save.step - 1)

    def _write_manifest(self, save: _Save) -> None:
        if save.checkpoint:
            best_step = save.best.step if save.best else None
            Checkpoint(
                save.path, save.checkpoint[0], save.files, NEWEST_FORMAT, save.frozen, best_step
            ).write_manifest()
        else:
            write_versioned(save.path / MANIFEST, {"files": save.files, "frozen": save.frozen}, NEWEST_FORMAT)
        sync_folder_entries(save.path)

    def _remove_old(self, up_to_step: int) -> None:
        """Remove old checkpoints, and the best models that none needs. Later folders are still being written."""
        paths = [path for path in checkpoints.newest_first(self._folder) if checkpoints.step_of(path) <= up_to_step]
        needed: set[int | None] = set()
        for path in checkpoints.keep_newest(paths, self._keep):
            with suppress(DamagedFile):
                needed.add(checkpoints.open_checkpoint(path, checks_files=False).best_step)
        for path in checkpoints.newest_first(self._folder, _BEST):
            if (step := checkpoints.step_of(path)) < self._best_step and step not in needed:
                checkpoints.remove_checkpoint(path)

    def _start_publishing(self, after: _Save | None = None) -> None:
        def publish() -> None:
            if after in self._uncommitted:
                raise NotYet
            self._publish()

        self._publications += 1
        self._background.start(f"publish {self._publications}", f"{self._folder.model}", publish)

    def _publish(self, is_final: bool = False) -> None:
        if not self._kept or (self._is_published and self._model.is_complete(is_final)):
            return
        weights = self._kept()
        # A frozen weight that has begun to change must stay in the file until a checkpoint does without it.
        if self._model.has_frozen_waiting or self._frozen_in_checkpoint.keys() <= weights.frozen.keys():
            self._is_published = self._model.publish(weights, is_final)


def _receipt_file(save: _Save, rank: int) -> StoragePath:
    return save.path / f"receipt-{rank:05}.json"


def _without(weights: Weights, frozen: Checksums) -> Weights:
    return {key: value for key, value in weights.items() if key not in frozen}


def _own_part(values: Weights, is_rank_zero: bool) -> Weights:
    """What one rank writes: its shards, and on rank 0 all that is not sharded."""
    parts = {key: shard_of(value) if is_sharded(value) else value for key, value in values.items()}
    return {
        key: one for key, one in parts.items() if (one.rows is not None if isinstance(one, Shard) else is_rank_zero)
    }

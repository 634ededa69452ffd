"""The callback that resumes a run, and saves its checkpoints and its best model."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from orchestrator.engine.callbacks import LoopCallback, TrainingRun
from orchestrator.engine.step_stats import StepResult
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.paths import StoragePath
from orchestrator.storage.retry import StorageFailure, retry_io
from orchestrator.store import frozen
from orchestrator.store.background import BackgroundWriter
from orchestrator.store.checkpoint_writer import CheckpointWriter
from orchestrator.store.checkpoints import Checkpoint, rewind
from orchestrator.store.records import State
from orchestrator.store.run_folder import MetricsFile, RunFolder, WriteFence
from orchestrator.store.sharded_writer import ShardedWriter
from orchestrator.store.weights import Weights, open_weights


class Checkpointer(LoopCallback):
    """Resumes from the newest whole checkpoint, and saves checkpoints and the best model."""

    def __init__(self, output: StoragePath) -> None:
        """The folder is left alone if the fence of `output` says, at the start, that its command has lost it."""
        self._output = output

    def setup(self, run: TrainingRun) -> None:
        checkpoint = None
        if run.world.is_rank_zero:
            fence = WriteFence(self._output)
            run.stack.callback(fence.release)
            run.folder = fence.folder

            def take_over() -> Checkpoint | None:
                fence.claim()
                return rewind(fence.folder, run.log)

            checkpoint = retry_io(f"resume in {self._output}", take_over, run.log)
        run.checkpoint, folder = run.world.broadcast_object((checkpoint, run.folder))
        assert folder is not None
        self._folder, run.state = folder, run.checkpoint.state if run.checkpoint else State()

    def on_train_start(self, run: TrainingRun) -> None:
        doing, checkpoint = f"resume in {self._output}", run.checkpoint
        if run.world.is_rank_zero:
            metrics_file = retry_io(doing, lambda: MetricsFile(self._folder.metrics, run.state.step), run.log)
            run.metrics_file = run.stack.enter_context(closing(metrics_file))
        self._background = run.stack.enter_context(BackgroundWriter(run.log))
        keys = run.module.frozen_keys()
        self._saver: _WholeSaver | _PartsSaver
        if keys or run.plan.sharding != "none" or (checkpoint and checkpoint.version > 1):
            self._saver = _PartsSaver(run, self._folder, self._background, keys)
            run.stack.enter_context(self._saver.finishing())
        else:
            self._saver = _WholeSaver(run, self._folder, self._background)
        if checkpoint:
            self._saver.resume_from(checkpoint, doing)

    def on_step_end(self, run: TrainingRun, result: StepResult) -> None:
        self._background.raise_any_fault()

    def on_evaluation_end(self, run: TrainingRun, metrics: dict[str, float]) -> None:
        if run.state.is_best and run.config.evaluation.keep == "best":
            self._saver.keep_best(run.module.weights())

    def on_checkpoint(self, run: TrainingRun) -> None:
        weights, rest = run.module.weights(), run.module.optimizer_state()
        if states := {type(one).__qualname__: state for one in run.callbacks if (state := one.state_dict())}:
            rest |= {"callbacks": states}
        self._saver.save(weights, rest)

    def on_test_start(self, run: TrainingRun) -> None:
        self.load_best(run)

    def load_best(self, run: TrainingRun) -> None:
        with run.world.heartbeat.phase("loading the best model"):
            self._saver.load_best()


def _is_last(run: TrainingRun) -> bool:
    return run.state.step == run.plan.total_steps or bool(run.state.stopped_because)


class _WholeSaver:
    """Saves in format 1, from rank 0."""

    def __init__(self, run: TrainingRun, folder: RunFolder, background: BackgroundWriter) -> None:
        self._run, self._folder, keep = run, folder, run.config.checkpoints.keep
        self._writer = CheckpointWriter(folder, keep, background, run.metrics_file) if run.world.is_rank_zero else None

    def resume_from(self, checkpoint: Checkpoint, doing: str) -> None:
        if writer := self._writer:
            keeps_best = self._run.config.evaluation.keep == "best"
            retry_io(doing, lambda: writer.resume_from(checkpoint, keeps_best), self._run.log)

    def keep_best(self, weights: Weights) -> None:
        if self._writer:
            self._writer.keep_best(weights, self._run.state.step)

    def save(self, weights: Weights, rest: dict[str, Any]) -> None:
        if self._writer:
            self._writer.save(self._run.state, weights, rest, _is_last(self._run))

    def load_best(self) -> None:
        best = self._writer.best if self._writer else None  # from memory, since the file may still be on its way
        self._run.module.load_weights(best.weights if best else None, self._folder.model)


class _PartsSaver:
    """Saves in format 2: each rank its own part, and the frozen weights only once."""

    def __init__(self, run: TrainingRun, folder: RunFolder, background: BackgroundWriter, keys: list[str]) -> None:
        self._run, self._folder, self._model = run, folder, run.module.model
        self._add_up = run.world.all_reduce if run.module.strategy.is_sharded else None
        self._frozen_may_change = not run.config.task.is_built_in
        self._compared_at: int | None = None
        state = self._model.state_dict()
        if run.checkpoint and run.checkpoint.version > 1:
            self._frozen = {key: checksum for key, checksum in run.checkpoint.frozen.items() if key in keys}
        else:
            self._frozen = frozen.checksums_of({key: state[key] for key in keys}, self._add_up)
        writers = replace(run.world, size=1) if run.plan.sharding == "none" else run.world
        self._writer = ShardedWriter(
            folder, run.config.checkpoints.keep, writers, background, run.log, run.metrics_file
        )
        self._writes = run.world.rank < writers.size

    def resume_from(self, checkpoint: Checkpoint, doing: str) -> None:
        run = self._run
        file, stored = checkpoint.best_weights, self._frozen
        if stored and (self._add_up or run.world.is_rank_zero):
            stored = retry_io(doing, lambda: frozen.also_in(file, self._model, self._frozen, self._add_up), run.log)
        stored = run.world.broadcast_object(stored)
        if checkpoint.version == 1:  # which does not say whether they have ever changed
            self._frozen = stored
        best_step, are_stored = run.best_step, stored == self._frozen
        retry_io(doing, lambda: self._writer.resume_from(checkpoint, best_step, self._frozen, are_stored), run.log)
        if self._writes:
            self._store_frozen(run.module.weights())

    def keep_best(self, weights: Weights) -> None:
        if self._writes:
            self._store_frozen(weights)
            self._compared_at = self._run.state.step
            self._writer.keep_best(weights, self._run.state.step, self._frozen, _is_last(self._run))

    def save(self, weights: Weights, rest: dict[str, Any]) -> None:
        if self._writes:
            # Between keeping a best model and saving in the same step, only a task's callback can change a weight.
            is_compared = self._compared_at == self._run.state.step and not self._run.module.hooks.callbacks
            self._store_frozen(weights, is_compared)
            self._writer.save(self._run.state, weights, rest, self._frozen, _is_last(self._run))

    def load_best(self) -> None:
        run, file = self._run, self._folder.model
        if not run.world.broadcast_object(self._writer.has_best):
            return
        self._finish()
        run.world.barrier()

        def load() -> None:
            whole = open_weights(file)
            trained = whole._replace(values={key: one for key, one in whole.values.items() if key not in whole.frozen})
            frozen.load_with_frozen(self._model, trained, file, file, self._add_up)

        retry_io(f"read {file}", load, run.log)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Wait for all writes on leaving, unless by an error, after which the other ranks may be gone."""
        yield
        self._finish()

    def _store_frozen(self, weights: Weights, is_compared: bool = False) -> None:
        """Store the frozen weights that still have their checksums. Comparing reads them all, unless `is_compared`."""
        if self._frozen_may_change and not is_compared:
            before, self._frozen = self._frozen, frozen.unchanged(self._model, self._frozen, self._add_up)
            if narrow := [key for key in before if key not in self._frozen and weights[key].itemsize == 2]:
                self._run.module.notices.warn(
                    f"The task changes {abbreviated_list(narrow, 3)}, which training.frozen_dtype holds in 16 bits, so "
                    "small changes are lost. Set that to null, or keep an average with orchestrator.WeightAverage."
                )
        self._writer.store_frozen(weights, self._frozen, self._frozen_may_change)

    def _finish(self) -> None:
        if self._writes and not self._writer.finish():  # the run's model was lost, and the frozen weights with it
            self._store_frozen(self._run.module.weights())
            if not self._writer.finish():
                raise StorageFailure(
                    f"{self._folder.model} has lost frozen weights that the best model needs. Restore it."
                )

"""Callbacks: all that a run does beside its steps and evaluations, such as logging and early stopping."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from orchestrator.config.schema import Config, EvaluationConfig
from orchestrator.engine import task_state
from orchestrator.engine.buffers import stored_buffers
from orchestrator.engine.distributed import DriverLink, World
from orchestrator.engine.noise_scale import Noise
from orchestrator.engine.profiling import Throughput, rank_usage, tracer, usage_of
from orchestrator.engine.reproducibility import platform_of
from orchestrator.engine.step_stats import StepResult
from orchestrator.engine.train_module import TrainModule
from orchestrator.errors import not_reproducible
from orchestrator.events import Evaluated, Note, Started, Stepped, WorkerInfo
from orchestrator.formatting import abbreviated_list
from orchestrator.planning.schedule import Schedule
from orchestrator.storage.retry import retry_io
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.media import MediaWriter
from orchestrator.store.records import Metrics, Plan, Result, State, Status, Usage, evaluation_step, result_of
from orchestrator.store.run_folder import MetricsFile, RunFolder

_PROGRESS_SECONDS = 0.5
_STEPS_TO_FIRST_USAGE = 100  # a bottleneck should not have to wait for a checkpoint


class LoopCallback:
    """The engine's own hooks into the loop. Every rank calls each, at the same steps, in the callbacks' order."""

    def setup(self, run: "TrainingRun") -> None:
        """Called before a checkpoint is loaded. A run that ran out of memory begins again here."""

    def on_train_start(self, run: "TrainingRun") -> None:
        """Called once every rank has its first weights, and `run.state` says where training goes on from."""

    def on_step_end(self, run: "TrainingRun", result: StepResult) -> None:
        """Called once for each step, in order.

        On a GPU a result arrives one step late, so the model may be a step ahead of it. The gradients may not have been
        divided by their count, since a fused optimizer does that inside its kernel.
        """

    def on_evaluation_end(self, run: "TrainingRun", metrics: dict[str, float]) -> None:
        """Called with validation metrics that all ranks share. To stop, update `stopped_because` on every rank."""

    def on_checkpoint(self, run: "TrainingRun") -> None:
        """Called when a checkpoint is due. The model is at `run.state.step`."""

    def on_test_start(self, run: "TrainingRun") -> None:
        """Called after the last step, if a test split or the task's callbacks need the model that is kept."""

    def on_train_end(self, run: "TrainingRun") -> None:
        """Called when the run has completed or stopped early. What must happen at any end belongs on `run.stack`."""

    def state_dict(self) -> dict[str, Any]:
        """The tensors and plain values that a resume needs. Rank 0's are saved, and every rank loads them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called between `setup` and `on_train_start`, if the checkpoint has a state for this class."""


@dataclass
class TrainingRun:
    """One rank's view of a run in progress, which the loop and its callbacks share."""

    config: Config
    plan: Plan
    schedule: Schedule
    world: World
    module: TrainModule
    driver: DriverLink
    callbacks: Sequence[LoopCallback]
    stack: ExitStack
    """Closed when the run ends, in whichever way."""
    state: State = field(default_factory=State)
    """Its step and seconds are brought up to date only for an evaluation or a checkpoint."""
    checkpoint: Checkpoint | None = None
    """The one to start from. A callback's `setup` sets it, along with `state`."""
    workers: list[WorkerInfo] = field(default_factory=list)
    folder: RunFolder | None = None
    metrics_file: MetricsFile | None = None
    """Only rank 0 has these three, and the last two only with a `Checkpointer`."""

    def start(self) -> None:
        """Set the callbacks up, and load the weights and state to start from."""
        for callback in self.callbacks:
            callback.setup(self)
        if checkpoint := self.checkpoint:
            stored = retry_io(f"resume in {self.config.output}", lambda: self.module.load_checkpoint(checkpoint))
            for callback in self.callbacks:
                if state := stored.get("callbacks", {}).get(type(callback).__qualname__):
                    callback.load_state_dict(state)
        else:
            self.module.load_initial_weights()
        self.module.start(self.state.step)
        self.workers = self.world.gather(self.world.worker)  # so nothing is written until all have loaded
        for callback in self.callbacks:
            callback.on_train_start(self)
        self.report_notices()

    @property
    def best_step(self) -> int | None:
        """The step of the best evaluation so far. None if there was none, or if the run keeps its last model."""
        best = self.state.best if self.config.evaluation.keep == "best" else None
        return evaluation_step(best) if best else None

    def update(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)

    def log(self, text: str) -> None:
        """Show the user a message, once for all ranks."""
        if self.world.is_rank_zero:
            self.driver.report(Note(text))

    def report_notices(self) -> None:
        while waiting := self.module.notices.waiting:
            notice = waiting.pop(0)
            if self.world.is_rank_zero:
                self.driver.report(notice)

    def result(self, status: Status, reason: str) -> Result:
        result = result_of(status, reason, self.state, self.plan, self.config.output)
        return replace(result, kept=self.config.evaluation.keep)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A pause in training that may take any time, in which all ranks have the same model to save."""
        self.module.stopwatch.lap("compute")
        with self.world.heartbeat.phase("saving"):
            self.module.check_replicas()
            self.report_notices()
            with self.module.as_evaluated():
                yield
            self.report_notices()
            self.world.barrier()  # or the others would put their wait for rank 0 down to the next step
        self.module.stopwatch.lap("saving")


class EarlyStopping(LoopCallback):
    """Keeps track of the best evaluation, and stops the run at its target or when its patience has run out."""

    def on_evaluation_end(self, run: TrainingRun, metrics: dict[str, float]) -> None:
        run.state = after_evaluation(run.state, metrics, run.config.evaluation)


def with_step(step: int, metrics: dict[str, float]) -> Metrics:
    return {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def after_evaluation(state: State, metrics: dict[str, float], config: EvaluationConfig) -> State:
    """The state that follows an evaluation. A value that is not finite only counts as no better."""
    if config.monitor not in metrics:  # its set has an interval of its own
        return replace(state, latest=with_step(state.step, metrics))
    value = metrics[config.monitor]

    def beats(other: float | None, margin: float = 0.0) -> bool:
        return math.isfinite(value) and (other is None or config.sign * (other - value) > margin)

    state, stopping = replace(state, latest=with_step(state.step, metrics)), config.early_stopping
    # The best model is the best seen, also where its lead is too small to renew the patience.
    if beats(state.best[config.monitor] if state.best else None):
        state = replace(state, best=state.latest)
    if beats(state.value_to_beat, stopping.min_delta if stopping else 0.0):
        state = replace(state, value_to_beat=value, bad_evaluations=0)
    else:
        state = replace(state, bad_evaluations=state.bad_evaluations + 1)

    if stopping is None:
        return state
    if stopping.target is not None and (value == stopping.target or beats(stopping.target)):
        return replace(state, stopped_because=f"{config.monitor} reached the target of {stopping.target:g}")
    if stopping.patience is not None and state.bad_evaluations >= stopping.patience:
        times = "an evaluation" if stopping.patience == 1 else f"{stopping.patience} evaluations in a row"
        return replace(state, stopped_because=f"{config.monitor} did not improve in {times}")
    return state


class SpeedMonitor(LoopCallback):
    """Reports where the time and memory of all ranks went, and puts that in rank 0's state."""

    def on_train_start(self, run: TrainingRun) -> None:
        self._resumed = run.state

    def on_step_end(self, run: TrainingRun, result: StepResult) -> None:
        if result.step == self._resumed.step + _STEPS_TO_FIRST_USAGE:
            self._report(run, result.step)

    def on_checkpoint(self, run: TrainingRun) -> None:
        if usage := self._report(run, run.state.step):
            run.update(usage=asdict(usage))

    on_train_end = on_checkpoint

    def _report(self, run: TrainingRun, step: int) -> Usage | None:
        module, resumed, examples_after = run.module, self._resumed, run.schedule.batching.examples_after
        if not (ranks := run.world.gather(rank_usage(run.world, module.stopwatch, module.micro_batches.taken))):
            return None
        examples = max(examples_after(step) - examples_after(resumed.step + 1), 0)
        earlier = Usage(**resumed.usage) if resumed.usage else None
        run.driver.report(usage := usage_of(ranks, examples, module.flops_per_example, earlier))
        return usage


class NoiseScaleMonitor(LoopCallback):
    """Keeps the moving averages of the gradient noise scale in the state."""

    def on_step_end(self, run: TrainingRun, result: StepResult) -> None:
        if result.noise:
            noise = Noise(run.state.noise_variance, run.state.noise_signal).followed_by(result.noise)
            run.update(noise_variance=noise.variance, noise_signal=noise.signal)


class PlatformRecord(LoopCallback):
    """In a reproducible run, keeps in the state which torch and devices have computed it."""

    def on_train_start(self, run: TrainingRun) -> None:
        if not run.config.training.reproducible:
            return
        now, *others = dict.fromkeys(run.world.all_gather_object(platform_of(run.world.device)))
        if others:
            cause = f"some workers have {now}, and others {others[0]}"
            raise not_reproducible(cause, "Keep the run to one kind of machine")
        if run.state.platform not in (None, now):
            caveat = (
                f"Up to step {run.state.step:,} this run was computed by {run.state.platform}, and then by {now}. That "
                "may round otherwise, so an unbroken run may differ."
            )
            run.module.notices.warn(caveat)
            run.update(caveat=caveat)
        run.update(platform=now)


class UnsavedState(LoopCallback):
    """Warns on a resume of what the task had changed by the checkpoint, and that no checkpoint holds."""

    def setup(self, run: TrainingRun) -> None:
        self._run = run
        self._at_first: task_state.Fingerprints = {}
        self._when_saved: task_state.Fingerprints = {}
        self._has_stepped = False

    def on_train_start(self, run: TrainingRun) -> None:
        self._at_first = now = self._now()
        if lost := [path for path, value in self._when_saved.items() if now.get(path) != value]:
            names = abbreviated_list(task_state.outermost(lost))
            run.module.notices.warn(
                f"A checkpoint does not hold {names}, which had changed by step "
                f"{run.state.step:,}, and is now reset. If training reads it, this resume is not exact. Keep it "
                "in a buffer of the model, or in a callback's state_dict()."
            )
            if run.state.platform:
                run.update(
                    caveat=f"The resume after step {run.state.step:,} lost {names}, so an unbroken run may differ."
                )

    def on_step_end(self, run: TrainingRun, result: StepResult) -> None:
        if not self._has_stepped:  # some state is first made in a step
            self._has_stepped, self._at_first = True, self._now() | self._at_first

    def state_dict(self) -> dict[str, Any]:
        now = self._now()
        changed = task_state.changed(self._at_first, now)
        new = [path for path in now.keys() - self._at_first.keys() if not task_state.may_be_a_cache(path, now[path])]
        return {path: now[path] for path in [*changed, *sorted(new)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._when_saved = state

    def _now(self) -> task_state.Fingerprints:
        run, module = self._run, self._run.module
        is_needed = run.world.is_rank_zero and not run.config.task.is_built_in
        return task_state.fingerprints(module.task, module.model, module.hooks.callbacks) if is_needed else {}


class MetricsLogger(LoopCallback):
    """On rank 0, writes `metrics.jsonl` and the logged images and text, and tells the driver how training goes."""

    def on_train_start(self, run: TrainingRun) -> None:
        if run.world.is_rank_zero:
            run.driver.report(Started(run.workers, run.world.group, run.state, list(stored_buffers(run.module.model))))
        self._start = time.monotonic() - run.state.seconds
        self._throughput = Throughput(run.schedule.batching.examples_after(run.state.step))
        self._last_report: float | None = None
        self._tokens_per_second: float | None = None
        self._noise_scale: float | None = None
        if (folder := run.folder) is not None:
            self._media = retry_io(f"resume in {folder.path}", lambda: MediaWriter(folder, run.state.step), run.log)

    def on_step_end(self, run: TrainingRun, result: StepResult) -> None:
        if run.metrics_file is None:
            return
        self._throughput.note_step()
        self._write_media(run)
        step, now = result.step, time.monotonic()
        is_logged = run.schedule.logs_at(step) or result.noise is not None
        if not is_logged and self._last_report is not None and now - self._last_report <= _PROGRESS_SECONDS:
            return
        self._last_report, tokens = now, run.plan.tokens_per_example
        lr = result.lr
        size = run.schedule.batching.size_at(step) if run.plan.stages else None
        if is_logged:
            row = self._position(run, step) | {"lr": lr, "train_loss": result.loss}
            if size:
                row["global_batch_size"] = size
            if tokens:
                self._tokens_per_second = self._throughput.examples_per_second(int(row["examples"])) * tokens
                row["tokens_per_second"] = self._tokens_per_second
            if result.noise:
                row["noise_scale"] = self._noise_scale = Noise(run.state.noise_variance, run.state.noise_signal).scale
                if tokens:
                    row["noise_scale_tokens"] = self._noise_scale * tokens
            run.metrics_file.append(row | dict(sorted(result.metrics.items())))
        run.driver.report(Stepped(step, lr, result.loss, is_logged, self._tokens_per_second, size, self._noise_scale))

    def on_evaluation_end(self, run: TrainingRun, metrics: dict[str, float]) -> None:
        self._write_media(run)
        if run.metrics_file is not None:
            run.metrics_file.append(self._position(run, run.state.step) | metrics)
            run.driver.report(Evaluated(run.state, metrics))
        self._throughput.note_pause()

    def on_checkpoint(self, run: TrainingRun) -> None:
        self._write_media(run)
        self._throughput.note_pause()

    def on_train_end(self, run: TrainingRun) -> None:
        self._write_media(run)

    def _write_media(self, run: TrainingRun) -> None:
        while run.module.media and run.folder:
            write = partial(self._media.write, *run.module.media.pop(0))
            retry_io(f"write images and text to {run.folder.path}", write, run.log)

    def _position(self, run: TrainingRun, step: int) -> dict[str, float]:
        examples, tokens = run.schedule.batching.examples_after(step), run.plan.tokens_per_example
        position = {"step": step, "examples": examples} | ({"tokens": examples * tokens} if tokens else {})
        return position | {"seconds": round(time.monotonic() - self._start, 3)}


class Profiler(LoopCallback):
    """Traces a few of rank 0's steps with torch's profiler, for `run --profile`."""

    def on_train_start(self, run: TrainingRun) -> None:
        self._tracer = None
        if run.folder and (steps_left := run.plan.total_steps - run.state.step):
            self._tracer = run.stack.enter_context(tracer(run.folder.trace, steps_left, run.log))

    def on_step_end(self, run: TrainingRun, result: StepResult) -> None:
        if self._tracer is not None:
            run.module.stopwatch.lap("compute")
            self._tracer.step()
            run.module.stopwatch.lap("saving")  # or writing the trace would pass for a slow rank

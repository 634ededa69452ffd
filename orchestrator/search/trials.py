"""One rank's part in a trial, whether in a Tune actor, a Ray Train worker or the driver's own process."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from statistics import median

from orchestrator.config.schema import Config
from orchestrator.engine.callbacks import LoopCallback, TrainingRun
from orchestrator.engine.checkpointing import Checkpointer
from orchestrator.engine.distributed import World
from orchestrator.engine.entry import default_callbacks, train
from orchestrator.engine.memory import release_memory
from orchestrator.engine.step_stats import StepResult
from orchestrator.errors import InputError
from orchestrator.events import Event, Replanned, Warned
from orchestrator.formatting import counted
from orchestrator.launch.job import Job
from orchestrator.launch.worker_setup import load_job_task
from orchestrator.planning.memory import TooLarge
from orchestrator.planning.schedule import Schedule
from orchestrator.search.trial_spec import Probe, Trial
from orchestrator.signals import StopSignals
from orchestrator.storage.retry import retry_io
from orchestrator.store.checkpoints import open_checkpoint
from orchestrator.store.records import Plan, State
from orchestrator.store.run_folder import RunFolder, read_metrics
from orchestrator.store.trials import TRIAL_STATUS_OF_RUN, TrialOutcome, TrialStatus
from orchestrator.tasks.loading import LoadedTask, task_identity

Pruner = Callable[[int, float, float | None], bool]
"""Given a trial's number, the fraction of it that is done and its value, says whether it should stop."""

_COLD_STEPS = 3  # allocating, compiling and DDP's rebuilding of its buckets
_PRUNED = "the search pruned it"


class TrialRunner:
    """Runs trials in turn. It keeps the last task loaded, so that a reused process reads its data once."""

    def __init__(self, signals: StopSignals | None = None) -> None:
        self._signals = signals
        self._loaded: tuple[object, LoadedTask] | None = None

    def run(self, trial: Trial, world: World, pruner: Pruner | None) -> TrialOutcome:
        driver = _TrialLink(trial.job.plan, trial.deadline, self._signals)
        if driver.stop_requested():
            return TrialOutcome("stopped")
        try:
            if trial.probe is not None:
                outcome = _run_probe(self._task(trial.job), trial.job, trial.probe, world, driver)
            else:
                outcome = _run_whole(self._task(trial.job), trial, pruner, world, driver)
            return replace(outcome, warnings=driver.warnings)
        except TooLarge as error:
            advice = f"A trial has {counted(world.size, 'worker')}, which tune.trial_workers sets."
            raise InputError(f"{advice} {error}", key="tune.trial_workers") from None
        finally:
            if world.device.type == "cuda":
                release_memory()

    def _task(self, job: Job) -> LoadedTask:
        identity = task_identity(job.config)
        if self._loaded is None or self._loaded[0] != identity:
            self._loaded = None  # first, or two datasets would be in memory
            self._loaded = identity, load_job_task(job)
        return self._loaded[1].for_another_run(job.config)


@dataclass
class _TrialLink:
    """A trial's `DriverLink`, which shows nothing and keeps only the newest plan and the warnings."""

    plan: Plan
    deadline: float
    signals: StopSignals | None
    warnings: list[str] = field(default_factory=list)

    def report(self, event: Event) -> None:
        if isinstance(event, Replanned):
            self.plan = event.plan
        elif isinstance(event, Warned):
            self.warnings.append(event.text)

    def stop_requested(self) -> bool:
        return time.time() > self.deadline or bool(self.signals and self.signals.received)


def _run_whole(task: LoadedTask, trial: Trial, pruner: Pruner | None, world: World, driver: _TrialLink) -> TrialOutcome:
    job, folder, pruning = trial.job, RunFolder(trial.job.output), _Pruning(trial.number, pruner)
    parts = _ValidationParts(trial.validation_parts)
    result = train(task, job.config, job.plan, world, driver, default_callbacks(job.output, extra=[pruning, parts]))
    rows, monitor = [], job.config.evaluation.monitor
    if world.is_rank_zero:
        retry_io(f"write {folder.plan}", lambda: folder.write_plan(driver.plan))  # its batches may have shrunk
        folder.write_result(folder.with_checksum(result))
        rows = retry_io(f"read {folder.metrics}", lambda: read_metrics(folder.metrics))
    return TrialOutcome(
        status="pruned" if pruning.has_pruned else TRIAL_STATUS_OF_RUN.get(result.status, "completed"),
        steps=result.steps,
        examples=result.examples,
        training_seconds=result.seconds,
        curve=[(row["step"], row[monitor]) for row in rows if monitor in row],
        parts=parts.values,
        keeps_last=job.config.evaluation.keep == "last",
    )


class _ValidationParts(LoopCallback):
    """Scores the model that a run keeps on parts of the validation split, whose scatter tells that split's noise."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.values: list[float | None] = []

    def on_train_end(self, run: TrainingRun) -> None:
        if self._count:
            with run.module.as_evaluated():
                next(one for one in run.callbacks if isinstance(one, Checkpointer)).load_best(run)
                values = run.module.evaluate_parts(self._count)
            self.values = [value if math.isfinite(value) else None for value in values]


class _Pruning(LoopCallback):
    """Stops a trial at an evaluation, if the search's pruner says so."""

    def __init__(self, number: int, pruner: Pruner | None) -> None:
        self._number, self._pruner = number, pruner

    def on_train_start(self, run: TrainingRun) -> None:
        self.has_pruned = run.state.stopped_because == _PRUNED  # a stored checkpoint has only the reason's text

    def on_evaluation_end(self, run: TrainingRun, metrics: dict[str, float]) -> None:
        if self._pruner is None or run.config.evaluation.monitor not in metrics:
            return
        fraction_done, value = run.state.step / run.plan.total_steps, metrics[run.config.evaluation.monitor]
        prunes = run.world.is_rank_zero and self._pruner(self._number, fraction_done, value)
        if run.world.broadcast_object(prunes) and not run.state.stopped_because:
            self.has_pruned = True
            run.update(stopped_because=_PRUNED)


def _run_probe(task: LoadedTask, job: Job, probe: Probe, world: World, driver: _TrialLink) -> TrialOutcome:
    """Run the usual loop, with evaluations of the probe's own and nothing written."""
    plan, recorder = replace(job.plan, validation_examples=probe.validation_examples, test_examples=0), _Recorder(probe)
    task = task.with_validation_subset(probe.validation_examples)
    result = train(task, job.config, plan, world, driver, [recorder], partial(_ProbeSchedule, probe))

    ends = recorder.step_ends[_COLD_STEPS - 1 : -1]  # on a GPU, the last two are read together
    steps, sign = result.steps + (result.status == "failed"), job.config.evaluation.sign
    return TrialOutcome(
        status=recorder.verdict or TRIAL_STATUS_OF_RUN.get(result.status, "completed"),
        steps=steps - probe.first_step,
        examples=plan.batching.examples_after(steps) - plan.batching.examples_after(probe.first_step),
        training_seconds=result.seconds,
        curve=[(step, sign * value if math.isfinite(value) else None) for step, value in recorder.curve],
        step_seconds=median(after - before for before, after in pairwise(ends)) if len(ends) > 1 else None,
    )


class _ProbeSchedule(Schedule):
    follows_scheduler = False  # as the config's schedule is constant in a probe

    def __init__(self, probe: Probe, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        self._probe, evaluation = probe, config.evaluation
        self._not_monitored = [
            name for name in evaluation.intervals if not evaluation.monitor.startswith(f"val_{name}_")
        ]

    def evaluates_at(self, step: int) -> bool:
        return step - self._probe.first_step in self._probe.evaluations

    def sets_left_out(self, step: int) -> list[str]:
        return self._not_monitored


class _Recorder(LoopCallback):
    """A probe's only callback: records its curve or the times of its steps, and stops it at its verdict."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def setup(self, run: TrainingRun) -> None:
        self.curve: list[tuple[int, float]] = []
        self.step_ends: list[float] = []
        self.verdict: TrialStatus | None = None
        if path := self._probe.checkpoint:
            run.checkpoint = replace(open_checkpoint(path, checks_files=False), state=State())
        run.update(step=self._probe.first_step)

    def on_step_end(self, run: TrainingRun, result: StepResult) -> None:
        if not self._probe.evaluations:
            self.step_ends.append(time.perf_counter())

    def on_evaluation_end(self, run: TrainingRun, metrics: dict[str, float]) -> None:
        value = metrics[run.config.evaluation.monitor] * run.config.evaluation.sign
        self.curve.append((run.state.step - self._probe.first_step, value if math.isfinite(value) else math.inf))
        self.verdict = self._probe.verdict(self.curve)
        run.update(stopped_because=run.state.stopped_because or self.verdict)

"""One rank's part in a trial, whether in a Tune actor, a Ray Train worker or the driver's own process.

A run that only measures: the usual loop, with evaluations of its own and nothing written.
"""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import median

import torch

from orchestrator.config.schema import Config
from orchestrator.engine.distributed import DriverLink, World
from orchestrator.engine.journal import Journal
from orchestrator.engine.loop import fit
from orchestrator.engine.memory import fitted_to_memory
from orchestrator.engine.step_stats import Outcome
from orchestrator.engine.stopping import scored
from orchestrator.events import Event
from orchestrator.launch.ray_backend.messages import Job, Trial
from orchestrator.launch.worker_setup import load_job_task
from orchestrator.planning.probes import Probe
from orchestrator.planning.schedule import Schedule
from orchestrator.storage.retry import retry_io
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.records import Plan, State
from orchestrator.store.run_folder import RunFolder, read_metrics
from orchestrator.store.trials import TRIAL_STATUS_OF_RUN, TrialOutcome, TrialStatus
from orchestrator.tasks.loading import LoadedTask, task_identity

_COLD_STEPS = 3  # allocating, compiling and DDP's rebuilding of its buckets

Pruner = Callable[[int, float, float | None], bool]
"""Given a trial's number, the share of it that is done and its value, whether it should stop."""

_PRUNED = "the search pruned it"


def measure(task: LoadedTask, config: Config, plan: Plan, probe: Probe, world: World, host: DriverLink) -> TrialOutcome:
    curve: list[tuple[int, float]] = []
    step_ends: list[float] = []
    sign = -1 if config.evaluation.maximises else 1
    verdict: TrialStatus | None = None

    class ProbeTimetable(Schedule):
        def evaluates_at(self, step: int) -> bool:
            return step - probe.first_step in probe.evaluations

    class ProbeJournal(Journal):
        def resume(self) -> State:
            self._replica.begin(Checkpoint(probe.checkpoint, State()) if probe.checkpoint else None)
            return State(step=probe.first_step)

        def stepped(self, outcome: Outcome) -> None:
            if not probe.evaluations:
                step_ends.append(time.perf_counter())

        def evaluated(self, state: State, measured: dict[str, float]) -> None:
            pass

        def save(self, state: State) -> None:
            pass

        def with_usage(self, state: State) -> State:
            return state

    def score(state: State, measured: dict[str, float]) -> State:
        nonlocal verdict
        value = sign * measured[config.evaluation.monitor]
        curve.append((state.step - probe.first_step, value if math.isfinite(value) else math.inf))
        verdict = probe.verdict(curve)
        return replace(state, stopped_because=state.stopped_because or verdict)

    plan = replace(plan, validation_examples=probe.validation_examples, test_examples=0)
    task = task.with_validation_cut_to(probe.validation_examples)
    result = fit(task, config, plan, world, host, ProbeTimetable, ProbeJournal, score)

    ends = step_ends[_COLD_STEPS - 1 : -1]  # on a GPU, the last two are read together
    steps = result.steps + (result.status == "failed")
    return TrialOutcome(
        status=verdict or TRIAL_STATUS_OF_RUN.get(result.status, "completed"),
        steps=steps - probe.first_step,
        examples=plan.batching.examples_after(steps) - plan.batching.examples_after(probe.first_step),
        training_seconds=result.seconds,
        curve=[(step, sign * value if math.isfinite(value) else None) for step, value in curve],
        step_seconds=median(after - before for before, after in pairwise(ends)) if len(ends) > 1 else None,
    )


@dataclass(frozen=True)
class _QuietHost:
    deadline: float
    is_interrupted: Callable[[], bool]

    def report(self, event: Event) -> None:
        pass

    def stop_requested(self) -> bool:
        return time.time() > self.deadline or self.is_interrupted()


class TrialRunner:
    """Keeps the last task open, so that a reused process imports it and reads its data once."""

    def __init__(self) -> None:
        self._opened: tuple[object, LoadedTask] | None = None

    def run(
        self, trial: Trial, world: World, prunes: Pruner, is_interrupted: Callable[[], bool] = bool
    ) -> TrialOutcome:
        job, host = trial.job, _QuietHost(trial.deadline, is_interrupted)
        if host.stop_requested():
            return TrialOutcome("stopped")
        try:
            plan = fitted_to_memory(self._task(job), job.config, job.plan, world)
            if trial.probe is not None:
                return measure(self._task(job), job.config, plan, trial.probe, world, host)
            return self._run_whole(replace(trial, job=replace(job, plan=plan)), world, prunes, host)
        finally:
            if world.device.type == "cuda":
                gc.collect()
                torch.cuda.empty_cache()

    def _task(self, job: Job) -> LoadedTask:
        identity = task_identity(job.config)
        if self._opened is None or self._opened[0] != identity:
            self._opened = None  # first, or two datasets would be in memory
            self._opened = identity, load_job_task(job)
        return self._opened[1].for_another_run(job.config)

    def _run_whole(self, trial: Trial, world: World, prunes: Pruner, host: _QuietHost) -> TrialOutcome:
        config, plan, monitor = trial.job.config, trial.job.plan, trial.job.config.evaluation.monitor

        def score(state: State, measured: dict[str, float]) -> State:
            state = scored(state, measured, config.evaluation)
            is_pruned = world.is_rank_zero and prunes(trial.number, state.step / plan.total_steps, measured[monitor])
            return replace(
                state, stopped_because=state.stopped_because or (_PRUNED if world.broadcast_object(is_pruned) else None)
            )

        folder = RunFolder(trial.job.output)
        journal = partial(Journal, fence=trial.job.fence)
        result = fit(self._task(trial.job), config, plan, world, host, journal_class=journal, score=score)
        if world.is_rank_zero:
            folder.write_result(result)
        rows = retry_io(f"read {folder.metrics}", lambda: read_metrics(folder.metrics)) if world.is_rank_zero else []
        return TrialOutcome(
            status="pruned" if result.reason == _PRUNED else TRIAL_STATUS_OF_RUN.get(result.status, "completed"),
            steps=result.steps,
            examples=result.examples,
            training_seconds=result.seconds,
            curve=[(row["step"], row[monitor]) for row in rows if monitor in row],
        )

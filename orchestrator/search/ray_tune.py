"""Running a search's trials on Ray Tune, side by side in processes that are reused.

Tune ends an idle process, so one that waited for the next round would pay for its imports again. Instead
Tune always has trials running, and each asks a `TrialQueue` what it is to try.
"""

import asyncio
import functools
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import tune

from orchestrator.compat import import_compiler
from orchestrator.engine.distributed import World
from orchestrator.engine.entry import OutOfMemory
from orchestrator.engine.heartbeat import Heartbeat
from orchestrator.errors import Failure, TrainingError
from orchestrator.events import Note
from orchestrator.launch.failures import describe_failure, is_lost_peer
from orchestrator.launch.ray_backend.device import claim_device
from orchestrator.launch.ray_backend.process_group import join_world
from orchestrator.launch.ray_backend.restart_policy import NoRoom
from orchestrator.launch.ray_backend.trainer import Lost, WorkerResources, interpret_failure, start_here, torch_trainer
from orchestrator.launch.ray_backend.watchdog import LOSS, HeartbeatReport, Watchdog
from orchestrator.launch.ray_backend.worker import sending_heartbeats
from orchestrator.launch.worker_setup import set_up_process
from orchestrator.search.trial_spec import PoolSettings, TimeSteps, Trial, TrialEnded
from orchestrator.search.trials import Pruner, TrialRunner
from orchestrator.store.trials import TrialOutcome

LOST = TrialOutcome("failed", error=LOSS)

_MAX_FAILED_STARTS = 5


class TrialQueue:
    """The actor from which Tune's trials take their work, and to which they report."""

    def __init__(self, search: PoolSettings) -> None:
        self._asha = search.asha()
        self._waiting: asyncio.Queue[Trial | None] = asyncio.Queue()
        self._ended: asyncio.Queue[TrialEnded] = asyncio.Queue()
        self._watchdogs: dict[int, Watchdog] = {}
        self._running: dict[str, tuple[Trial, float]] = {}
        self._groups: dict[int, Any] = {}
        self._retried: set[int] = set()
        self._takers: dict[str, asyncio.Task[Trial | None]] = {}

    async def offer(self, trial: Trial | None) -> None:
        """Add a trial, or with None end the search."""
        self._waiting.put_nowait(trial)

    async def take_trial(self, taker: str) -> Trial | None:
        self._takers[taker] = asyncio.create_task(self._waiting.get())
        trial = await self._takers[taker]
        if trial is None:
            self._waiting.put_nowait(None)
        else:
            self._running[taker] = trial, time.monotonic()
            await self.watch(trial)
        return trial

    async def watch(self, trial: Trial) -> None:
        self._watchdogs[trial.number] = Watchdog(trial.job.config.resources.hang_seconds, time.monotonic())

    async def forget(self, number: int) -> None:
        self._watchdogs.pop(number, None)

    async def hear(self, number: int, report: HeartbeatReport) -> None:
        if watchdog := self._watchdogs.get(number):
            watchdog.hear(report, time.monotonic())

    async def note_group(self, number: int, placement_group: Any) -> None:
        self._groups[number] = placement_group

    async def prunes(self, number: int, fraction_done: float, value: float | None) -> bool:
        return self._asha is not None and self._asha.prunes(number, fraction_done, value)

    async def end(self, taker: str, ending: TrialOutcome) -> bool:
        """End the taker's trial, and return whether it had one. One whose process was lost gets one more try."""
        if taker in self._takers:
            self._takers.pop(taker).cancel()  # one that died while waiting must be given nothing
        if taker not in self._running:
            return False
        trial, began = self._running.pop(taker)
        await self.forget(trial.number)
        if (group := self._groups.pop(trial.number, None)) and ending == LOST:
            ray.util.remove_placement_group(group)  # a TorchTrainer that was killed leaves it behind
        if ending == LOST and trial.job.config.resources.max_failures and trial.number not in self._retried:
            self._retried.add(trial.number)
            self._waiting.put_nowait(trial)
        else:
            self._ended.put_nowait(TrialEnded(trial.number, replace(ending, seconds=time.monotonic() - began)))
        return True

    async def take_news(self) -> TrialEnded | Note:
        """The next trial to end or to stall. One that stalls goes on, as it may only be slow."""
        while True:
            for number, watchdog in self._watchdogs.items():
                if stall := watchdog.stall(time.monotonic()):
                    return Note(f"Trial {number}: {stall}")
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    return await self._ended.get()


def serve_one(search: PoolSettings, needs: WorkerResources, queue: Any) -> None:
    """What each of Tune's trials runs: one of ours on its own device, or the TorchTrainer of one that needs more."""
    runner, taker = _warm_runner(search.trial_workers), tune.get_context().get_trial_id()
    trial: Trial | None = ray.get(queue.take_trial.remote(taker))
    if trial is None:
        return
    if search.trial_workers > 1:
        (ending,) = train_together([trial], search, needs, queue)
    else:
        heartbeat = Heartbeat()
        try:
            with _watched(trial, 0, heartbeat, queue):
                set_up_process(trial.job, sharing=search.slots)
                world = World(0, 1, *claim_device(trial.job.plan.device), heartbeat=heartbeat)
                ending = runner.run(trial, world, _pruner(queue))
        except (Exception, SystemExit) as error:
            ending = TrialOutcome.of_failure(describe_failure(error, 0, heartbeat))
            if "CUDA error" in str(error):  # this process can use its GPU no more, and Tune replaces one that raises
                ray.get(queue.end.remote(taker, ending))
                raise
    ray.get(queue.end.remote(taker, ending))


def _watched(trial: Trial, rank: int, heartbeat: Heartbeat, queue: Any) -> AbstractContextManager[None]:
    send = functools.partial(queue.hear.remote, trial.number)
    return sending_heartbeats(rank, heartbeat, send, trial.job.config.resources.hang_seconds)


@functools.cache
def _warm_runner(trial_workers: int) -> TrialRunner:
    if trial_workers == 1:
        import_compiler()
    return TrialRunner()


class _Replan(Exception):
    """A group's trial ran out of memory. The arguments are its index, and the plan for a new group."""


def train_together(trials: list[Trial], search: PoolSettings, needs: WorkerResources, queue: Any) -> list[TrialOutcome]:
    """Run the trials in turn on one group of workers, which has ended by the time this returns."""
    job = trials[0].job
    sharing = job.plan.workers * (search.slots if len(trials) == 1 else 1)

    def work() -> list[TrialOutcome]:
        outcomes: list[TrialOutcome] = []
        rank, heartbeat = ray.train.get_context().get_world_rank(), Heartbeat()
        try:
            queue.note_group.remote(trials[0].number, ray.util.get_current_placement_group())
            with _watched(trials[0], rank, heartbeat, queue):
                set_up_process(job, sharing)
                world, runner = join_world(job.plan.device, heartbeat, job.config.resources.hang_seconds), TrialRunner()
                for trial in trials:
                    outcomes.append(runner.run(trial, world, _pruner(queue)))
            return outcomes
        except OutOfMemory as error:
            raise _Replan(len(outcomes), error.plan) from None
        except (Exception, SystemExit) as error:
            if is_lost_peer(error):
                raise
            raise describe_failure(error, rank, heartbeat) from None

    try:
        storage = Path(ray.get_runtime_context().get_temp_dir(), "trials")  # the driver may be on another node
        endings: list[TrialOutcome] = _fit_once_there_is_room(work, job.plan.workers, needs, storage).return_value
    except ray.train.TrainingFailedError as error:
        causes = list(getattr(error, "worker_failures", {}).values())
        if replan := next((cause for cause in causes if isinstance(cause, _Replan)), None):
            index, plan = replan.args
            smaller = replace(trials[index], job=replace(trials[index].job, plan=plan))
            return train_together([*trials[:index], smaller, *trials[index + 1 :]], search, needs, queue)
        failure = next((cause for cause in causes if isinstance(cause, Failure)), None)
        if not causes and isinstance(lost := interpret_failure(error, job.plan.workers), Lost):
            failure = TrainingError(f"The workers cannot start: {lost.cause}")
        return [TrialOutcome.of_failure(failure) if failure else LOST] * len(trials)
    return endings


def _fit_once_there_is_room(work: Callable[[], object], workers: int, needs: WorkerResources, storage: Path) -> Any:
    while True:
        try:
            return torch_trainer(work, workers, needs, storage).fit()
        except ray.train.TrainingFailedError as error:
            if not isinstance(interpret_failure(error, workers), NoRoom):
                raise


def _pruner(queue: Any) -> Pruner:
    return lambda *arguments: bool(ray.get(queue.prunes.remote(*arguments)))


class TuneService(tune.Callback, tune.Stopper):  # type: ignore[misc]
    """The search's end in the Ray process: it answers each `Trial` with its `TrialEnded`."""

    def __init__(
        self, search: PoolSettings, has_private_gpus: bool, storage: Path, send: Callable[[object], None]
    ) -> None:
        self._search, self._use_gpu = search, has_private_gpus or search.on_gpus
        self._storage, self._send = storage, send
        self._queue = start_here(TrialQueue, search)
        self._is_over, self._failed_starts = False, 0
        self._fit: Future[None] | None = None
        threading.Thread(target=self._relay, daemon=True).start()

    def handle(self, message: Trial | TimeSteps) -> None:
        if isinstance(message, Trial):
            self._offer(message)
        else:
            self._time(message.trials)

    def _offer(self, trial: Trial) -> None:
        if self._fit is None:  # on the main thread, Tune would take over SIGINT
            self._fit = ThreadPoolExecutor(1).submit(
                self._run_tune, WorkerResources.of(trial.job.config.resources, self._use_gpu)
            )
        self._queue.offer.remote(trial)

    def _time(self, trials: list[Trial]) -> None:
        """End the search, which frees its devices, and run these in turn with the machine to themselves."""
        self._is_over = True
        self._queue.offer.remote(None)
        if self._fit:
            self._fit.result()
        needs = WorkerResources.of(trials[0].job.config.resources, self._use_gpu)
        self._queue.watch.remote(trials[0])
        outcomes = train_together(trials, self._search, needs, self._queue)
        self._queue.forget.remote(trials[0].number)
        self._send(outcomes)

    def _run_tune(self, needs: WorkerResources) -> None:
        search, queue, storage = self._search, self._queue, self._storage
        # A trial that waits for workers of its own must hold nothing that they need, or they would never start.
        held = dict(needs.resources) if search.trial_workers == 1 else {"memory": 1}
        try:
            tune.Tuner(
                tune.with_resources(lambda _: serve_one(search, needs, queue), tune.PlacementGroupFactory([held])),
                tune_config=tune.TuneConfig(num_samples=-1, max_concurrent_trials=search.slots, reuse_actors=True),
                run_config=tune.RunConfig(
                    name="tune",
                    storage_path=str(storage),
                    verbose=0,
                    stop=self,
                    callbacks=[self],
                ),
            ).fit()
        except Exception as error:
            traceback.print_exception(error)
            self._send(TrainingError(f"Ray Tune failed: {error}"))

    def _relay(self) -> None:
        while True:
            self._send(ray.get(self._queue.take_news.remote()))

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        had_work = ray.get(self._queue.end.remote(trial.trial_id, LOST))
        self._failed_starts = 0 if had_work else self._failed_starts + 1
        if self._failed_starts == _MAX_FAILED_STARTS + self._search.slots:
            self._send(TrainingError(f"The trials' processes cannot start: {trial.get_error()}"))

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._is_over

    def __reduce__(self) -> tuple[Any, ...]:
        # Tune pickles its settings, for a resume of its own that is never used.
        return tune.Callback, ()

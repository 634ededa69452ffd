"""Seeing a job through on Ray Train, with one group of workers after another.

Ray Train's own restarts would neither save before a change of size, nor tell why, nor shrink the micro-batch.

One group of Ray Train workers, from its start until it has a result or must give way to another.
"""

import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from orchestrator.errors import InputError, TrainingError
from orchestrator.events import Note, Replanned, Restarting, Started
from orchestrator.formatting import counted
from orchestrator.launch.job import Job
from orchestrator.launch.ray_backend.cluster import (
    CapacityProbe,
    awaited,
    awaited_by_a_group,
    every,
    forking_environment,
    nodes_given_notice,
)
from orchestrator.launch.ray_backend.messages import Cancelled, Failure
from orchestrator.launch.ray_backend.process import demote_bystanders
from orchestrator.launch.ray_backend.trainer import Lost, NoRoom, WorkerResources, meaning_of, start_here, torch_trainer
from orchestrator.launch.ray_backend.watchdog import LOSS, HeartbeatReport, Watchdog, name_ranks
from orchestrator.launch.ray_backend.worker import Arrived, Finished, Mailbox, OutOfMemory, work
from orchestrator.planning.devices import cluster_address
from orchestrator.planning.plan import resize_plan
from orchestrator.store.records import Result

_POLL_SECONDS = 0.25
_AWAY_SECONDS = 3
_ENDING_SECONDS = 15


Ending = Result | Failure | Cancelled | Restarting | NoRoom

_FAILURES = ("worker lost", "hang")
_COUNTING_SECONDS = 1.5  # for the cluster to hear that the last group's places are free


class Group(ExitStack):
    def __init__(self, job: Job, needs: WorkerResources, storage: Path, hang_seconds: float | None, spare: int) -> None:
        """It would rather have `spare` more workers."""
        super().__init__()
        self.plan = job.plan
        self._resources, self._needs, self._spare = job.config.resources, needs, spare
        self.watchdog = Watchdog(hang_seconds, time.monotonic())
        self._workers: dict[int, Arrived] = {}
        self._has_started = self._was_asked_to_stop = False
        self._scouts: CapacityProbe | None = None
        self._giving_way: Restarting | None = None
        may_fork = job.may_fork and cluster_address(self._resources) is not None
        self._forking = forking_environment(job.plan.workers, needs) if may_fork else None
        self._mailbox = mailbox = start_here(Mailbox, runtime_env=self._forking)
        trainer = torch_trainer(
            lambda: work(job, mailbox, hang_seconds),
            job.plan.workers,
            needs,
            storage,
            waits=not self._resources.is_elastic,
            may_fork=job.may_fork,
        )
        # On the main thread, `fit` would take over SIGINT.
        self._fitting = threading.Thread(target=self._fit, args=(trainer,), daemon=True)
        self._fitting.start()
        self.callback(self._end)

    def watch(self, send: Callable[[object], None], stop: threading.Event) -> Ending:
        """Send its events on until it ends."""
        is_shared = cluster_address(self._resources) is not None
        looks_around, says_why = every(1), every(60, after=10)
        mail, last_look = self._mailbox.take.remote(), time.monotonic()
        while True:
            if stop.is_set() and not self._has_started:
                return Cancelled()
            if stop.is_set():
                self._ask_to_stop()
            if ray.wait([mail], timeout=_POLL_SECONDS)[0]:
                messages, mail = ray.get(mail), self._mailbox.take.remote()
                for message in messages:
                    if ending := self._read(message, send):
                        is_ours = isinstance(ending, Result) and ending.status == "interrupted" and not stop.is_set()
                        return (self._giving_way or ending) if is_ours else ending
            if looks_around():
                away, last_look = time.monotonic() - last_look, time.monotonic()
                self.watchdog.disregard(away if away > _AWAY_SECONDS else 0)
                if hang := self.watchdog.hang(last_look):
                    return Restarting("hang", hang)
                if is_shared and self._has_started and not self._was_asked_to_stop:
                    self._consider_giving_way()
                if (
                    is_shared
                    and not self._workers
                    and says_why()
                    and (why := awaited_by_a_group(self.plan.workers, self._needs))
                ):
                    send(Note(why))

    def _read(self, message: object, send: Callable[[object], None]) -> Ending | None:
        match message:
            case HeartbeatReport():
                self.watchdog.hear(message, time.monotonic())
                return None
            case Arrived(rank):
                self._workers[rank] = message
                return None
            case Finished(rank):
                self.watchdog.forget(rank)
                return None
            case OutOfMemory(rank, plan):
                self.plan = plan
                return Restarting("out of memory", f"{self._named([rank])} ran out of memory.")
            case Result() | InputError() | TrainingError() | NoRoom():
                return message
            case Lost(ranks, cause):
                return self._loss(ranks, cause)
            case Replanned(plan):
                self.plan = plan
            case Started():
                self._has_started = True
                demote_bystanders(os.getpid())
        send(message)
        return None

    def _loss(self, ranks: list[int], cause: str | None) -> Restarting:
        lost = f"{self._named(ranks)} {'were' if len(ranks) > 1 else 'was'} lost"
        return Restarting("worker lost", f"{lost}. {cause or LOSS}\nRay's own account is in ray.log.")

    def _consider_giving_way(self) -> None:
        """Where other workers would be better, have these save and end."""
        leaving = nodes_given_notice()
        if ranks := [rank for rank, worker in sorted(self._workers.items()) if worker.node in leaving]:
            self._giving_way = Restarting("pre-emption", f"{self._named(ranks)} had notice to leave, so the run saved.")
        elif self._spare:
            self._scouts = self._scouts or self.enter_context(closing(CapacityProbe(self._spare, self._needs)))
            if self._scouts.has_settled() and self._scouts.placed:
                more = counted(self._scouts.placed, "more worker")
                self._giving_way = Restarting("more workers", f"The cluster has room for {more}, so the run saved.")
        if self._giving_way:
            self._ask_to_stop()

    def _ask_to_stop(self) -> None:
        if not self._was_asked_to_stop:
            self._was_asked_to_stop = True
            self._mailbox.request_stop.remote()

    def _named(self, ranks: list[int]) -> str:
        return name_ranks({rank: self._workers[rank].host for rank in ranks if rank in self._workers})

    def _fit(self, trainer: Any) -> None:
        arguments = (trainer, self._mailbox, self.plan.workers)
        if self._forking is None:
            return _fit_or_tell_why(*arguments)
        try:  # Ray Train's actors inherit the environment of whoever calls `fit`
            ray.get(start_here(_fit_or_tell_why, *arguments, runtime_env=self._forking, max_retries=0, max_calls=1))
        except ray.exceptions.RayError as error:
            self._mailbox.post.remote([Lost([], str(error))])

    def _end(self) -> None:
        """Ray Train would wait for a worker that is stuck."""
        for worker in self._workers.values():
            ray.kill(worker.actor)
        self._fitting.join(_ENDING_SECONDS)
        if self._fitting.is_alive() and self._workers:
            ray.util.remove_placement_group(next(iter(self._workers.values())).placement_group)
        ray.kill(self._mailbox)


def _fit_or_tell_why(trainer: Any, mailbox: Any, workers: int) -> None:
    try:
        trainer.fit()
    except Exception as error:
        traceback.print_exception(error)
        ray.wait([mailbox.post.remote([meaning_of(error, workers)])])


def train(job: Job, use_gpu: bool, storage: Path, send: Callable[[object], None], stop: threading.Event) -> None:
    """Send the job's events, and then its `Result`, `Failure` or `Cancelled`."""
    resources, most = job.config.resources, job.plan.workers
    needs = WorkerResources.of(resources, use_gpu)
    hang_seconds = resources.hang_timeout.seconds if resources.hang_timeout else None
    is_elastic = resources.is_elastic and cluster_address(resources) is not None
    os.environ.setdefault("RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", "1e9")  # the watchdog decides, by the config
    failures, hung_at = 0, None
    while True:
        workers = _room(resources.min_workers or 1, most, needs, send, stop) if is_elastic else most
        if stop.is_set():
            return send(Cancelled())
        if workers != job.plan.workers:
            job = replace(job, plan=resize_plan(job.config, job.plan, workers))
            send(Replanned(job.plan))

        with Group(job, needs, storage, hang_seconds, spare=most - workers) as group:
            ending: Ending = group.watch(send, stop)
            failures += isinstance(ending, Restarting) and ending.cause in _FAILURES
            if isinstance(ending, Restarting) and failures > resources.max_failures:
                allowance = f"resources.max_failures ({resources.max_failures}) allows no more restarts."
                ending = TrainingError(f"{ending.detail}\n{allowance}")
            if not isinstance(ending, NoRoom):
                send(ending)
        if not isinstance(ending, Restarting | NoRoom):
            return None

        job = replace(job, plan=group.plan)
        if isinstance(ending, Restarting) and ending.cause == "out of memory":
            send(Replanned(job.plan))
        if isinstance(ending, Restarting) and ending.cause == "hang" and hang_seconds:
            if hung_at == group.watchdog.step:
                hang_seconds *= 2
                send(
                    Note(
                        "It hung at the same place before, and may only be slow. The watchdog now waits twice as long."
                    )
                )
            hung_at = group.watchdog.step


def _room(fewest: int, most: int, needs: WorkerResources, send: Callable[[object], None], stop: threading.Event) -> int:
    """As many workers as can start now, once that is enough."""
    says_why = every(60, after=5)
    with closing(CapacityProbe(most, needs)) as scouts:
        while not stop.wait(0.2) and not (scouts.has_settled(_COUNTING_SECONDS) and scouts.placed >= fewest):
            if says_why() and (why := awaited(fewest, needs, held=scouts.placed)):
                send(Note(why))
        return scouts.placed

"""Seeing a job through on Ray Train, with one group of workers after another.

Ray Train's own restarts would neither save before a change of size, nor tell why, nor shrink the micro-batch.
"""

import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing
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
    every,
    forking_environment,
    why_group_waits,
    why_no_room,
)
from orchestrator.launch.ray_backend.compat import draining_nodes
from orchestrator.launch.ray_backend.messages import Cancelled
from orchestrator.launch.ray_backend.process import demote_bystanders
from orchestrator.launch.ray_backend.restart_policy import GroupEnding, NoRoom, RestartState, after_group
from orchestrator.launch.ray_backend.trainer import Lost, WorkerResources, interpret_failure, start_here, torch_trainer
from orchestrator.launch.ray_backend.watchdog import NO_WORKER, HeartbeatReport, Watchdog, describe_loss, name_ranks
from orchestrator.launch.ray_backend.worker import Arrived, Finished, Mailbox, Predecessors, RanOutOfMemory, work
from orchestrator.planning.devices import cluster_address
from orchestrator.planning.plan import resize_plan
from orchestrator.store.records import Result

_POLL_SECONDS = 0.25
_AWAY_SECONDS = 3
_STARTING_SECONDS, _ENDING_SECONDS = 60, 15
_COUNTING_SECONDS = 1.5  # for the cluster to hear that the last group's places are free


class WorkerGroup:
    """One group of Ray Train workers, from its start until it has a result or must give way to another."""

    def __init__(
        self,
        job: Job,
        needs: WorkerResources,
        storage: Path,
        hang_seconds: float | None,
        spare: int,
        predecessors: Predecessors,
    ) -> None:
        """Start the workers. `spare` is how many more the run could use if the cluster grows."""
        self.plan = job.plan
        self._resources, self._needs, self._spare = job.config.resources, needs, spare
        self.watchdog = Watchdog(hang_seconds, time.monotonic())
        self._workers: dict[int, Arrived] = {}
        self._has_started = self._was_asked_to_stop = False
        self._probe: CapacityProbe | None = None
        self._giving_way: Restarting | None = None
        may_fork = job.may_fork and cluster_address(self._resources) is not None
        self._forking = forking_environment(job.plan.workers, needs) if may_fork else None
        self._mailbox = mailbox = start_here(Mailbox, runtime_env=self._forking)
        trainer = torch_trainer(
            lambda: work(job, mailbox, hang_seconds, predecessors), job.plan.workers, needs, storage, job.may_fork
        )
        # On the main thread, `fit` would take over SIGINT.
        self._fitting = threading.Thread(target=self._fit, args=(trainer,), daemon=True)
        self._fitting.start()

    @property
    def processes(self) -> Predecessors:
        return [(worker.node, worker.process) for worker in self._workers.values()]

    def watch(
        self, send: Callable[[object], None], stop: threading.Event, is_overdue: Callable[[], bool]
    ) -> GroupEnding:
        """Pass the group's events on until it ends. `is_overdue` says when to tell that no worker has come."""
        is_shared = cluster_address(self._resources) is not None
        is_time_to_check, is_time_to_explain = every(1), every(60, after=10)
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
            if is_time_to_check():
                away, last_look = time.monotonic() - last_look, time.monotonic()
                self.watchdog.disregard(away if away > _AWAY_SECONDS else 0)
                if hang := self.watchdog.hang(last_look):
                    return Restarting("hang", hang)
                if self.watchdog.is_in_a_phase and (stall := self.watchdog.stall(last_look)):
                    send(Note(stall))
                if not self._workers and is_overdue() and not why_group_waits(self.plan.workers, self._needs):
                    send(Note(NO_WORKER))
                if is_shared and self._has_started and not self._was_asked_to_stop:
                    self._consider_giving_way()
                if (
                    is_shared
                    and not self._workers
                    and is_time_to_explain()
                    and (why := why_group_waits(self.plan.workers, self._needs))
                ):
                    send(Note(why))

    def _read(self, message: object, send: Callable[[object], None]) -> GroupEnding | None:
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
            case RanOutOfMemory(rank, plan):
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
        cause = cause or describe_loss([self._workers[rank].error_log for rank in ranks if rank in self._workers])
        return Restarting("worker lost", f"{lost}. {cause}\nRay's own account is in ray.log.")

    def _consider_giving_way(self) -> None:
        """Where other workers would be better, have these save and end."""
        leaving = draining_nodes()
        if ranks := [rank for rank, worker in sorted(self._workers.items()) if worker.node in leaving]:
            self._giving_way = Restarting("pre-emption", f"{self._named(ranks)} had notice to leave, so the run saved.")
        elif self._spare:
            self._probe = self._probe or CapacityProbe(self._spare, self._needs)
            if self._probe.has_settled() and self._probe.placed:
                more = counted(self._probe.placed, "more worker")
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

    def close(self) -> None:
        """Kill the workers, since Ray Train would wait for one that is stuck."""
        if self._probe:
            self._probe.close()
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
        ray.wait([mailbox.post.remote([interpret_failure(error, workers)])])


def train(job: Job, use_gpu: bool, storage: Path, send: Callable[[object], None], stop: threading.Event) -> None:
    """Send the job's events, and then its `Result`, `Failure` or `Cancelled`."""
    resources, max_workers = job.config.resources, job.plan.workers
    needs = WorkerResources.of(resources, use_gpu)
    is_elastic = resources.is_elastic and cluster_address(resources) is not None
    os.environ.setdefault("RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", "1e9")  # the watchdog decides, by the config
    state: RestartState | None = RestartState(resources.max_failures, resources.hang_seconds)
    ending: GroupEnding | None = None
    ended: Predecessors = []
    while state:
        workers = (
            _wait_for_room(resources.min_workers or 1, max_workers, needs, send, stop) if is_elastic else max_workers
        )
        if stop.is_set():
            send(Cancelled())
            return
        if workers != job.plan.workers:
            job = replace(job, plan=resize_plan(job.config, job.plan, workers))
            send(Replanned(job.plan))

        if not isinstance(ending, NoRoom):  # Ray Train gives up each minute, which must not set this clock back
            is_overdue = every(patience := state.hang_seconds or math.inf, after=max(patience, _STARTING_SECONDS))
        with closing(WorkerGroup(job, needs, storage, state.hang_seconds, max_workers - workers, ended)) as group:
            ending = group.watch(send, stop, is_overdue)
            messages, state = after_group(state, ending, group.watchdog.step, group.plan)
            for message in messages:
                send(message)
        job, ended = replace(job, plan=group.plan), [*ended, *group.processes]


def _wait_for_room(
    min_workers: int, max_workers: int, needs: WorkerResources, send: Callable[[object], None], stop: threading.Event
) -> int:
    """Return how many workers can start, once that is enough."""
    is_time_to_explain = every(60, after=5)
    with closing(CapacityProbe(max_workers, needs)) as probe:
        while not stop.wait(0.2) and not (probe.has_settled(_COUNTING_SECONDS) and probe.placed >= min_workers):
            if is_time_to_explain() and (why := why_no_room(min_workers, needs, held=probe.placed)):
                send(Note(why))
        return probe.placed

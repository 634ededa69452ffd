"""One command for all the tasks of an `srun`.

Task 0's hold on the other tasks.

What every task but the first does: keep its host's Ray node if asked, pass signals on, and await the outcome.

The Ray node of one host, and what task 0 and the other tasks say to each other.

The devices of all of a step's tasks, with a Ray of our own on them.
"""

import hashlib
import itertools
import os
import pickle
import re
import secrets
import signal
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar, cast

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError, Interrupted, TrainingError
from orchestrator.launch.environment import USERS_THREADS
from orchestrator.launch.job import OpenSite
from orchestrator.launch.ray_backend.messages import StartNode
from orchestrator.launch.ray_backend.process import RayProcess
from orchestrator.launch.signals import handle_stop_signals, received_signals
from orchestrator.launch.sites import Site
from orchestrator.launch.slurm.allocation import Offer, Share, Step, current_step, devices_of, shares_of
from orchestrator.launch.slurm.rendezvous import ON_ITS_OWN, Member
from orchestrator.planning.devices import Devices, check_memory

Answer = TypeVar("Answer")

_meetings = itertools.count()  # a script may make several calls

_ECHO_SECONDS = 0.5

_POLL_SECONDS = 0.2

_SITE_POLL_SECONDS, _CLOSING_SECONDS = 0.1, 15


def once_for_all_tasks(work: Callable[[OpenSite | None], Answer], call: object, owns_process: bool = False) -> Answer:
    """Do the work in task 0, and return or raise the same in every task. The work is given the tasks' site, if they are several.

    `call` is what all tasks must agree on. With `owns_process`, the other tasks print nothing more.
    """
    received_signals.clear()
    if owns_process:  # the SIGTERM of a requeue may come while the last lines are being printed
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: None)
    with handle_stop_signals(_stop_at_once):
        if (step := current_step()) is None:
            return work(None)
        digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", repr(call)).encode()).hexdigest()
        if step.task == 0:
            return _lead(step, digest, work, owns_process)
        return cast(Answer, _follow(step, digest, owns_process))


def _stop_at_once(number: int) -> None:
    """Before training there is nothing to save. After it, SLURM's next signal must not cut the tidying short."""
    if len(received_signals) == 1 or number == signal.SIGINT:
        raise Interrupted(number)


def _lead(step: Step, call: str, work: Callable[[OpenSite | None], Answer], owns_process: bool) -> Answer:
    from orchestrator.launch.slurm.allocation import own_offer
    from orchestrator.launch.slurm.rendezvous import door_of, gather

    team = Team(own_offer(step, call), gather(door_of(step, next(_meetings)), step.tasks))
    try:
        team.check_all_agree()
        answer = work(partial(SlurmTasks, team))
    except BaseException as error:
        team.dismiss(Outcome(error=error), at_exit=owns_process)
        raise
    team.dismiss(Outcome(answer), at_exit=owns_process)
    return answer


def _follow(step: Step, call: str, owns_process: bool) -> object:
    from orchestrator.launch.slurm.allocation import own_offer
    from orchestrator.launch.slurm.rendezvous import door_of, report_to_task_0

    try:
        task_0 = report_to_task_0(door_of(step, next(_meetings)), own_offer(step, call))
        outcome = follow(task_0)
    except (InputError, TrainingError) as error:
        # One task says what is wrong with its host, and one what became of task 0.
        if owns_process and not (step.is_first_on_host if isinstance(error, InputError) else step.task == 1):
            _fall_silent()
        raise
    with task_0:
        if owns_process:
            _fall_silent()
            with handle_stop_signals(lambda _: None), suppress(EOFError, OSError):
                task_0.recv()
    if outcome.error:
        raise outcome.error
    return outcome.value


def _fall_silent() -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)


@dataclass(frozen=True)
class OpenNode:
    """Start a Ray process. `StartNode` follows, if the run gets that far."""

    share: Share
    token: str
    has_other_hosts: bool


@dataclass(frozen=True)
class CloseNode:
    pass


@dataclass(frozen=True)
class Done:
    """The answer to `StartNode` and to `CloseNode`."""


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class Outcome:
    """How the command ended in task 0."""

    value: Any = None
    error: BaseException | None = None


class NodeProcess(RayProcess):
    def __init__(self, order: OpenNode, lock: int | None = None) -> None:
        share = order.share
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(share.cpus // max(share.workers, 1), 1))
        variables: dict[str, str | None] = {
            "RAY_AUTH_TOKEN": order.token,
            "OMP_NUM_THREADS": threads,
            USERS_THREADS: threads,
            "RAY_memory_monitor_refresh_ms": "0",  # it would kill our workers for the memory that other jobs use
        }
        if order.has_other_hosts:  # off loopback, and on the interfaces that the site has chosen, if it has
            variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
            variables |= {name: os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
        # SLURM binds each task to its own cores, and all of the host's workers descend from this one.
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, share.cores)
        try:
            super().__init__(is_private=True, lock=lock, variables=variables)
        finally:
            os.sched_setaffinity(0, own_cores)


class Team:
    """Task 0's connections to the other SLURM tasks."""

    def __init__(self, own: Offer, members: list[Member]) -> None:
        self.offers = [own, *(member.offer for member in members)]
        self.members = {member.offer.task: member for member in members}
        self._listened_to = {member.connection: member.offer for member in members}
        self._done: set[int] = set()

    def check_all_agree(self) -> None:
        own = self.offers[0]
        if own.node != 0:
            raise InputError("Task 0 must run on the step's first node. Leave out --distribution=arbitrary.")
        for other in self.offers:
            if other.call != own.call:
                raise InputError(
                    f"The tasks of one srun make one run, but task {other.task} was given another command, config or "
                    f"overrides than task 0. {ON_ITS_OWN}"
                )
            if other.installation != own.installation:
                raise InputError(
                    f"Task 0 runs {own.installation}, but task {other.task} on {other.host} runs "
                    f"{other.installation}. Install it under the same path on every host."
                )

    def send(self, task: int, message: object) -> None:
        self._done.discard(task)
        with suppress(OSError):  # `listen` finds that the task is gone
            self.members[task].connection.send(message)

    def are_done(self, tasks: Collection[int]) -> bool:
        return all(offer.task in self._done for offer in self._listened_to.values() if offer.task in tasks)

    def listen(self, seconds: float = 0) -> None:
        """Take in what the tasks have sent. Raise if one of them, or its Ray node, has ended."""
        ready = set(wait(list(self._listened_to), seconds))
        for connection, offer in [pair for pair in self._listened_to.items() if pair[0] in ready]:
            who = f"SLURM's task {offer.task} on {offer.host}"
            try:
                message = connection.recv()
            except (EOFError, OSError):
                del self._listened_to[connection]
                raise TrainingError(f"{who} was killed, perhaps for want of memory, or its host went away.") from None
            match message:
                case Done():
                    self._done.add(offer.task)
                case Signalled(number):
                    _take_on(number)
                case error:
                    raise TrainingError(f"{who} lost its Ray node. {error}")

    def dismiss(self, outcome: Outcome, at_exit: bool) -> None:
        """With `at_exit` they wait for this process to end, since a site may kill all tasks once one has failed."""
        try:
            pickle.loads(pickle.dumps(outcome))
        except Exception:
            outcome = Outcome(error=TrainingError(f"Task 0 failed with {outcome.error!r}"))
        for task, member in self.members.items():
            self.send(task, outcome)
            if at_exit:
                os.dup(member.connection.fileno())
            member.connection.close()


def _take_on(number: int) -> None:
    """SLURM signals all tasks at once, and the copies must not count as a second request."""
    if not received_signals:
        time.sleep(_ECHO_SECONDS)
    if not received_signals:
        signal.raise_signal(number)


def follow(task_0: Connection) -> Outcome:
    signals: list[int] = []
    try:
        with handle_stop_signals(signals.append), ExitStack() as stack:
            node: NodeProcess | None = None
            while True:
                while signals:
                    with suppress(OSError):  # the outcome may be waiting to be read
                        task_0.send(Signalled(signals.pop(0)))
                if node and node.has_message(0):
                    try:
                        node.receive()
                        task_0.send(Done())
                    except TrainingError as error:
                        node = None
                        task_0.send(error)
                if not task_0.poll(_POLL_SECONDS):
                    continue
                match task_0.recv():
                    case OpenNode() as order:
                        node = stack.enter_context(NodeProcess(order))
                    case StartNode() as order if node:
                        node.send(order)
                    case CloseNode():
                        stack.close()
                        node = None
                        task_0.send(Done())
                    case Outcome() as outcome:
                        return outcome
    except (EOFError, ConnectionError, TimeoutError):
        raise TrainingError(
            "SLURM's task 0 was killed, perhaps for want of memory, or its host went away. "
            "The same command resumes from the last checkpoint."
        ) from None


class SlurmTasks(Site):
    def __init__(self, team: Team, resources: ResourcesConfig, owns_process: bool, lock: int | None) -> None:
        self._team, self._resources, self._owns_process = team, resources, owns_process
        self._shares = shares_of(team.offers, resources)
        for share in self._shares:
            check_memory(_devices_on(share), share.memory)
        self._own, *self._others = self._shares
        self.has_other_hosts = bool(self._others)
        order = OpenNode(self._own, secrets.token_hex(32), self.has_other_hosts)
        for share in self._others:
            team.send(share.task, replace(order, share=share))
        self.ray = _Head(order, lock, team, [share.task for share in self._others])

    def devices(self) -> Devices:
        import torch

        if self._owns_process:
            os.environ.update(_devices_on(self._own).environment)
        return devices_of(self._shares, self._resources, torch.backends.cuda.is_built())

    def cpu_slots(self) -> int:
        return sum(share.workers for share in self._shares)

    def start(self, devices: Devices, log: Path) -> None:
        super().start(devices, log)
        members = [self._team.members[share.task] for share in self._others]
        self.ray.send(StartNode(_devices_on(self._own), self._own.memory, members[0].head_address if members else None))
        while not self.ray.has_message(_SITE_POLL_SECONDS):
            _give_up_if_signalled()
        head = self.ray.receive()
        for share, member in zip(self._others, members, strict=True):
            self._team.send(share.task, StartNode(_devices_on(share), share.memory, member.address, head))
        while not self._team.are_done([share.task for share in self._others]):
            self._team.listen(_SITE_POLL_SECONDS)
            _give_up_if_signalled()


class _Head(NodeProcess):
    """Whoever waits for it hears the other tasks too, and the other hosts' nodes end with it."""

    def __init__(self, order: OpenNode, lock: int | None, team: Team, keepers: list[int]) -> None:
        super().__init__(order, lock)
        self._team, self._keepers = team, keepers

    def has_message(self, seconds: float) -> bool:
        self._team.listen()
        return super().has_message(seconds)

    def __exit__(self, *details: object) -> None:
        for task in self._keepers:
            self._team.send(task, CloseNode())
        super().__exit__(*details)
        # The run's folder stays locked until no worker is left to write to it.
        deadline = time.monotonic() + _CLOSING_SECONDS
        while not self._team.are_done(self._keepers) and time.monotonic() < deadline:
            with suppress(TrainingError):
                self._team.listen(_SITE_POLL_SECONDS)


def _give_up_if_signalled() -> None:
    if received_signals:
        raise Interrupted(received_signals[0])


def _devices_on(share: Share) -> Devices:
    return Devices(share.workers, "cuda" if share.gpus else "cpu", share.gpus)

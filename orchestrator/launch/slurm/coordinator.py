"""Running one command on all the tasks of an `srun`.

Task 0 runs the command and coordinates. The others start their host's Ray node if it asks, pass signals on to it, and
end with its result.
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
from orchestrator.environment import USERS_THREADS
from orchestrator.errors import InputError, Interrupted, TrainingError
from orchestrator.launch.job import OpenSite
from orchestrator.launch.ray_backend.messages import StartNode
from orchestrator.launch.ray_backend.process import RayProcess
from orchestrator.launch.sites import Site
from orchestrator.launch.slurm import allocation, rendezvous
from orchestrator.launch.slurm.allocation import HostResources, JobStep, TaskResources
from orchestrator.planning.devices import Devices, check_memory
from orchestrator.signals import handle_stop_signals, received_signals, set_handler

Answer = TypeVar("Answer")

_POLL_SECONDS, _FOLLOWER_POLL_SECONDS, _ECHO_SECONDS, _CLOSE_SECONDS = 0.1, 0.2, 0.5, 15

_rendezvous_numbers = itertools.count()  # a script may make several calls


@dataclass(frozen=True)
class OpenNode:
    """Asks a task to start a Ray process. `StartNode` follows, if the run gets that far."""

    host: HostResources
    token: str
    has_other_hosts: bool


class CloseNode:
    """Asks a task to end its Ray process."""


class Done:
    """The reply to `StartNode` and to `CloseNode`."""


@dataclass(frozen=True)
class Signalled:
    """Tells task 0 of a stop signal that another task received."""

    number: int


@dataclass(frozen=True)
class CommandResult:
    """How the command ended in task 0."""

    value: Any = None
    error: BaseException | None = None


def once_for_all_tasks(work: Callable[[OpenSite | None], Answer], call: object, owns_process: bool = False) -> Answer:
    """Do the work in task 0, and return or raise the same in every task.

    With several tasks, `work` is given the way to open their site. `call` is what all tasks must agree on. With
    `owns_process`, the other tasks print nothing more.
    """
    received_signals.clear()
    if owns_process:  # the SIGTERM of a requeue may come while the last lines are being printed
        for number in (signal.SIGTERM, signal.SIGUSR1):
            set_handler(number, lambda _: None)
    with handle_stop_signals(_stop_at_once):
        if (step := allocation.current_step()) is None:
            return work(None)
        digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", repr(call)).encode()).hexdigest()
        own = allocation.task_resources(step, digest)
        return (
            _lead(step, own, work, owns_process) if step.task == 0 else cast(Answer, _follow(step, own, owns_process))
        )


def _stop_at_once(number: int) -> None:
    # Before training there is nothing to save. After it, SLURM's next signal must not cut the cleanup short.
    if len(received_signals) == 1 or number == signal.SIGINT:
        raise Interrupted(number)


def _lead(step: JobStep, own: TaskResources, work: Callable[[OpenSite], Answer], owns_process: bool) -> Answer:
    transport = rendezvous.transport_for(step, next(_rendezvous_numbers))
    coordinator = Coordinator(own, rendezvous.accept_tasks(transport, step.tasks))
    try:
        coordinator.check_all_agree()
        answer = work(partial(SlurmSite, coordinator))
    except BaseException as error:
        coordinator.finish(CommandResult(error=error), at_exit=owns_process)
        raise
    coordinator.finish(CommandResult(answer), at_exit=owns_process)
    return answer


def _follow(step: JobStep, own: TaskResources, owns_process: bool) -> object:
    try:
        task_0 = rendezvous.connect_to_task_0(rendezvous.transport_for(step, next(_rendezvous_numbers)), own)
        result = _serve(task_0)
    except (InputError, TrainingError) as error:
        # One task says what is wrong with its host, and one what became of task 0.
        if owns_process and not (step.is_first_on_host if isinstance(error, InputError) else step.task == 1):
            _silence_output()
        raise
    with task_0:
        if owns_process:
            _silence_output()
            with handle_stop_signals(lambda _: None), suppress(EOFError, OSError):
                task_0.recv()
    if result.error:
        raise result.error
    return result.value


def _serve(task_0: Connection) -> CommandResult:
    """Carry out task 0's requests, and pass signals on to it, until it sends the command's result."""
    signals: list[int] = []
    try:
        with handle_stop_signals(signals.append), ExitStack() as stack:
            node: _NodeProcess | None = None
            while True:
                while signals:
                    with suppress(OSError):  # the result may be waiting to be read
                        task_0.send(Signalled(signals.pop(0)))
                if node and node.has_message(0):
                    try:
                        node.receive()
                        task_0.send(Done())
                    except TrainingError as error:
                        node = None
                        task_0.send(error)
                if not task_0.poll(_FOLLOWER_POLL_SECONDS):
                    continue
                match task_0.recv():
                    case OpenNode() as request:
                        node = stack.enter_context(_NodeProcess(request))
                    case StartNode() as request if node:
                        node.send(request)
                    case CloseNode():
                        stack.close()
                        node = None
                        task_0.send(Done())
                    case CommandResult() as result:
                        return result
    except (EOFError, ConnectionError, TimeoutError):
        raise TrainingError(
            "SLURM's task 0 was killed or crashed, or its host went away. "
            "The same command resumes from the last checkpoint."
        ) from None


def _silence_output() -> None:
    devnull = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(devnull, stream)


class Coordinator:
    """Task 0's connections to the other SLURM tasks."""

    def __init__(self, own: TaskResources, peers: list[rendezvous.Peer]) -> None:
        self.tasks = [own, *(peer.resources for peer in peers)]
        self.peers = {peer.resources.task: peer for peer in peers}
        self._connected = {peer.connection: peer.resources for peer in peers}
        self._done: set[int] = set()

    def check_all_agree(self) -> None:
        own = self.tasks[0]
        if own.node != 0:
            raise InputError("Task 0 must run on the step's first node. Leave out --distribution=arbitrary.")
        for other in self.tasks:
            if other.call_digest != own.call_digest:
                raise InputError(
                    f"The tasks of one srun make one run, but task {other.task} was given another command, config or "
                    f"overrides than task 0. {rendezvous.SEPARATE_RUN_HINT}"
                )
            if other.installation != own.installation:
                raise InputError(
                    f"Task 0 runs {own.installation}, but task {other.task} on {other.host} runs "
                    f"{other.installation}. Install it under the same path on every host."
                )

    def send(self, task: int, message: object) -> None:
        self._done.discard(task)
        with suppress(OSError):  # `poll` finds that the task is gone
            self.peers[task].connection.send(message)

    def are_done(self, tasks: Collection[int]) -> bool:
        """Whether each of the tasks has replied to its last request, or is gone."""
        return all(other.task in self._done for other in self._connected.values() if other.task in tasks)

    def poll(self, seconds: float = 0) -> None:
        """Handle what the tasks have sent. Raise if one of them, or its Ray node, has ended."""
        ready = set(wait(list(self._connected), seconds))
        for connection, sender in [pair for pair in self._connected.items() if pair[0] in ready]:
            who = f"SLURM's task {sender.task} on {sender.host}"
            try:
                message = connection.recv()
            except (EOFError, OSError):
                del self._connected[connection]
                raise TrainingError(f"{who} was killed or crashed, or its host went away.") from None
            match message:
                case Done():
                    self._done.add(sender.task)
                case Signalled(number):
                    # SLURM signals all tasks at once, and the copies must not count as a second request.
                    if not received_signals:
                        time.sleep(_ECHO_SECONDS)
                    if not received_signals:
                        signal.raise_signal(number)
                case error:
                    raise TrainingError(f"{who} lost its Ray node. {error}")

    def finish(self, result: CommandResult, at_exit: bool) -> None:
        """Send every task the result. With `at_exit`, their connections stay open until this process ends."""
        try:
            pickle.loads(pickle.dumps(result))
        except Exception:
            result = CommandResult(error=TrainingError(f"Task 0 failed with {result.error!r}"))
        for task, peer in self.peers.items():
            self.send(task, result)
            if at_exit:  # they wait for that, since a site may kill all tasks once one has failed
                os.dup(peer.connection.fileno())
            peer.connection.close()


class SlurmSite(Site):
    """The devices of all of a step's tasks, with a private Ray on them."""

    def __init__(
        self, coordinator: Coordinator, resources: ResourcesConfig, owns_process: bool, lock: int | None
    ) -> None:
        self._coordinator, self._resources, self._owns_process = coordinator, resources, owns_process
        self._hosts = allocation.pool_by_host(coordinator.tasks, resources)
        for host in self._hosts:
            check_memory(host.devices, host.memory)
        self._own, *self._others = self._hosts
        self.has_other_hosts = bool(self._others)
        request = OpenNode(self._own, secrets.token_hex(32), self.has_other_hosts)
        for host in self._others:
            coordinator.send(host.task, replace(request, host=host))
        self.ray = _HeadProcess(request, lock, coordinator, [host.task for host in self._others])

    def devices(self) -> Devices:
        import torch

        from orchestrator.planning.preflight import check_torch_suits

        if self._owns_process:
            os.environ.update(self._own.devices.environment)
        check_torch_suits([gpu for gpu in self._own.gpus if gpu.uuid])  # the other hosts' workers check theirs
        return allocation.allocated_devices(self._hosts, self._resources, torch.backends.cuda.is_built())

    def cpu_slots(self) -> int:
        return sum(host.workers for host in self._hosts)

    def start(self, devices: Devices, log: Path) -> None:
        super().start(devices, log)
        peers = [self._coordinator.peers[host.task] for host in self._others]
        self.ray.send(StartNode(self._own.devices, self._own.memory, peers[0].head_address if peers else None))
        while not self.ray.has_message(_POLL_SECONDS):
            _raise_if_signalled()
        head = self.ray.receive()
        for host, peer in zip(self._others, peers, strict=True):
            self._coordinator.send(host.task, StartNode(host.devices, host.memory, peer.address, head))
        while not self._coordinator.are_done([host.task for host in self._others]):
            self._coordinator.poll(_POLL_SECONDS)
            _raise_if_signalled()


def _raise_if_signalled() -> None:
    if received_signals:
        raise Interrupted(received_signals[0])


class _NodeProcess(RayProcess):
    """The Ray process of one host, on the cores of all of the host's tasks."""

    def __init__(self, request: OpenNode, lock: int | None = None) -> None:
        host = request.host
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(host.cpus // max(host.workers, 1), 1))
        variables: dict[str, str | None] = {
            "RAY_AUTH_TOKEN": request.token,
            "OMP_NUM_THREADS": threads,
            USERS_THREADS: threads,
            "RAY_memory_monitor_refresh_ms": "0",  # it would kill our workers for the memory that other jobs use
        }
        if request.has_other_hosts:  # off loopback, and on the interfaces that the site has chosen, if it has
            variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
            variables |= {name: os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
        # SLURM binds each task to its own cores, and all of the host's workers descend from this one.
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, host.cores)
        try:
            super().__init__(is_private=True, lock=lock, variables=variables)
        finally:
            os.sched_setaffinity(0, own_cores)


class _HeadProcess(_NodeProcess):
    """Task 0's Ray process. Waiting for it polls the other tasks too, and the other hosts' nodes end with it."""

    def __init__(self, request: OpenNode, lock: int | None, coordinator: Coordinator, node_tasks: list[int]) -> None:
        super().__init__(request, lock)
        self._coordinator, self._node_tasks = coordinator, node_tasks

    def has_message(self, seconds: float) -> bool:
        self._coordinator.poll()
        return super().has_message(seconds)

    def __exit__(self, *details: object) -> None:
        for task in self._node_tasks:
            self._coordinator.send(task, CloseNode())
        super().__exit__(*details)
        # The run's folder stays locked until no worker is left to write to it.
        deadline = time.monotonic() + _CLOSE_SECONDS
        while not self._coordinator.are_done(self._node_tasks) and time.monotonic() < deadline:
            with suppress(TrainingError):
                self._coordinator.poll(_POLL_SECONDS)

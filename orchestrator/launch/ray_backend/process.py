"""The driver's handle on the child process that talks to Ray.

Ray takes over the signals, environment and console of the process that calls `ray.init`. In a child
with a session of its own it gets none of the user's, and whichever of the two outlives the other ends
all that Ray started. Ray puts each worker in a process group of its own, but all stay in that session.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, Self

import psutil

from orchestrator.environment import cluster_environment, folder_for_sockets, private_environment
from orchestrator.errors import Failure, Interrupted, TrainingError
from orchestrator.events import Event, Note
from orchestrator.launch.job import Job
from orchestrator.launch.ray_backend.messages import Cancelled, Join, LogTo, StartPrivate, Stop
from orchestrator.launch.stalls import current_monitor
from orchestrator.planning.devices import Capacity, Devices
from orchestrator.signals import StopSignals, shield_children
from orchestrator.storage.locks import CLOSED_IN_FORKS
from orchestrator.store.records import Result

# Ray's processes that keep waking up, though they have nothing urgent to do while the workers are busy.
_BYSTANDERS = re.compile(
    r"monitor\.py|dashboard\.py|ray::(DashboardAgent|RuntimeEnvAgent|PlacementGroupCleaner|DatasetManager"
    r"|_AutoscalingCoordinatorActor|SynchronizationActor|TrainController)"
)

_SERVER = "orchestrator.launch.ray_backend.server"
_POLL_SECONDS = 0.1
_SOCKET_BYTES = len("/orch12345678") + 70  # Ray's sockets lie in the scratch folder, with up to 68 bytes more


def end_session(session_id: int) -> None:
    """Kill the session's processes, other than the caller, and wait until they are gone."""
    killed: list[psutil.Process] = []
    # A process may start another while it is being killed.
    while members := [member for member in _members(session_id) if member not in killed]:
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        killed += members
    psutil.wait_procs(killed, timeout=3)


def demote_bystanders(session_id: int) -> None:
    """Let Ray's housekeeping run only on an idle core. A process that takes a worker's core stalls every rank."""
    if sys.platform != "linux":
        return
    for member in _members(session_id):
        with suppress(OSError, psutil.Error):
            command = " ".join(member.cmdline()[:3])
            threads = [thread.id for thread in member.threads()] if _BYSTANDERS.search(command) else []
            # An actor's main thread looks for signals 100 times a second. The mailbox's others must stay prompt.
            for thread in [member.pid] if command.startswith("ray::Mailbox") else threads:
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


def _members(session_id: int) -> list[psutil.Process]:
    members = []
    for process_id in psutil.pids():
        with suppress(OSError, psutil.NoSuchProcess):
            if process_id != os.getpid() and os.getsid(process_id) == session_id:
                members.append(psutil.Process(process_id))
    return members


class RayProcess:
    """The child process. Creating this only starts its imports; Ray starts with `start_private` or `join`."""

    def __init__(self, is_private: bool, lock: int | None = None, variables: Mapping[str, str | None] = {}) -> None:
        """Start the child. It inherits `lock`, so that the run's folder stays locked while any worker lives.

        `variables` are set in the child, or with None unset.
        """
        self._scratch = Path(tempfile.mkdtemp(prefix="orch", dir=folder_for_sockets(_SOCKET_BYTES)))
        self._log = self._scratch / "start.log"
        self._pipe, childs_end = Pipe()
        CLOSED_IN_FORKS.add(self._pipe)
        environment = {**(private_environment(self._scratch) if is_private else cluster_environment()), **variables}
        with childs_end, self._log.open("wb") as log, shield_children():
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", _SERVER, str(childs_end.fileno()), self._scratch],
                env={name: value for name, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[childs_end.fileno(), *([] if lock is None else [lock])],
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()  # the child's cue to end its session
        try:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(timeout=5)
        finally:
            end_session(self._child.pid)
            self._child.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def log_to(self, path: Path) -> None:
        self.send(LogTo(path))

    def start_private(self, devices: Devices) -> None:
        self.send(StartPrivate(devices))

    def join(self, address: str) -> Capacity:
        self.send(Join(address))
        capacity: Capacity = self.receive()
        return capacity

    def train(self, job: Job, report: Callable[[Event], None], signals: StopSignals) -> Result:
        self.send(job)
        is_stopping = False
        while True:
            if signals.received and not is_stopping:
                is_stopping = True
                self.send(Stop())
                report(Note("Stopping after the next step and a checkpoint. Ask again to stop at once."))
            if not self.has_message(_POLL_SECONDS):
                continue
            match self.receive():
                case Result() as result:
                    return result
                case Cancelled():
                    raise Interrupted(signals.received or 0)
                case event:
                    report(event)

    def wait(self, signals: StopSignals) -> Any:
        """The next message. A signal ends the wait, and with it all that runs."""
        while not signals.received:
            if self.has_message(_POLL_SECONDS):
                return self.receive()
        raise Interrupted(signals.received)

    def send(self, message: object) -> None:
        with suppress(OSError):  # the next `receive` says why the child is gone
            self._pipe.send(message)

    def has_message(self, seconds: float) -> bool:
        current_monitor().heartbeat.beat()  # the workers have a watchdog of their own
        return self._pipe.poll(seconds)

    def receive(self) -> Any:
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            last_lines = self._log.read_text(errors="replace").splitlines()[-10:] if self._log.exists() else []
            detail = "\n".join(last_lines) or "See ray.log in the run's folder."
            raise TrainingError(
                f"The process that talks to Ray ended with status {self._child.wait()}.\n{detail}"
            ) from None
        if isinstance(message, Failure):
            raise message
        return message

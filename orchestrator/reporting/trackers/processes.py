"""The command's side of tracking: a process for each tracker, which reads the output folder by itself."""

import json
import math
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

import psutil

from orchestrator.config.loading import replace_settings
from orchestrator.config.schema import Config
from orchestrator.config.secrets import Secrets
from orchestrator.environment import cluster_environment
from orchestrator.errors import InputError
from orchestrator.events import Event, Started
from orchestrator.reporting.trackers.follower import Answer, Assignment, TrackerSync
from orchestrator.reporting.trackers.tracker import TITLES, active_trackers
from orchestrator.signals import shield_children
from orchestrator.storage.locks import CLOSED_IN_FORKS
from orchestrator.storage.paths import StoragePath
from orchestrator.store.run_folder import lock_output

_SHORT_WAIT_SECONDS = 3.0  # after a signal, and for a tracker that is known to be down
_IMPORT_SECONDS = 120.0
_MAX_PROBLEM_LENGTH = 300
_QUIET_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a retry of ours first asks what has arrived
    "OMP_NUM_THREADS": "1",
}


class TrackerProcesses:
    """A command's trackers, which are sent nothing before `begin`. Leave the block once the result is written."""

    def __init__(self, config: Config, log: Callable[[str], None], is_search: bool = False) -> None:
        self._wait_seconds = config.tracking.wait_seconds
        self._followers = [_FollowerProcess(assignment, log) for assignment in _assignments(config, is_search)]
        self.is_catching_up = False
        """Whether the command has nothing else to do, and so waits for as long as rows are taken."""

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self.begin(event.state.step)

    def begin(self, step: int = sys.maxsize) -> None:
        """Tell the trackers that the steps after this one are about to be taken, perhaps for a second time."""
        for follower in self._followers:
            follower.send(json.dumps(step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_stopped = kind is not None and issubclass(kind, KeyboardInterrupt)
        began, waits_to_finish = time.monotonic(), self.is_catching_up and not kind

        def seconds_left(follower: _FollowerProcess) -> float:
            if waits_to_finish and follower.heard_at is None:  # its imports, which ask no server, may be slow
                return min(began + _IMPORT_SECONDS - time.monotonic(), 1)
            usual = max(self._wait_seconds, _SHORT_WAIT_SECONDS) if waits_to_finish else self._wait_seconds
            seconds = min(usual, _SHORT_WAIT_SECONDS if is_stopped or follower.is_down else math.inf)
            return (max(follower.heard_at or 0, began) if waits_to_finish else began) + seconds - time.monotonic()

        with ExitStack() as stack:
            for follower in self._followers:
                stack.callback(follower.close)
                follower.send(json.dumps("interrupted" if is_stopped else "failed" if kind else "completed"))
            for follower in self._followers:
                while (left := seconds_left(follower)) > 0 and not follower.has_ended.wait(left):
                    pass


class _FollowerProcess:
    """The handle of one process that runs `follower.py`."""

    def __init__(self, assignment: Assignment, log: Callable[[str], None]) -> None:
        self._title, self._log = TITLES[assignment.tracker], log
        self._has_warned = self.is_down = self._is_done = False
        self.has_ended = threading.Event()
        self.heard_at: float | None = None
        with shield_children():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", Assignment.__module__],
                env={"MLFLOW_HTTP_REQUEST_TIMEOUT": "30"} | cluster_environment() | _QUIET_VARIABLES,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                encoding="utf-8",
                start_new_session=True,
            )
            CLOSED_IN_FORKS.add(self._process.stdin)  # or a task's orphan would keep the tracker alive
        self.send(assignment.model_dump_json())
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def send(self, line: str) -> None:
        with suppress(OSError):  # it has died, which `close` reports
            print(line, file=self._process.stdin, flush=True)

    def close(self) -> None:
        with suppress(psutil.Error):  # W&B's own process has a session of its own
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
        self._process.kill()
        self._process.wait()
        self._listener.join()
        with suppress(OSError), self._process:  # closes its pipes
            pass
        if not (self._is_done or self.is_down):
            self._log(
                f"Warning: {self._title} has not taken all of this run within tracking.wait_seconds. "
                "The same command sends the rest."
            )

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with suppress(ValueError):  # it was killed in the middle of a line
            for line in self._process.stdout:
                self.heard_at = time.monotonic()
                self._on_answer(*json.loads(line))
        self.has_ended.set()

    def _on_answer(self, kind: Answer, text: str) -> None:
        if kind == "where":
            self._log(f"{self._title}: {Secrets().redact(text)}")
        elif kind == "problem" and not self._has_warned:
            self._has_warned = self.is_down = True
            problem = textwrap.shorten(Secrets().redact(text), _MAX_PROBLEM_LENGTH, placeholder=" ...")
            self._log(
                f"Warning: {self._title} is not taking all of this run: {problem}\n"
                "Nothing is lost: the rest is sent once it does, or by the same command later."
            )
        elif kind in ("up to date", "done"):
            if self.is_down:
                self._log(f"{self._title} has caught up.")
            self.is_down, self._is_done = False, kind == "done"


def catch_up(config: Config, log: Callable[[str], None]) -> None:
    """Send the trackers what they lack of a finished run."""
    behind = [one.tracker for one in _assignments(config, is_search=False) if not TrackerSync(one).is_complete]
    if not behind:
        return
    try:
        with (
            lock_output(StoragePath.of(config.output), log),
            TrackerProcesses(replace_settings(config, {"tracking.trackers": behind}), log) as tracking,
        ):
            log(f"Sending it to {' and '.join(TITLES[tracker] for tracker in behind)}.")
            tracking.is_catching_up = True
            tracking.begin()
    except InputError as error:
        log(f"Warning: the trackers lack some of this run. {error}")


def _assignments(config: Config, is_search: bool) -> list[Assignment]:
    return [
        Assignment(tracker=tracker, config=config.tracking, output=config.output, is_search=is_search)
        for tracker in active_trackers(config.tracking)
    ]

"""Saying where the command's own process is, once it has made no progress for `resources.hang_timeout`.

Nothing is ended here: the work may only be slow, and no other process could take it over.
"""

import importlib.util
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from orchestrator.engine.heartbeat import Heartbeat
from orchestrator.formatting import counted
from orchestrator.installation import PACKAGE_FOLDER

MAY_BE_SLOW = "It may only be slow, so the run keeps waiting. Ctrl-C twice ends it."
LOOKS_IN_A_TIMEOUT = 5

_MAX_FRAMES = 20
_DEBUGGERS = ("/bdb.py", "/pydevd.py")


class StallMonitor:
    """Watches the heartbeat of the thread that creates it. Each message about one stall comes after twice as long."""

    def __init__(self, limit: float | None, log: Callable[[str], None], who: str, phase: str) -> None:
        self.heartbeat, self.log = Heartbeat(), log
        self.heartbeat.current_phase = phase
        self.is_paused = False
        self._limit, self._who, self._thread = limit, who, threading.get_ident()
        self._seen: object = None
        self._seconds = self._told_at = 0.0

    def look(self, seconds_later: float) -> None:
        phase = self.heartbeat.current_phase
        if (seen := (self.heartbeat.beats, phase)) != self._seen or self.is_paused or in_debugger(self._thread):
            self._seen, self._seconds, self._told_at = seen, 0, 0
            return
        self._seconds += seconds_later  # the clock would count the time after Ctrl-Z too
        if self._limit and self._seconds >= (due := 2 * self._told_at or self._limit):
            self._told_at, stack = due, stack_of(self._thread)
            self.log(f"{self._who} has {describe_stall(phase, due)}. {MAY_BE_SLOW} It is here:\n{stack}")


_innermost: ContextVar[StallMonitor | None] = ContextVar("stall monitor", default=None)


@contextmanager
def reporting_stalls(
    limit: float | None, log: Callable[[str], None], phase: str, who: str = "This command"
) -> Iterator[None]:
    """Watch this thread with a monitor, which takes the place of any outer one."""
    outer, monitor = current_monitor(), StallMonitor(limit, log, who, phase)
    interval = limit / LOOKS_IN_A_TIMEOUT if limit else threading.TIMEOUT_MAX
    token, outer.is_paused = _innermost.set(monitor), True
    try:
        with repeating(lambda: monitor.look(interval), interval):
            yield
    finally:
        _innermost.reset(token)
        outer.is_paused = False
        outer.heartbeat.beat()


def current_monitor() -> StallMonitor:
    """The one that watches this thread, or else one that never looks and logs to the present `sys.stdout`."""
    return _innermost.get() or StallMonitor(None, partial(print, file=sys.stdout, flush=True), "", "")


@contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Repeat an action in a thread, from now until the block ends."""
    done = threading.Event()

    def repeat() -> None:
        action()
        while not done.wait(seconds):
            action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def describe_stall(phase: str | None, seconds: float) -> str:
    """Words such as "made no progress for 5 minutes", which follow "has" in a message."""
    return f"{f'been {phase}' if phase else 'made no progress'} for {describe_time(seconds)}"


def describe_time(seconds: float) -> str:
    return counted(seconds / 60, "minute") if seconds >= 120 else counted(seconds, "second")


def stack_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    stack = from_the_tasks_code(traceback.extract_stack(frame)) if frame else []
    return "".join(traceback.format_list(stack[-_MAX_FRAMES:])).rstrip()


def in_debugger(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    callers = traceback.walk_stack(frame) if frame else ()
    return any(caller.f_code.co_filename.endswith(_DEBUGGERS) for caller, _ in callers)


def from_the_tasks_code(stack: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """The frames from where the loop calls the task, or from the loop itself if the task is not on the stack."""
    paths = [Path(frame.filename) for frame in stack]
    ours = next((depth for depth, path in enumerate(paths) if path.is_relative_to(PACKAGE_FOLDER)), 0)
    specs = map(importlib.util.find_spec, ("torch", "click"))
    libraries = [PACKAGE_FOLDER, *(Path(spec.origin).parent for spec in specs if spec and spec.origin)]
    theirs = (
        depth for depth, path in enumerate(paths) if depth > ours and not any(map(path.is_relative_to, libraries))
    )
    return stack[next(theirs, ours) :]

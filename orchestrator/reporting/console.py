"""Log lines and a progress bar, for a terminal, a notebook and a log file."""

import functools
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout, suppress
from html import escape
from typing import Any, TextIO, cast

from rich import progress
from rich.console import Console as RichConsole
from rich.text import Text

from orchestrator.storage.logs import Appender, Mirror
from orchestrator.storage.paths import StoragePath

_REDRAW_SECONDS = 0.5
_EVALUATIONS_SHOWN = 8


class _NeverFailing:
    """A text stream whose writes never fail, since a closed terminal must not cost the run its checkpoint."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, data: Any) -> int:
        with self._unless_closed():
            try:
                self._stream.write(data)
            except UnicodeEncodeError:
                self._stream.write(data.encode("ascii", "backslashreplace").decode())
        return len(data)

    def flush(self) -> None:
        with self._unless_closed():
            self._stream.flush()

    close = flush  # a task's own wrapper closes what it wraps, and we have more to say

    @property
    def buffer(self) -> "_NeverFailing":
        return _NeverFailing(self._stream.buffer)

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # Later writes, a child's and Python's own flush at exit go nowhere instead of failing again.
            with suppress(OSError):
                os.dup2(_null_descriptor(), self._stream.fileno())


def _never_failing(stream: TextIO | None) -> TextIO:
    return cast(TextIO, _NeverFailing(stream or _nowhere()))


def _nowhere() -> TextIO:
    return os.fdopen(_null_descriptor(), "w", encoding="utf-8", errors="replace", closefd=False)


@functools.cache
def _null_descriptor() -> int:
    return os.open(os.devnull, os.O_WRONLY)  # never closed, as a task's logger may keep a stream


@contextmanager
def printing_never_fails() -> Iterator[None]:
    """Let a task print whatever has become of the terminal."""
    with redirect_stdout(_never_failing(sys.stdout)), redirect_stderr(_never_failing(sys.stderr)):
        yield


class Console:
    """Output to a terminal or pipe, which never fails."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = _never_failing(stream)
        self._bar: progress.Progress | None = None

    @property
    def has_bar(self) -> bool:
        return self._bar is not None

    def log(self, text: str) -> None:
        if (bar := self._bar) is not None:
            bar.console.print(Text.from_ansi(text), soft_wrap=True)
        else:
            print(text, file=self._stream, flush=True)

    def log_evaluation(self, line: str) -> None:
        self.log(line)

    def start_bar(self, step: int, total_steps: int) -> None:
        self.stop_bar()
        if not self._stream.isatty():
            return
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.completed:,}/{task.total:,}  {task.description} ", markup=False),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=RichConsole(file=self._stream),
            refresh_per_second=4,
            transient=True,
        )
        self._bar.add_task("", completed=step, total=total_steps)
        self._bar.start()

    def advance_bar(self, step: int, description: str) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=step, description=description)

    def stop_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()

    @contextmanager
    def pause_bar_on_breakpoint(self) -> Iterator[None]:
        """Make `breakpoint()` remove the bar, which would otherwise draw over the prompt."""
        previous = sys.breakpointhook

        def hook(*args: Any, **options: Any) -> Any:
            self.stop_bar()
            if previous is sys.__breakpointhook__ and "PYTHONBREAKPOINT" not in os.environ:
                import pdb

                return pdb.Pdb().set_trace(sys._getframe(1))  # stop in the caller, not in this hook
            return previous(*args, **options)

        sys.breakpointhook = hook
        try:
            yield
        finally:
            sys.breakpointhook = previous


class NotebookConsole(Console):
    """Output to a notebook: one display that is redrawn, since a line for each step would flood the cell."""

    def __init__(self) -> None:
        super().__init__(sys.stdout)
        self._display: Any = None
        self._is_running, self._drawn_at = False, 0.0
        self._step, self._total_steps, self._description = 0, 0, ""
        self._evaluations: deque[str] = deque(maxlen=_EVALUATIONS_SHOWN)

    @property
    def has_bar(self) -> bool:
        return self._is_running

    def log_evaluation(self, line: str) -> None:
        if self._is_running:
            self._evaluations.append(line)
            self._draw(at_once=False)
        else:
            self.log(line)

    def start_bar(self, step: int, total_steps: int) -> None:
        self._is_running, self._step, self._total_steps = True, step, total_steps
        self._draw(at_once=True)

    def advance_bar(self, step: int, description: str) -> None:
        self._step, self._description = step, description
        self._draw(at_once=step == self._total_steps)

    def stop_bar(self) -> None:
        self._draw(at_once=True)
        self._is_running = False

    def _draw(self, at_once: bool) -> None:
        if not self._is_running or not (at_once or time.monotonic() > self._drawn_at + _REDRAW_SECONDS):
            return
        from IPython.display import display

        lines = "\n".join([*self._evaluations, f"{self._step:,}/{self._total_steps:,}  {self._description}"])
        bar = f'<progress value="{self._step}" max="{self._total_steps}" style="width: 30em"></progress>'
        bundle = {"text/plain": lines, "text/html": f"<pre>{escape(lines)}</pre>{bar}"}
        if self._display is None:
            self._display = display(bundle, raw=True, display_id=True)
        else:
            self._display.update(bundle, raw=True)
        self._drawn_at = time.monotonic()


class LogFile:
    """A command's log file, whose lines also go to the console."""

    def __init__(self, path: StoragePath, console: Console, verbose: bool = False) -> None:
        self._console, self._mirror, self._is_verbose = console, Mirror(path), verbose
        self._file = Appender(self._mirror.path)

    def log(self, text: str) -> None:
        self.write(text)
        self._console.log(text)

    def log_detail(self, text: str, brief: str = "") -> None:
        """Add lines to the file. The console gets them with `--verbose`, and otherwise `brief`."""
        self.write(text)
        if shown := text if self._is_verbose else brief:
            self._console.log(shown)

    def write(self, text: str) -> None:
        """Add lines to the file alone."""
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        self._file.append("".join(f"{stamp}  {line}\n" for line in text.split("\n")))

    def close(self) -> None:
        self._file.close()
        self._mirror.close()


def callers_console() -> Console:
    """The console for a call of the Python API, which may come from a notebook."""
    ipython = sys.modules.get("IPython")
    return NotebookConsole() if ipython and hasattr(ipython.get_ipython(), "kernel") else Console(sys.stdout)


def suppress_stdout() -> AbstractContextManager[object]:
    """Swallow what is printed, with a stream that has all that `sys.stdout` has."""
    return redirect_stdout(_nowhere())

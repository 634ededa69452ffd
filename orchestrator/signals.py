"""Ctrl-C and SIGTERM: the first asks the run to save and stop, and the second ends it at once.

Under SLURM our child processes are shielded from these signals, and a task must still be able to end its own.
"""

import ctypes
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Self

from orchestrator.environment import in_slurm_job
from orchestrator.errors import Interrupted

_ECHO_SECONDS = 0.05  # `timeout` and other wrappers deliver one signal twice

received_signals: list[int] = []
"""Every signal that was handled here, whichever part of the command was listening."""

_forking = threading.local()


class StopSignals:
    """While entered, notes the first stop signal in `received`, and raises `Interrupted` at the next."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0

    def __enter__(self) -> Self:
        self._handling = handle_stop_signals(self._handle)
        self._handling.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._handling.__exit__(None, None, None)

    def _handle(self, number: int) -> None:
        # SLURM may follow its warning with SIGTERM in the middle of the save, and has SIGKILL for when it means it.
        insists = number == signal.SIGINT or (number == signal.SIGTERM and not in_slurm_job())
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        elif insists and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise Interrupted(number)


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call the handler for each signal that asks for a stop. Off the main thread, this does nothing."""

    def handle(number: int, _: FrameType | None) -> None:
        received_signals.append(number)
        handler(number)

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in _stop_numbers() if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)


@contextmanager
def shield_children() -> Iterator[None]:
    """Block stop signals in the processes that start in here, since SLURM may signal every process of a job.

    Ray sets handlers of its own, so the signals are blocked and not ignored.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _stop_numbers() if in_slurm_job() else [])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _stop_numbers() -> list[signal.Signals]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    return [*numbers, signal.SIGUSR1] if in_slurm_job() else numbers


def let_children_be_terminated() -> None:
    """Unblock SIGTERM for the task's children, or `Pool.terminate` would wait for ever. Call it in its thread."""
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        return
    # A new program loses a handler, though it keeps a mask or SIG_IGN. Python sets one only from the main thread.
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGTERM, libc.getpid)
    _watch_forks()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_block, after_in_parent=_restore, after_in_child=_heed_only_the_parent)


def _block() -> None:
    # Otherwise the inherited handler would swallow a SIGTERM that comes right after the fork.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _restore() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _heed_only_the_parent() -> None:
    if sys._getframe(1).f_globals.get("__name__") == "subprocess":  # with a preexec_fn, and about to be a new program
        _restore()
    else:
        threading.Thread(target=_await_the_parent, args=[ctypes.CDLL(None).signal], daemon=True).start()


def _await_the_parent(set_handler: Callable[[int, None], int]) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    set_handler(signal.SIGTERM, None)  # the default, so that the parent sees a signal's status and no success
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)

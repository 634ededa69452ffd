"""Ctrl-C and SIGTERM: the first asks the run to save and stop, and the second ends it at once.

A task's child processes do not inherit this. Under SLURM, they and ours are shielded from the job's signals.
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
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

from orchestrator.data.shielding import heed_only_the_parent
from orchestrator.environment import in_slurm_job
from orchestrator.errors import Interrupted

ECHO_SECONDS = 0.05  # `timeout` and other wrappers deliver one signal twice

received_signals: list[int] = []
"""Every signal that was handled here, whichever part of the command was listening."""

_forking = threading.local()
_rays_handlers: list[object] = []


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
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        elif number in insisting_signals() and time.monotonic() - self._received_at > ECHO_SECONDS:
            raise Interrupted(number)


def insisting_signals() -> list[int]:
    """The signals that end a run at once if it has already been asked to stop."""
    # SLURM may follow its warning with SIGTERM in the middle of the save, and has SIGKILL for when it means it.
    return [signal.SIGINT] if in_slurm_job() else [signal.SIGINT, signal.SIGTERM]


@dataclass(frozen=True)
class _Handler:
    """A signal handler of ours, with the one that a forked child gets back."""

    handle: Callable[[int], None]
    replaced: Any

    def __call__(self, number: int, _: FrameType | None) -> None:
        self.handle(number)


def set_handler(number: int, handle: Callable[[int], None]) -> Any:
    """Handle a signal in this process but not in its forks, and return the earlier handler."""
    _watch_forks()
    replaced = signal.getsignal(number) or signal.SIG_DFL  # None stands for one that was set in C
    signal.signal(number, _Handler(handle, replaced))
    return replaced


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call the handler for each signal that asks for a stop. Off the main thread, this does nothing."""

    def handle(number: int) -> None:
        received_signals.append(number)
        handler(number)

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: set_handler(number, handle) for number in _stop_numbers() if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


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
    """In a worker, spare the task's children Ray's handler and our mask for SIGTERM. Call it in the task's thread."""
    _rays_handlers[:] = [signal.getsignal(signal.SIGTERM)]
    _watch_forks()
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        # A new program loses a handler, though it keeps a mask or SIG_IGN. Python sets one only from the main thread.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGTERM, libc.getpid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_block, after_in_parent=_restore, after_in_child=_reset_in_child)


def _block() -> None:
    # Otherwise the inherited handler would swallow a SIGTERM that comes right after the fork.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _restore() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_in_child() -> None:
    """Give a fork the handlers that it would have in a plain script. One that the task has set stays."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    if is_rays := on_sigterm in _rays_handlers:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in _stop_numbers():
        plain = handler = signal.getsignal(number)
        while isinstance(plain, _Handler):
            plain = plain.replaced
        if plain is not handler:
            signal.signal(number, plain if number == signal.SIGTERM else _Handler(_pass_once(plain), plain))
    is_a_program = sys._getframe(1).f_globals.get("__name__") == "subprocess"  # with a preexec_fn
    is_shielded = is_rays or isinstance(on_sigterm, _Handler) or signal.SIGTERM in _forking.mask
    if is_shielded and in_slurm_job() and not is_a_program:
        heed_only_the_parent([signal.SIGTERM], functools.partial(_die_of_sigterm, ctypes.CDLL(None).signal))
    else:
        _restore()


def _pass_once(plain: Any) -> Callable[[int], Any]:
    # The first Ctrl-C reaches every process in the terminal, and the run may need this one to get to its checkpoint.
    return lambda number: signal.signal(number, plain)


def _die_of_sigterm(set_c_handler: Callable[[int, None], int]) -> None:
    set_c_handler(signal.SIGTERM, None)  # the default, so that the parent sees a signal's status and no success
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)

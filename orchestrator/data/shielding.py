"""Shielding a forked process from the signals that a terminal or a scheduler sends to all of a run's processes."""

import functools
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Collection
from typing import Any


def heed_only_the_parent(numbers: Collection[int], end: Callable[[], None]) -> None:
    """In a new fork, ignore these signals unless the parent sends them. Then `end` is called, in another thread."""
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        signal.signal(number, lambda *_: None)  # for the moment in which a program is started

    def wait() -> None:
        while not _is_next_from_the_parent(numbers):
            pass
        end()

    threading.Thread(target=wait, daemon=True).start()
    start_program = subprocess.Popen.__init__

    @functools.wraps(start_program)
    def start_unblocked(*arguments: Any, **options: Any) -> None:
        # A program keeps its parent's mask, so `terminate` would never end it.
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        try:
            start_program(*arguments, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]


def _is_next_from_the_parent(numbers: Collection[int]) -> bool:
    """Wait for one of these signals."""
    if hasattr(signal, "sigwaitinfo"):
        return signal.sigwaitinfo(numbers).si_pid == os.getppid()
    return signal.sigwait(numbers) == signal.SIGTERM  # macOS does not say who sent it, but a terminal sends no SIGTERM

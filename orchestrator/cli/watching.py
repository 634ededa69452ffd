"""What keeps a command that runs a task's code from waiting or crashing in silence, and lets Ctrl-C end it."""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from orchestrator.cli import sentinel
from orchestrator.config.resources import ResourcesConfig
from orchestrator.launch.stalls import in_debugger, repeating, reporting_stalls
from orchestrator.reporting.console import Console, printing_never_fails
from orchestrator.signals import ECHO_SECONDS, insisting_signals
from orchestrator.storage.locks import CLOSED_IN_FORKS

_GRACE_SECONDS = 15  # after the second Ctrl-C, for writing the result and ending Ray


@contextmanager
def watched(resources: ResourcesConfig, phase: str) -> Iterator[Console]:
    """Yield the command's console. `phase` is what the command does until it has a batch."""
    console = Console(sys.stdout)
    with printing_never_fails(), reporting_stalls(resources.hang_seconds, console.log, phase), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            _start_sentinel(resources.hang_seconds, stack)
        try:
            yield console
        except KeyboardInterrupt:
            for child in multiprocessing.active_children():
                if not child.daemon:  # it has let the first Ctrl-C pass, and Python's exit would wait for it
                    child.terminate()
            raise


def _start_sentinel(limit: float | None, stack: ExitStack) -> None:
    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)
    faulthandler.register(sentinel.SHOW_STACK, 2, all_threads=False)
    stack.callback(faulthandler.unregister, sentinel.SHOW_STACK)

    arguments = map(str, [os.getpid(), limit or 0, _GRACE_SECONDS, ECHO_SECONDS, *map(int, insisting_signals())])
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
    try:
        command = [sys.executable, "-I", "-S", sentinel.__file__, *arguments]
        process = stack.enter_context(subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    stack.callback(process.kill)
    pipe = process.stdin
    assert pipe is not None
    CLOSED_IN_FORKS.add(pipe)
    os.set_blocking(pipe.fileno(), False)
    # Python writes each signal's number there at once, though it runs the handler only between two bytecodes.
    stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(pipe.fileno(), warn_on_full_buffer=False))
    thread = threading.get_ident()

    def report() -> None:
        with suppress(OSError, ValueError):
            pipe.write(bytes([sentinel.DEBUGGING if in_debugger(thread) else sentinel.ALIVE]))

    stack.enter_context(repeating(report, 0.5))

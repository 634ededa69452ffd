"""Ray's workers as forks of one process that has done their imports.

Ray Train starts five actors beside the workers, one after another, and each would spend seconds importing
Ray, pandas and torch. Given as the runtime environment's `py_executable`, `fork_client` has them forked here instead.
"""

import marshal
import os
import runpy
import shlex
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.compat import COMPILER
from orchestrator.environment import preload
from orchestrator.launch.ray_backend import compat, fork_client, setup_worker

PY_EXECUTABLE = shlex.join([sys.executable, "-I", "-S", fork_client.__file__])
"""On a node with no server, this starts Python as usual."""


def start(scratch: Path, closing: Iterable[int]) -> None:
    """Serve the Ray that this process starts or joins next. Call it before connecting to Ray or to a GPU."""
    if sys.platform != "linux" or fork_client.is_turned_off() or not compat.can_fork_workers():
        return
    compat.replace_setup_script(setup_worker.__file__)
    with socket.create_server(str(scratch / "fork"), family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as listener:
        os.environ[fork_client.SOCKET] = listener.getsockname()
        if os.fork():
            return
        try:
            for descriptor in closing:
                os.close(descriptor)
            # These also freeze it all, or each worker's collector would write to, and so copy, all that they share.
            preload("orchestrator.launch.ray_backend.worker")
            with suppress(ImportError):
                preload(COMPILER)
            if not _has_opened_a_gpu():
                _serve(listener)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)


def _has_opened_a_gpu() -> bool:
    # No import is known to start CUDA, but a fork of a process in which one had could not use it.
    files = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return any(file.startswith(("/dev/nvidia", "/dev/dxg")) for file in files)


def _serve(listener: socket.socket) -> None:
    """Fork a worker for each client. This returns only in a worker that has ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    while True:
        client, _ = listener.accept()
        with client:
            if not os.fork():
                listener.close()
                return _work_for(client)


def _work_for(client: socket.socket) -> None:
    """Become the process that Ray meant to start."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray ends a worker's whole group
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    arguments, variables, folder = marshal.load(client.makefile("rb"))
    sys.argv = list(map(os.fsdecode, arguments))
    os.environ.clear()
    os.environb.update(variables)
    os.chdir(folder)
    compat.reread_visible_accelerators()
    sys.path[:0] = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", *sys.path)]

    def end_with_the_client() -> None:
        client.recv(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_client, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")

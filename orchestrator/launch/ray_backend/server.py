"""The child process behind `RayProcess`: it serves the driver's requests until the driver is gone."""

import ctypes
import os
import pickle
import pkgutil
import queue
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from orchestrator.environment import CHOSEN_GPUS, preload
from orchestrator.errors import InputError, TrainingError
from orchestrator.launch.job import Job
from orchestrator.launch.ray_backend.messages import (
    Cancelled,
    Join,
    LogTo,
    StartNode,
    StartPrivate,
    StartService,
    Stop,
)
from orchestrator.launch.ray_backend.process import end_session
from orchestrator.planning.devices import Devices

_PR_SET_CHILD_SUBREAPER = 36


class _Server:
    def __init__(self, pipe: Connection, scratch: Path) -> None:
        self._pipe, self._scratch = pipe, scratch
        self._requests: queue.SimpleQueue[tuple[object, threading.Event]] = queue.SimpleQueue()
        self._is_connected = False
        self._sending, self._unpickling = threading.Lock(), threading.Lock()

    def listen(self) -> None:
        stop = threading.Event()
        try:
            with suppress(EOFError, OSError):
                while True:
                    request = self._receive()
                    if not isinstance(request, Stop):
                        stop = threading.Event()
                        self._requests.put((request, stop))
                        continue
                    stop.set()
                    if not self._is_connected:
                        self._send(Cancelled())
        finally:
            end_session(os.getpid())
            shutil.rmtree(self._scratch, ignore_errors=True)
            os._exit(0)

    def serve(self) -> None:
        # Imported only now, so that the driver's end is noticed during the seconds that this takes.
        preload("orchestrator.launch.ray_backend.supervisor")
        from orchestrator.launch.ray_backend import cluster, fork_server, supervisor

        has_private_gpus = False
        while True:
            request, stop = self._requests.get()
            match request:
                case LogTo(path):
                    self._log_to(path)
                    continue
                case StartPrivate(devices):
                    _confine_to(devices)
                    self._fork(fork_server.start)
                    cluster.start_private(devices, self._scratch)
                    has_private_gpus = bool(devices.gpus)
                case StartNode(devices, memory, address, head):
                    _confine_to(devices)
                    self._fork(fork_server.start)
                    if head and address:
                        raylet = cluster.add_node(devices, self._scratch, memory, address, head)
                        self._send(head)
                        raise RuntimeError(f"the raylet ended with status {raylet.wait()}")
                    self._send(cluster.start_private(devices, self._scratch, memory, address))
                    has_private_gpus = bool(devices.gpus)
                case Join(address):
                    if cluster.own_raylets():
                        self._fork(fork_server.start)
                    self._send(cluster.join(address))
                case Job() as job:
                    supervisor.train(
                        job, has_private_gpus or job.plan.device == "cuda", self._scratch, self._send, stop
                    )
                case StartService(service_class, settings):
                    service = pkgutil.resolve_name(service_class)(settings, has_private_gpus, self._scratch, self._send)
                case _:
                    service.handle(request)
            self._is_connected = True
            # Ray's Jobs API signals all of a job's processes. The driver decides, and `ray.init` would exit.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: None)

    def report(self, error: Exception) -> None:
        if isinstance(error, InputError):
            self._send(error)
        else:
            traceback.print_exception(error)
            self._send(TrainingError(f"Ray failed: {type(error).__name__}: {error}"))

    def _receive(self) -> object:
        pickled = self._pipe.recv_bytes()
        with self._unpickling:
            return pickle.loads(pickled)

    def _fork(self, start: Callable[[Path, list[int]], None]) -> None:
        # Unpickling imports modules. In a fork made meanwhile, their import locks would be held for ever.
        with self._unpickling:
            start(self._scratch, [self._pipe.fileno()])

    def _send(self, message: object) -> None:
        with self._sending, suppress(OSError):  # `listen` deals with a driver that is gone
            self._pipe.send(message)

    def _log_to(self, path: Path) -> None:
        start_log = self._scratch / "start.log"
        with suppress(OSError), path.open("ab", buffering=0) as log:  # a full disk must not fail the run
            if start_log.exists():
                log.write(start_log.read_bytes())
                start_log.unlink()
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())


def _confine_to(devices: Devices) -> None:
    os.environ.update(devices.environment)
    os.environ[CHOSEN_GPUS] = os.environ["CUDA_VISIBLE_DEVICES"]


def main(descriptor: str, scratch: str) -> None:
    if sys.platform == "linux":
        # Adopt Ray's orphans, which would stay as zombies in a container whose first process reaps none.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(int(descriptor), False)
    server = _Server(Connection(int(descriptor)), Path(scratch))
    listener = threading.Thread(target=server.listen)
    listener.start()
    try:
        server.serve()
    except Exception as error:
        server.report(error)
        listener.join()
    finally:
        end_session(os.getpid())
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Commands that run in a scratch folder, and are frozen, thawed and ended along with all that they started."""

import ctypes
import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 600
_PR_SET_CHILD_SUBREAPER = 36


class Failure(Exception):
    pass


def say(text):
    print(f"{time.strftime('%X')} {text}", file=sys.stderr, flush=True)


def free_port():
    """One below 32,768, which Linux gives to no other socket before its server binds it."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := 20_000 + secrets.randbelow(10_000))):
            return port


def in_turn(names, rounds):
    """Forwards and then backwards, so that a drift in the machine's speed favours no one."""
    for number in range(rounds):
        yield from reversed(names) if number % 2 else names


class Scratch(ExitStack):
    """The folder and the environment of one part. Leaving it ends every process that this one has started."""

    def __init__(self):
        super().__init__()
        # Short, since Ray's socket paths lie in here and may have only 107 bytes.
        self.path = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="speed", dir="/tmp")))
        # Orphans become our children, so that none escapes.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.callback(self.end_processes)
        # A Ray head asks the clouds' metadata addresses where it runs, unless its home folder has this file.
        (self.path / "ray_bootstrap_config.yaml").write_text("{}\n")
        loopback = socket.if_indextoname(1)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(self.path),
            "TMPDIR": str(self.path),
            "ORCHESTRATOR_CACHE": str(self.path / "cache"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUSERBASE": site.getuserbase(),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this confines Ray to loopback on Linux too
            "RAY_USAGE_STATS_ENABLED": "0",
        }

    def end_processes(self):
        _kill_all(lambda: psutil.Process().children(recursive=True))

    def folder(self):
        return Path(tempfile.mkdtemp(prefix="", dir=self.path))


class Family:
    """Python with these arguments, in this folder, and its descendants. `cores` confines them to so many."""

    def __init__(self, arguments, folder, scratch, *, device="cpu", variables=None, cores=None):
        self.log, self._members = folder / "log", []
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(allowed)[:cores])  # for the child to inherit
        with self.log.open("w") as log:
            self._first = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=folder,
                env=scratch.environment | hidden | {"RAY_TMPDIR": str(folder)} | (variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        os.sched_setaffinity(0, allowed)

    def wait_until(self, condition, every=0.02):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            has_ended = self._first.poll() is not None
            if condition():
                return
            if has_ended:
                raise self._failure(f"ended with status {self._first.returncode}")
            if time.monotonic() > deadline:
                raise self._failure(f"got no further for {PATIENCE_SECONDS} seconds")
            time.sleep(every)

    def wait_for_exit(self, status=0):
        self.wait_until(lambda: self._first.poll() == status, every=0.005)

    def freeze(self):
        """Loader processes come and go, so the members are found anew, until none has started another."""
        self._members = []
        while found := [member for member in self._living() if member not in self._members]:
            _each(found, psutil.Process.suspend)
            self._members += found

    def thaw(self):
        _each(self._members, psutil.Process.resume)

    def kill(self):
        """Also those of its session that outlived it, as Ray's agents do for a while."""
        self.freeze()
        _each(self._members, psutil.Process.kill)
        self._first.wait()
        _kill_all(self._living)

    def _living(self):
        members = set()
        for child in psutil.Process().children():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if child in self._members or os.getsid(child.pid) == self._first.pid:
                    members |= {child, *child.children(recursive=True)}
        return list(members)

    def _failure(self, what):
        last_lines = self.log.read_text(errors="replace").splitlines()[-40:]
        return Failure("\n".join([f"`{' '.join(self._first.args)}` {what}.", *last_lines]))


def _each(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def _kill_all(find):
    while found := find():
        _each(found, psutil.Process.kill)
        psutil.wait_procs(found, timeout=1)

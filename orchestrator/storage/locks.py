"""Locks between processes: `flock` on a local disk, and a lease in a bucket, which has no locks."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4
from weakref import WeakSet

from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath, remove_abandoned_writes
from orchestrator.storage.retry import Log, StorageFailure

LOCK_FILE = ".lock"
RENEWAL_SECONDS, EXPIRY_SECONDS = 4.0, 20.0

_LEASE_PREFIX = ".lock-"
_RELEASE_SECONDS = 1.0  # a killed run holds its lock until its workers are gone

CLOSED_IN_FORKS: WeakSet[Any] = WeakSet()
"""Files and pipes whose closing tells others that this process has gone. A task's fork may outlive it."""


def _close_in_fork() -> None:
    # The numbers stay taken, since their owners may still close them.
    with open(os.devnull, "r+b") as nowhere:  # noqa: PTH123
        for file in CLOSED_IN_FORKS:
            if not file.closed:
                os.dup2(nowhere.fileno(), file.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_close_in_fork)


class Superseded(StorageFailure):
    """Another process has taken over the right to write."""


@dataclass(frozen=True)
class MarkerFence:
    """A fence that lets its holder write while a marker file exists. It can be sent to workers."""

    marker: StoragePath
    message: str

    def __call__(self) -> None:
        if not self.marker.is_file():
            raise Superseded(self.message)


@dataclass(frozen=True)
class FolderLock:
    """One command's exclusive hold on a folder."""

    folder: StoragePath
    """Writes through this path raise `Superseded` once the lock is lost, as only a bucket's can be."""
    descriptor: int | None
    """For a child process to inherit. A bucket has none."""


@contextmanager
def file_lock(path: Path, on_wait: Callable[[], None] | None = None, shared: bool = False) -> Iterator[int]:
    """Lock a file and yield its descriptor. The kernel drops the lock with its last holder, so none is ever stale.

    If another process holds it, `on_wait` is called first, and may raise to give up.
    """
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with path.open("rb" if shared else "ab") as file:
        CLOSED_IN_FORKS.add(file)
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if on_wait:
                on_wait()
            fcntl.flock(file, kind)
        yield file.fileno()


@contextmanager
def lock_folder(folder: StoragePath, log: Log) -> Iterator[FolderLock]:
    """Hold an output folder for this command, or refuse because another command holds it."""
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    if folder.local:
        with _lock_local_folder(folder.local, holder) as descriptor:
            remove_abandoned_writes(folder.local, of_other_hosts=True)
            yield FolderLock(folder, descriptor)
    else:
        with _Lease(folder, holder, log) as fence:
            yield FolderLock(folder.with_fence(fence), None)


def is_locked(folder: StoragePath) -> bool:
    """Whether a command holds the folder. One that asks for it at this instant tries again."""
    if not folder.local:  # without a lease of our own, only our own clock is there to go by
        return any(time.time() - written <= EXPIRY_SECONDS for written in _leases(folder).values())
    try:
        with file_lock(folder.local / LOCK_FILE, _give_up, shared=True):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _give_up() -> None:
    raise BlockingIOError


def _in_use(folder: object, holder: str) -> InputError:
    return InputError(f"Another run is using {folder} ({holder}). Wait for it, or choose another output.")


@contextmanager
def _lock_local_folder(folder: Path, holder: str) -> Iterator[int]:
    """Make and lock the folder. If it is left empty, it is removed again."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    path, deadline = folder / LOCK_FILE, time.monotonic() + _RELEASE_SECONDS
    with ExitStack() as stack:
        while (descriptor := _try_to_lock(path, stack)) is None:
            if time.monotonic() > deadline:
                raise _in_use(folder, _holder_of(StoragePath.of(path)))
            time.sleep(0.05)
        try:
            os.ftruncate(descriptor, 0)
            with suppress(OSError):  # a full disk is reported by what needs the room
                os.write(descriptor, holder.encode())
            yield descriptor
        finally:
            path.unlink(missing_ok=True)
            stack.close()
            with suppress(OSError):
                for empty in made:
                    empty.rmdir()


def _try_to_lock(path: Path, stack: ExitStack) -> int | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise InputError(f"output: cannot write to {path.parent}: {error.strerror}.", key="output") from None
    try:
        descriptor = stack.enter_context(file_lock(path, _give_up))
        if os.path.samestat(os.fstat(descriptor), path.stat()):  # its last holder may have removed it
            return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    except OSError as error:
        message = f"output: {path.parent} cannot be locked ({error.strerror}). Use a file system with flock."
        raise InputError(message, key="output") from None
    stack.close()
    return None


def _holder_of(file: StoragePath) -> str:
    holder = b""
    with suppress(FileNotFoundError):
        holder = file.read_bytes()[:200]
    return holder.decode(errors="replace") or "another process"


def _leases(folder: StoragePath) -> dict[str, float]:
    return {name: at for name, at in folder.list_objects(recursive=False).items() if name.startswith(_LEASE_PREFIX)}


class _Lease:
    """The lock on a prefix of a bucket.

    Each command writes a file of its own and then lists the others', so of two that start together at least one sees
    the other. It rewrites its file while it lives. Ages are by the server's clock alone.
    """

    def __init__(self, folder: StoragePath, holder: str, log: Log) -> None:
        self._folder, self._holder, self._log = folder, holder, log
        self._file = folder / f"{_LEASE_PREFIX}{uuid4().hex}"
        lost = f"Another command took over {folder} while this one was frozen or cut off."
        self._fence = MarkerFence(self._file, lost)
        self._done = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> MarkerFence:
        try:
            self._file.write_text(self._holder)
        except OSError as error:
            raise InputError(f"output: cannot write to {self._folder}: {error}.", key="output") from None
        self._renewing.start()
        try:
            self._wait_for_other_leases()
        except BaseException:
            self.__exit__()
            raise
        return self._fence

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._renewing.join()
        with suppress(OSError):  # then it expires
            self._file.unlink()

    def _wait_for_other_leases(self) -> None:
        """Return once they have all expired, or refuse as soon as one is renewed."""
        first_seen: dict[str, float] = {}
        while True:
            written = _leases(self._folder)
            now = written.pop(self._file.name, 0)
            for name, at in list(written.items()):
                if now - at > EXPIRY_SECONDS:
                    (self._folder / name).unlink()
                    del written[name]
                elif name not in first_seen:
                    first_seen[name] = at
                    self._log(
                        f"{self._folder} was in use a moment ago ({_holder_of(self._folder / name)}). "
                        f"Waiting up to {EXPIRY_SECONDS + RENEWAL_SECONDS:g} seconds to see if it still is."
                    )
                elif at != first_seen[name]:
                    raise _in_use(self._folder, _holder_of(self._folder / name))
            self._fence()
            if not written:
                return
            time.sleep(RENEWAL_SECONDS / 4)

    def _keep_renewing(self) -> None:
        with suppress(Superseded):
            while not self._done.wait(RENEWAL_SECONDS):
                with suppress(OSError):
                    self._file.with_fence(self._fence).write_text(self._holder)

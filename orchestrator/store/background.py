"""Writing while training goes on. Training waits only for a copy in host memory."""

import copy
import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch

from orchestrator.compat import tensors_by_path
from orchestrator.storage.retry import Log, backoff_seconds, describe_os_error, retry_io

Tree = TypeVar("Tree")

_SECONDS_BETWEEN_LOOKS = (0.01, 1.0)  # at first, and at most


class NotYet(Exception):
    """A write has to wait for another, which may be another rank's. It is tried again soon, with no warning."""


@dataclass
class _Write:
    what: str
    make: Callable[[], None]
    due: float
    failures: int = 0
    looks: int = 0


class BackgroundWriter:
    """A thread that makes one write at a time, and retries a failed one until a newer one of its kind replaces it.

    Only one thread may call its methods.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        self._changed = threading.Condition()
        self._waiting: dict[str, _Write] = {}
        self._running: str | None = None
        self._failing: set[str] = set()
        self._fault: BaseException | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="saving", daemon=True)

    def start(self, kind: str, what: str, make: Callable[[], None]) -> None:
        """Queue a write, after `make_way`. `make` must be safe to repeat."""
        with self._changed:
            self._waiting[kind] = _Write(what, make, due=time.monotonic())
            self._changed.notify_all()
        if self._thread.ident is None:
            self._thread.start()

    def has(self, kind: str) -> bool:
        return kind in self._waiting

    def make_way(self, kind: str) -> None:
        """Wait for the write of this kind to have had one try, and drop it, so that its buffers can be reused."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_had_its_turn(kind))
            self._waiting.pop(kind, None)
        self.raise_any_fault()

    def raise_any_fault(self) -> None:
        """Raise what went wrong in the thread, other than a storage error."""
        if self._fault:
            raise self._fault

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Make every write, or raise `StorageFailure`. After an error each has one try, and after Ctrl-C none."""
        try:
            with self._changed:
                if not isinstance(error, KeyboardInterrupt):
                    self._changed.wait_for(lambda: all(map(self._has_had_its_turn, self._waiting)))
                    self._close()  # under the lock, or the thread could start on another try
        finally:
            self._close()
        if error is None:
            self.flush()

    def flush(self, kinds: Container[str] | None = None) -> None:
        """Make the writes of these kinds, or all, in their order. Raise `StorageFailure` if one goes on failing."""
        with self._changed:  # which keeps the thread from starting on another
            due = [kind for kind in self._waiting if kinds is None or kind in kinds]
            self._changed.wait_for(lambda: not self._running and all(map(self._has_had_its_turn, due)))
            self.raise_any_fault()
            for kind in filter(self.has, due):
                retry_io(f"save {self._waiting[kind].what}", self._waiting[kind].make, self._log)
                self._note_success(kind)

    def _close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _has_had_its_turn(self, kind: str) -> bool:
        write = self._waiting.get(kind)
        return self._running != kind and (write is None or write.failures + write.looks > 0 or self._is_closed)

    def _serve(self) -> None:
        while kind := self._next():
            write = self._waiting[kind]
            try:
                self._try(kind, write)
            except BaseException as fault:
                self._fault = fault
                self._close()
            with self._changed:
                self._running = None
                self._changed.notify_all()

    def _next(self) -> str | None:
        with self._changed:
            while not self._is_closed:
                kind = min(self._waiting, key=lambda kind: self._waiting[kind].due, default=None)
                seconds = self._waiting[kind].due - time.monotonic() if kind else None
                if seconds is not None and seconds <= 0:
                    self._running = kind
                    return kind
                self._changed.wait(seconds)
        return None

    def _try(self, kind: str, write: _Write) -> None:
        try:
            write.make()
        except NotYet:
            write.looks += 1
            write.due = time.monotonic() + min(_SECONDS_BETWEEN_LOOKS[0] * write.looks, _SECONDS_BETWEEN_LOOKS[1])
        except OSError as error:
            write.failures += 1
            write.due = time.monotonic() + backoff_seconds(write.failures)
            if write.failures == 1:
                self._failing.add(kind)
                self._log(
                    f"Warning: could not save {write.what}: {describe_os_error(error)}. What was saved before is "
                    "intact. Training continues, and this is tried again."
                )
        else:
            self._note_success(kind)

    def _note_success(self, kind: str) -> None:
        with self._changed:
            write = self._waiting.pop(kind)
        if kind in self._failing:
            self._failing.remove(kind)
            self._log(f"Saving works again: {write.what} is saved.")


class HostCopy:
    """A copy of tensors in host memory. It reuses its buffers, as getting fresh pages is slower than filling them."""

    def __init__(self) -> None:
        self._buffers: dict[Any, torch.Tensor] = {}

    def take(self, tree: Tree) -> Tree:
        """Copy dicts and lists of tensors and plain values. This overwrites what the last call returned."""
        tensors = tensors_by_path(tree)
        self._buffers = {path: _copied(tensor.detach(), self._buffers.get(path)) for path, tensor in tensors.items()}
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return copy.deepcopy(tree, {id(tensor): self._buffers[path] for path, tensor in tensors.items()})


def _copied(tensor: torch.Tensor, buffer: torch.Tensor | None) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_quantized:
        return tensor.to("cpu", copy=True)
    if buffer is None or (buffer.shape, buffer.dtype, buffer.layout) != (tensor.shape, tensor.dtype, tensor.layout):
        buffer = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return buffer.copy_(tensor, non_blocking=tensor.is_cuda)

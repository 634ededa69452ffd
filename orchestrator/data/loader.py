"""The batch loader: it fetches batches in the order requested, ahead of time if it has loader processes."""

import gc
import multiprocessing.util
import os
import pickle
import signal
import tempfile
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from orchestrator.data.examples import Examples
from orchestrator.data.forking import collector_paused
from orchestrator.data.sampler import Indices
from orchestrator.data.shielding import heed_only_the_parent
from orchestrator.data.sketches import Contents
from orchestrator.environment import folder_for_sockets
from orchestrator.errors import InputError
from orchestrator.run_context import Context, Scope, log

Request = tuple[Indices, int] | tuple[Indices, int, Context, Indices | None]
"""The arguments of `Examples.batch`."""

_BATCHES_AHEAD = 4  # for each process


@dataclass(frozen=True)
class BatchLoader:
    processes: int = 0
    pins_memory: bool = False

    def batches(self, examples: Examples, requests: Iterable[Request]) -> Generator[Any]:
        """Yield a batch for each request. Closing the generator ends the processes."""
        if not self.processes:
            yield from (examples.batch(*request) for request in requests)
            return
        loader = DataLoader(
            _Fetcher(examples),
            batch_size=None,
            sampler=requests,
            collate_fn=lambda batch: batch,
            num_workers=1 if examples.is_stream else self.processes,  # each would read all of a stream
            prefetch_factor=_BATCHES_AHEAD,
            pin_memory=self.pins_memory,
            multiprocessing_context="fork",  # so that they share the dataset, which need not pickle
            worker_init_fn=init_process,
            generator=torch.Generator(),
        )
        for batch in _started(loader):  # in no variable, through which a traceback would keep its processes
            if isinstance(batch, InputError):
                raise batch
            for call in batch.calls if isinstance(batch, _Logged) else ():
                log(*call)
            yield batch.batch if isinstance(batch, _Logged) else batch


class _Logged(NamedTuple):
    """A batch with the calls of `log` that fetching it made, which count only in the worker's own process."""

    batch: Any
    calls: list[tuple[Any, ...]]


class _Fetcher(Dataset[Any]):
    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def __getitem__(self, request: Request) -> Any:
        calls: list[tuple[Any, ...]] = []
        try:
            with Scope(Scope.active.context, lambda *call: calls.append(call)):
                batch = self._examples.batch(*request)
            return _shared(_Logged(batch, calls) if calls else batch)
        except InputError as error:  # raised here, it would arrive wrapped in a traceback
            return error


def _shared(batch: Any) -> Any:
    """Move a batch to shared memory. torch would do so in a thread that drops it on failure, and the run would hang."""
    contents, way_out = Contents(), "or set training.loader_processes to 0."
    try:
        contents.dump(batch)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(f"A batch cannot leave its loader process ({error}). Collate plain data, {way_out}") from None
    try:
        for tensor in contents.tensors:
            if tensor.layout == torch.strided:
                tensor.share_memory_()
    except RuntimeError as error:
        message = f"A batch does not fit in /dev/shm ({error}). Enlarge it, as with Docker's --shm-size, {way_out}"
        raise InputError(message) from None
    return batch


def _started(loader: DataLoader[Any]) -> Iterator[Any]:
    with collector_paused():
        return iter(loader)


def init_process(_: int = 0) -> None:
    """Set up a loader process that was forked under `collector_paused`."""
    # A fork inherits its parent's garbage, and would crash on freeing an old process group or a GPU's tensor.
    gc.freeze()
    gc.enable()
    # A terminal or a scheduler signals every process, and the run needs a batch to save.
    heed_only_the_parent([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1], lambda: os._exit(0))
    _make_room_for_socket()


def _make_room_for_socket() -> None:
    """Batches leave through a socket in multiprocessing's temporary folder. Move that if its path is too long."""
    if (parent := folder_for_sockets(len("/pymp-12345678/listener-12345678"))) != (usual := tempfile.gettempdir()):
        multiprocessing.current_process()._config.pop("tempdir", None)  # type: ignore[attr-defined]
        tempfile.tempdir = parent
        multiprocessing.util.get_temp_dir()
        tempfile.tempdir = usual

"""Running a check in a loader process of its own, so that what it opens is not inherited by those that train."""

import gc
import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader

from orchestrator.errors import InputError

_T = TypeVar("_T")


@contextmanager
def collector_paused() -> Iterator[None]:
    """The context in which to fork. A fork would crash on freeing its parent's garbage, such as a process group."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def in_loader_process(function: Callable[[], _T]) -> _T:
    """Return what the function returns in a fork that then ends. A loader process calls it itself."""
    if multiprocessing.current_process().daemon:
        return function()

    def answer(_: object) -> bytes:
        try:
            return pickle.dumps(function())
        except InputError as error:  # raised here, it would arrive wrapped in a traceback
            return pickle.dumps(error)

    request: Any = [None]
    loader = DataLoader(
        request, num_workers=1, collate_fn=answer, multiprocessing_context="fork", generator=torch.Generator()
    )
    try:
        with collector_paused():
            (returned,) = map(pickle.loads, loader)
    except Exception as error:
        # Its text has the fork's traceback. Ours would keep the loader until a collection, which then takes 5 seconds.
        raise error.with_traceback(None) from None
    if isinstance(returned, InputError):
        raise returned
    return cast(_T, returned)

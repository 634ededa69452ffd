"""Batches in the order in which they are asked for, fetched ahead by loader processes where there are any."""

import os
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from orchestrator.data.examples import Examples
from orchestrator.data.order import Indices
from orchestrator.errors import InputError

Request = tuple[Indices, int]
"""The examples of one batch, and the epoch."""

_BATCHES_AHEAD = 4  # for each process


@dataclass(frozen=True)
class Feed:
    processes: int = 0
    pins_memory: bool = False

    def batches(self, examples: Examples, requests: Iterable[Request]) -> Generator[Any]:
        """Closing the generator ends the processes."""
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
            # Outside our process group, they survive the signal that asks the run for one more step.
            worker_init_fn=lambda _: os.setpgid(0, 0),
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch


class _Fetcher(Dataset[Any]):
    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def __getitem__(self, request: Request) -> Any:
        try:
            return self._examples.batch(*request)
        except InputError as error:  # raised here, it would arrive wrapped in a traceback
            return error

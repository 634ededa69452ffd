"""Seeding the global random generators that a task's code may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from orchestrator.data.sampler import derive_seed


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`, and the device. Without one, that is the current GPU if CUDA has started."""
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` is slow, and would visit every GPU
    np.random.seed(seed >> 32 or seed)  # given the low bits, which torch uses, it would draw what torch draws
    random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device is None and torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


def seed_before_building(seed: int) -> None:
    """`seed_generators`, for code that may itself be the first to use a GPU. This does not start CUDA."""
    seed_generators(seed)
    torch.cuda.manual_seed_all(seed)


def seed_from(*parts: int | str, device: torch.device | None = None) -> None:
    seed_generators(derive_seed(*parts), device)


def rng_positions() -> tuple[object, ...]:
    """A value that changes whenever one of the CPU's generators is drawn from."""
    _, numpy_words, numpy_position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), bytes(cast(Any, numpy_words)), numpy_position, random.getstate()


class RngState(NamedTuple):
    """The states of the CPU's generators."""

    torch_state: torch.Tensor
    numpy_state: Any
    python_state: Any

    @classmethod
    def now(cls) -> "RngState":
        return cls(torch.get_rng_state(), np.random.get_state(), random.getstate())

    def restore(self) -> None:
        torch.set_rng_state(self.torch_state)
        np.random.set_state(self.numpy_state)
        random.setstate(self.python_state)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the CPU's generators on leaving, so that the calling program does not notice what was drawn."""
    before = RngState.now()
    try:
        yield
    finally:
        before.restore()

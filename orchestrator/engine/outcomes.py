"""Reading each step's tally on the host. On a GPU it is read one step late, so the device never idles."""

import math
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.engine.tally import COUNT, FIRST_VOTE, SIZE, TOTAL
from orchestrator.engine.votes import Votes
from orchestrator.maths.noise import GradientSums, Noise, estimate_noise


@dataclass(frozen=True)
class Outcome:
    step: int
    loss: float
    """NaN for a step whose count was 0."""
    votes: Votes
    not_finite: str | None
    """Either "loss" or "gradient", where training cannot go on."""
    noise: Noise | None = None
    """This step's own estimate, where it made one."""


class Outcomes:
    def __init__(self, may_wait: bool) -> None:
        self._lag = 0 if may_wait else 1
        self._pending: deque[tuple[int, Tensor, Tensor | bool, torch.cuda.Event | None]] = deque()

    def add(self, step: int, tally: Tensor, is_unusable: Tensor | bool) -> None:
        copied = torch.cuda.Event() if tally.is_cuda else None
        if self._lag:
            tally = tally.to("cpu", non_blocking=True, copy=True)  # DDP is about to reuse its memory
        if isinstance(is_unusable, Tensor):
            is_unusable = is_unusable.to("cpu", non_blocking=True)
        if copied is not None:
            copied.record()
        self._pending.append((step, tally, is_unusable, copied))

    def take(self, wait: bool) -> list[Outcome]:
        """The outcomes that are due, and all of them if `wait` is set or one calls for action."""
        outcomes = []
        while len(self._pending) > (0 if wait else self._lag):
            outcome = _read(*self._pending.popleft())
            outcomes.append(outcome)
            wait = wait or any(outcome.votes)
        return outcomes


def _read(step: int, tally: Tensor, is_unusable: Tensor | bool, copied: torch.cuda.Event | None) -> Outcome:
    if copied is not None:
        copied.synchronize()
    numbers = tally.tolist()
    total, count = numbers[TOTAL], numbers[COUNT]
    not_finite = "loss" if not math.isfinite(total + count) else "gradient" if is_unusable else None
    votes = Votes(*(share > 0 for share in numbers[FIRST_VOTE:SIZE]))
    noise = estimate_noise(GradientSums(*numbers[SIZE:])) if numbers[SIZE:] else None
    return Outcome(step, total / count if count else math.nan, votes, not_finite, noise)

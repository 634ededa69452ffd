"""A stream of tokens, and the examples that are cut from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.tasks.language_model.model import NO_TARGET

Batch = tuple[Tensor, Tensor]
"""Tokens, and the token after each."""


@dataclass(frozen=True)
class Stream:
    """All the tokens at one location."""

    length: int
    read: Callable[[int, NDArray[np.int64]], None]
    """Fills an array with the tokens from a position on."""
    source: str
    """In words: where they are from, and how sure the length is."""
    checksum: str = ""
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def imagined(cls, length: int, source: str) -> "Stream":
        """For a plan, which needs only the length."""
        return cls(length, lambda _, tokens: tokens.fill(0), source)


class Windows:
    """Example i predicts the `context` tokens after position i × `context` of a span, so each is a target once."""

    def __init__(self, stream: Stream, span: range, context: int, keeps_rest: bool) -> None:
        self._stream, self._stop, self._context = stream, span.stop, context
        self._starts = range(span.start, span.stop - (1 if keeps_rest else context), context)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Batch:
        tokens, targets = self.__getitems__([index])
        return tokens[0], targets[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        rows = np.full((len(indices), self._context + 1), NO_TARGET, np.int64)
        for row, index in zip(rows, indices, strict=True):
            start = self._starts[index]
            self._stream.read(start, row[: self._stop - start])
        return torch.from_numpy(rows[:, :-1].clip(min=0)), torch.from_numpy(rows[:, 1:].copy())

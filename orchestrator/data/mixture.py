"""Training on several sources at once, by their weights."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate
from typing import Any

from orchestrator.config.data import DataConfig
from orchestrator.data.sampler import MixtureSampler
from orchestrator.errors import InputError
from orchestrator.formatting import counted


def sources_of(data: DataConfig) -> dict[str, DataConfig]:
    """Each source's name, and the section with that source alone in `train`. Empty if `data.train` is no mixture."""
    sources = data.train if isinstance(data.train, list) else []
    return {str(source.name): data.model_copy(update={"train": source.path}) for source in sources}


class Mixture:
    """A training dataset that has its parts one after another. The engine draws from it with `sampler`.

    `parts` has a dataset for each name of `sources_of(data)`.
    """

    def __init__(self, parts: Mapping[str, Any], data: DataConfig) -> None:
        assert isinstance(data.train, list)
        self.parts = {str(source.name): parts[str(source.name)] for source in data.train}
        self._datasets = list(self.parts.values())
        self._sizes = [len(dataset) for dataset in self._datasets]
        *self._starts, self._size = accumulate(self._sizes, initial=0)
        weights = []
        for source, size in zip(data.train, self._sizes, strict=True):
            if not size:
                message = f"data.train: {source.path} has no examples for training. Give more data, or leave it out."
                raise InputError(message, key="data.train")
            weights.append(Fraction(repr(source.weight or size)))
        scale = math.lcm(*(weight.denominator for weight in weights))
        self._weights = [int(weight * scale) for weight in weights]
        total = sum(self._weights)
        self.fractions = {name: weight / total for name, weight in zip(self.parts, self._weights, strict=True)}
        """The fraction of the examples drawn that each source gives."""

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        index = range(self._size)[index]
        number = bisect_right(self._starts, index) - 1
        return self._datasets[number][index - self._starts[number]]

    def sampler(self, seed: int, shuffle: bool) -> MixtureSampler:
        return MixtureSampler(self._sizes, self._weights, seed, shuffle)

    def describe(self) -> str:
        """A sentence for the plan."""
        each = [
            f"{100 * fraction:.3g}% from {name} ({counted(fraction * self._size / size, 'time')} through its "
            f"{counted(size, 'example')})"
            for (name, fraction), size in zip(self.fractions.items(), self._sizes, strict=True)
        ]
        return f"An epoch draws {', '.join(each)}."

"""What `orchestrator.log` is given, and how the ranks add it up without waiting for their devices."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.engine.distributed import World
from orchestrator.engine.losses import Count, as_scalar
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.store.media import Media, as_media, is_media

SumRow = tuple[int, str, list[float]]
"""A batch's number, a name, and its total and count."""
NumberedMedia = tuple[int, Media]

ONCE = -1
"""In place of a batch's number, for code that every rank runs alike. Only rank 0 records it."""


class LoggedValues:
    """The calls of `log` on one rank, by the number of the batch that was at hand. Sums stay on the device."""

    def __init__(self, device: torch.device, prefix: str, keeps_sums: bool = True, has_terms: bool = False) -> None:
        self._device, self._prefix, self._keeps_sums, self._has_terms = device, prefix, keeps_sums, has_terms
        self.number: int | None = 0
        """None passes over all calls, as in a forward pass that will be repeated."""
        self.sums: dict[int, dict[str, Tensor]] = defaultdict(dict)
        self.media: dict[str, NumberedMedia] = {}
        """For each name, what the first batch logged."""

    def __call__(self, name: str, value: Any, count: Any) -> None:
        if not (isinstance(name, str) and name):
            raise InputError(f"orchestrator.log takes a name and then a value, and {name!r} is no name.")
        if name == "loss" or (self._has_terms and name.startswith("loss_")):
            raise InputError(f"orchestrator.log: {name!r} is kept for the loss, which is logged for you. Rename it.")
        if self.number is None:
            return
        is_a_vector = sum(size > 1 for size in getattr(value, "shape", (2, 2))) < 2  # such as a column of errors
        if count is None and is_media(value) and not is_a_vector:
            if name not in self.media or self.number <= self.media[name][0]:
                self.media[name] = self.number, as_media(self._prefix + name, value)
        elif self._keeps_sums:
            total, size = _summed(name, value)
            self.add(name, total, size if count is None else _summed(name, count)[0])

    def add(self, name: str, total: Count, count: Count) -> None:
        if self.number is not None:
            pair = torch.stack([as_scalar(one, torch.float64, self._device) for one in (total, count)])
            row = self.sums[self.number]
            row[name] = row[name] + pair if name in row else pair

    def names(self) -> set[str]:
        return {name for number, row in self.sums.items() if number != ONCE for name in row}

    def rows(self, but: Iterable[str] = ()) -> list[SumRow]:
        """The sums on the host. This waits for the device."""
        found = [(number, name, pair) for number, row in self.sums.items() for name, pair in row.items()]
        return [(number, name, pair.tolist()) for number, name, pair in found if name not in but]


def _summed(name: str, value: Any) -> tuple[Count, int]:
    if isinstance(value, Tensor) and not value.is_complex():
        return value.detach().sum(dtype=torch.float64), value.numel()
    if isinstance(value, int | float | np.number | np.bool_ | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        return float(np.sum(value, dtype=np.float64)), int(np.size(value))
    raise InputError(
        f"orchestrator.log({name!r}, ...) was given a {type(value).__name__}. Give a number or a tensor, with or "
        "without count=, or else an image or a text."
    )


def add_rows(rows: Iterable[SumRow]) -> dict[str, list[float]]:
    """Each name's total and count. They are added in the batches' order, so no bit depends on which rank had which."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for _, name, (total, count) in sorted(rows, key=lambda row: row[0]):
        sums[name][0] += total
        sums[name][1] += count
    return dict(sums)


def means_of(sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sums.items() if count}


def first_of_each(media: Iterable[NumberedMedia]) -> list[Media]:
    first = {one.name: one for _, one in sorted(media, key=lambda pair: -pair[0])}
    return [first[name] for name in sorted(first)]


@dataclass
class StepLog:
    """The metrics of one logged step, some of which are still on the device."""

    numbers: dict[str, float] = field(default_factory=dict)
    """Those that the host knows, by their names in `metrics.jsonl`."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """A value, or a total and a count."""
    rest: Callable[[], dict[str, float]] = dict
    """Gathers the sums whose names are new, and the images and text. Every rank calls this, if any has some."""

    def start_copy(self) -> Callable[[], dict[str, float]]:
        """Return a function that reads the metrics, once the device has got to here."""
        flat = [tensor.reshape(-1).double() for tensor in self.tensors.values()]
        copied = torch.cat(flat).to("cpu", non_blocking=True) if flat else torch.empty(0)

        def read() -> dict[str, float]:
            parts = zip(self.tensors, copied.split([len(one) for one in flat]) if flat else (), strict=True)
            return self.numbers | means_of({name: [*part.tolist(), 1.0][:2] for name, part in parts})

        return read


class SharedLog:
    """Adds up what the ranks' micro-batches have logged.

    The names that all ranks know are rows of a table, which one small all-reduce adds on the device. A rank that meets
    another name says so in the step's statistics, and when those are read, all ranks learn it.
    """

    def __init__(self, world: World, names: Iterable[str], keep: Callable[[int, list[Media]], None]) -> None:
        self._world, self._names, self._keep = world, sorted(names), keep
        self._unshared: set[str] = set()  # a backward pass logs only after the statistics have left

    def needs_gather(self, own: LoggedValues) -> bool:
        return self._world.size > 1 and bool(own.media or (own.names() | self._unshared).difference(self._names))

    def add_up(self, step: int, own: LoggedValues, numbers: Sequence[int], strategy: Strategy) -> StepLog:
        """Add up a step's logged values. `numbers` are this rank's micro-batches. Every rank calls this."""
        world, log = self._world, StepLog()
        once, self._unshared = own.sums.pop(ONCE, {}), own.names()
        if world.size == 1:
            self._names = sorted(own.names())
        at_hand = [name for name, (number, _) in own.media.items() if number == ONCE or world.size == 1]
        self._keep(step, first_of_each(map(own.media.pop, at_hand)))
        if names := self._names:
            zeros = torch.zeros(len(names), 2, dtype=torch.float64, device=world.device)
            rows = [torch.stack([own.sums[number].get(name, zeros[0]) for name in names]) for number in numbers]
            log.tensors = dict(zip(map("train_{}".format, names), strategy.sum_micro_batches(rows, zeros), strict=True))
        log.tensors |= {f"train_{name}": pair for name, pair in once.items()}

        def rest() -> dict[str, float]:
            of_ranks = world.all_gather_object(own.rows(but=names))
            self._keep(step, first_of_each(one for part in world.gather(list(own.media.values())) for one in part))
            sums = add_rows(row for rows in of_ranks for row in rows)
            self._names = sorted({*self._names, *sums})
            return {f"train_{name}": mean for name, mean in means_of(sums).items()}

        log.rest = rest
        return log

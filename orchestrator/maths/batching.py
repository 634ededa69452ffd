"""How examples fall into steps, and a step's examples into micro-batches."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

REPRODUCIBLE_WORKERS = 8
"""The worker count that a reproducible run's automatic micro-batch is sized for, however many it really has."""


class Step(NamedTuple):
    """Optimizer step `number`, from 1, takes positions `start` up to `stop` of its epoch's order."""

    number: int
    epoch: int
    start: int
    stop: int


@dataclass(frozen=True)
class Stage:
    """Steps take `size` examples each, up to the first step that brings the run to `until` examples."""

    size: int
    until: int


@dataclass(frozen=True)
class StageSpan:
    """The steps of one stage, which may begin in the middle of an epoch."""

    train_examples: int
    size: int
    steps_before: int
    examples_before: int

    def examples_after(self, steps: int) -> int:
        if steps < self._first_epoch_end:
            return self.examples_before + (steps - self.steps_before) * self.size
        epochs, within = divmod(steps - self._first_epoch_end, ceil_divide(self.train_examples, self.size))
        return self.examples_before + self._left_in_epoch + epochs * self.train_examples + within * self.size

    def first_step_reaching(self, examples: int) -> int:
        wanted = max(examples - self.examples_before, 0)
        if wanted <= self._left_in_epoch:
            return self.steps_before + ceil_divide(wanted, self.size)
        epochs, within = divmod(wanted - self._left_in_epoch, self.train_examples)
        whole_epochs = epochs * ceil_divide(self.train_examples, self.size)
        return self._first_epoch_end + whole_epochs + ceil_divide(within, self.size)

    @cached_property
    def _left_in_epoch(self) -> int:
        return -self.examples_before % self.train_examples

    @cached_property
    def _first_epoch_end(self) -> int:
        return self.steps_before + ceil_divide(self._left_in_epoch, self.size)


@dataclass(frozen=True)
class Batching:
    """The map between steps and examples. Each epoch uses every example once, so its last batch may be short."""

    train_examples: int
    """The examples in an epoch, without any that `drop_last` leaves out."""
    global_batch_size: int
    ramp: tuple[Stage, ...] = ()
    """The stages before the last, whose size is `global_batch_size`."""

    @cached_property
    def steps_per_epoch(self) -> int:
        """The steps in an epoch of the last stage."""
        return ceil_divide(self.train_examples, self.global_batch_size)

    @cached_property
    def spans(self) -> list[StageSpan]:
        """One span for each stage. It has no steps if the stage before it overshot its end."""
        spans, steps, examples = [], 0, 0
        for stage in self.ramp:
            spans.append(StageSpan(self.train_examples, stage.size, steps, examples))
            steps = spans[-1].first_step_reaching(stage.until)
            examples = spans[-1].examples_after(steps)
        return [*spans, StageSpan(self.train_examples, self.global_batch_size, steps, examples)]

    def size_at(self, step: int) -> int:
        """The global batch of the step's stage, which the last step of an epoch may fall short of."""
        return self._span_of(step).size

    def step(self, number: int) -> Step:
        if self.ramp:
            span = self._span_of(number)
            size, (epoch, start) = span.size, divmod(span.examples_after(number - 1), self.train_examples)
        else:  # the same result, but quicker
            size, (epoch, steps) = self.global_batch_size, divmod(number - 1, self.steps_per_epoch)
            start = steps * size
        return Step(number, epoch, start, min(start + size, self.train_examples))

    def examples_after(self, steps: int) -> int:
        return self._span_of(steps).examples_after(steps)

    def step_sizes(self, total_steps: int) -> set[int]:
        """Every number of examples that a step of the run has."""
        numbers = set()
        for span in self.spans:
            epoch_ends = [(span.examples_before // self.train_examples + n) * self.train_examples for n in (1, 2)]
            first_end, second_end = map(span.first_step_reaching, epoch_ends)
            numbers |= {span.steps_before + 1, first_end, first_end + 1, second_end}
        return {step.stop - step.start for step in map(self.step, numbers) if step.number <= total_steps}

    def first_step_reaching(self, examples: Fraction | int) -> int:
        index = bisect_left(self.spans, examples, lo=1, key=lambda span: span.examples_before) - 1
        return self.spans[index].first_step_reaching(math.ceil(examples))

    def _span_of(self, step: int) -> StageSpan:
        spans = self.spans
        return spans[bisect_left(spans, step, lo=1, key=lambda span: span.steps_before) - 1] if self.ramp else spans[0]


def ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def assign_micro_batches(size: int, micro_batch_size: int, rank: int, workers: int) -> dict[int, slice]:
    """Cut `size` positions into numbered micro-batches, and return those dealt round-robin to `rank`."""
    return {
        number: slice(number * micro_batch_size, min((number + 1) * micro_batch_size, size))
        for number in range(rank, ceil_divide(size, micro_batch_size), workers)
    }


def accumulation_steps(size: int, micro_batch_size: int, workers: int) -> int:
    """The number of micro-batches that the busiest worker takes in a step of `size` examples."""
    return ceil_divide(ceil_divide(size, micro_batch_size), workers)


def idle_workers(global_batch_size: int, micro_batch_size: int, workers: int) -> int:
    return max(workers - ceil_divide(global_batch_size, micro_batch_size), 0)


def auto_micro_batch_size(global_batch_size: int, workers: int) -> int:
    """The global batch divided evenly among the workers, or one less if that would leave a worker idle."""
    size = ceil_divide(global_batch_size, workers)
    return max(size - 1, 1) if idle_workers(global_batch_size, size, workers) else size


def largest_even_part(size: int, fits: Callable[[int], bool]) -> int:
    """The size of the fewest equal parts of `size` that fit, or 1. Whatever is smaller than a fit must fit."""
    if size == 1 or fits(size):
        return size
    sizes = sorted({ceil_divide(size, parts) for parts in range(2, size + 1)})
    return sizes[max(bisect_left(sizes, True, key=lambda part: not fits(part)) - 1, 0)]

"""Learning rate schedules, scaling rules and intervals. Each is a function of the step, with no state to restore."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

from orchestrator.maths.batching import Batching

ScalingRule = Literal["linear", "sqrt"]
Shape = Literal["constant", "linear", "cosine", "wsd", "step", "plateau", "onecycle"]

EXPONENTS: dict[ScalingRule, float] = {"linear": 1.0, "sqrt": 0.5}

# Goyal et al. 2017 kept ImageNet's accuracy from a batch of 256 up to 8,192, and lost it beyond.
LARGEST_TESTED_BATCH = 8192
LARGEST_TESTED_RATIO = 32

ONE_CYCLE_RISE, ONE_CYCLE_START, ONE_CYCLE_END = 0.3, 1 / 25, 1 / 25e4  # the defaults of torch's OneCycleLR


def scaled_lr(lr: float, rule: ScalingRule, batch_size: int, from_batch_size: int) -> float:
    return float(lr * (batch_size / from_batch_size) ** EXPONENTS[rule])


def is_beyond_evidence(batch_size: int, from_batch_size: int) -> bool:
    """Whether a rule is stretched further, up or down, than it has been shown to hold."""
    ratio = batch_size / from_batch_size
    grows_past_tested_size = ratio > 1 and batch_size > LARGEST_TESTED_BATCH
    return grows_past_tested_size or max(ratio, 1 / ratio) > LARGEST_TESTED_RATIO


def stage_factor(size: int, batching: Batching, rule: ScalingRule | None) -> float:
    """The peak learning rate of a stage of this size, as a fraction of the last stage's."""
    limit = batching.train_examples
    return scaled_lr(1.0, rule, min(size, limit), min(batching.global_batch_size, limit)) if rule else 1.0


@dataclass(frozen=True)
class LrSchedule:
    """A linear warm-up, the peak, and then a decay over the last `decay_steps` or a drop after each milestone."""

    shape: Shape
    total_steps: int
    warmup_steps: int
    decay_steps: int
    final_ratio: float
    milestones: tuple[int, ...] = field(default=(), kw_only=True)
    drop: float = field(default=1.0, kw_only=True)

    def factor(self, step: int) -> float:
        """The fraction of the peak learning rate that a step, counted from 1, uses."""
        if self.shape == "onecycle":
            return self._one_cycle(step)
        dropped = max(self.drop ** bisect_left(self.milestones, step), self.final_ratio)
        if step <= self.warmup_steps:
            return dropped * self._work(step) / self._work(self.warmup_steps)
        if not self.decay_steps:
            return dropped
        # The decay reaches its end as the last step finishes, so no step is wasted at a learning rate of 0.
        decay_start = self._work(self.total_steps - self.decay_steps)
        decayed = self._work(step - 1) - decay_start
        if decayed <= 0:
            return dropped
        progress = decayed / (self._work(self.total_steps) - decay_start)
        left = _cosine(progress) if self.shape == "cosine" else 1 - progress
        return self.final_ratio + (1 - self.final_ratio) * left

    def _one_cycle(self, step: int) -> float:
        first, now, last = self._work(1), self._work(step), self._work(self.total_steps)
        peak = self._work(self.warmup_steps) if self.warmup_steps else ONE_CYCLE_RISE * last
        if now <= peak:
            return 1 - (1 - ONE_CYCLE_START) * _cosine((now - first) / (peak - first) if peak > first else 1)
        end = self.final_ratio or ONE_CYCLE_END
        return end + (1 - end) * _cosine((now - peak) / (last - peak))

    def _work(self, steps: int) -> int:
        """The schedule's progress after `steps` steps, in its own unit."""
        return steps


def _cosine(progress: float) -> float:
    """Half a cosine wave, which falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class StagedLrSchedule(LrSchedule):
    """A schedule that advances by examples, and scales the last stage's learning rate to each stage."""

    batching: Batching
    rule: ScalingRule | None

    def factor(self, step: int) -> float:
        return super().factor(step) * stage_factor(self.batching.size_at(step), self.batching, self.rule)

    def _work(self, steps: int) -> int:
        return self.batching.examples_after(steps)


@dataclass(frozen=True)
class EverySteps:
    steps: int

    def is_due(self, step: int) -> bool:
        return step % self.steps == 0


@dataclass(frozen=True)
class EveryExamples:
    """An interval that is due at the first step that reaches each multiple of `examples`."""

    examples: Fraction
    batching: Batching

    def is_due(self, step: int) -> bool:
        before, after = self.batching.examples_after(step - 1), self.batching.examples_after(step)
        numerator, denominator = self.examples.as_integer_ratio()
        return after * denominator // numerator > before * denominator // numerator


Interval = EverySteps | EveryExamples

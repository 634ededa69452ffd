"""A run's schedule: its durations in steps, and the steps at which it logs, evaluates and saves."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from orchestrator.config.durations import PERCENT, Duration
from orchestrator.config.schema import DEFAULT_FACTOR, Config
from orchestrator.errors import InputError
from orchestrator.maths.batching import Batching
from orchestrator.maths.schedules import EveryExamples, EverySteps, Interval, LrSchedule, StagedLrSchedule
from orchestrator.run_context import Context
from orchestrator.store.records import Plan

_MILESTONES = [Duration(Fraction(percent), PERCENT) for percent in (50, 75)]


@dataclass(frozen=True)
class Units:
    """Converts between the units of one run. A percentage is of its steps, or with stages of its examples."""

    batching: Batching
    tokens_per_example: float | None
    total_steps: int = 0

    @classmethod
    def of(cls, plan: Plan) -> "Units":
        return cls(plan.batching, plan.tokens_per_example or plan.mean_tokens, plan.total_steps)

    def steps(self, duration: Duration, key: str) -> int:
        """The first step that reaches the duration."""
        if duration.unit == "steps":
            return int(duration.amount)
        if duration.unit == PERCENT and not self.batching.ramp:
            return math.ceil(self.total_steps * duration.amount / 100)
        return self.batching.first_step_reaching(self.examples(duration, key))

    def last_steps(self, duration: Duration, key: str) -> int:
        """How many steps at the end of the run it takes to cover the duration."""
        if duration.unit == "steps" or not self.batching.ramp:
            return self.steps(duration, key)
        start = self.batching.examples_after(self.total_steps) - self.examples(duration, key)
        if start < 0:
            return self.total_steps + self.batching.first_step_reaching(-start)
        return self.total_steps - self.batching.first_step_reaching(math.floor(start) + 1) + 1

    def interval(self, duration: Duration, key: str) -> Interval:
        if duration.unit == "steps" or (duration.unit == PERCENT and not self.batching.ramp):
            return EverySteps(self.steps(duration, key))
        return EveryExamples(self.examples(duration, key), self.batching)

    def examples(self, duration: Duration, key: str) -> Fraction:
        """The duration in examples. Its unit must not be steps."""
        if duration.unit == PERCENT:
            return self.batching.examples_after(self.total_steps) * duration.amount / 100
        if duration.unit == "epochs":
            return duration.amount * self.batching.train_examples
        if duration.unit == "examples":
            return duration.amount
        if not self.tokens_per_example:
            raise InputError(
                f"{key}: tokens need a task with a fixed tokens_per_example. Use epochs, steps or examples.",
                key=key,
            )
        return duration.amount / Fraction(self.tokens_per_example).limit_denominator()


def milestones_of(config: Config, plan: Plan) -> tuple[int, ...]:
    """The steps after which the schedule `step` lowers the learning rate."""
    given = _MILESTONES if config.optimizer.milestones is None else config.optimizer.milestones
    steps = [Units.of(plan).steps(one, "optimizer.milestones") for one in given]
    return tuple(sorted(steps)) if config.optimizer.schedule == "step" else ()


def unfreezing_steps(config: Config, plan: Plan) -> list[int]:
    """The step after which each entry of `task.unfreeze` takes effect."""
    return [Units.of(plan).steps(entry.after, "task.unfreeze") for entry in config.task.unfreeze]


def context_at(step: int, config: Config, plan: Plan) -> Context:
    # The length is the config's, since `verify` pauses a run by giving it a shorter plan.
    total_steps = Units.of(plan).steps(config.training.duration, "training.duration")
    return Context(step, plan.batching.step(step).epoch if step else 0, total_steps, plan.steps_per_epoch)


class NoiseSteps:
    """The steps that measure the noise scale, which takes at least two micro-batches."""

    def __init__(self, config: Config, plan: Plan) -> None:
        every = config.training.noise_scale
        self._interval = Units.of(plan).interval(every, "training.noise_scale") if every else None
        self._batching, self._micro_batch_size = plan.batching, plan.micro_batch_size

    def is_due(self, step: int) -> bool:
        if self._interval is None or not self._is_split(step):
            return False
        # An interval in epochs always falls on an epoch's short last batch, so the step before may stand in.
        return self._interval.is_due(step) or (self._interval.is_due(step + 1) and not self._is_split(step + 1))

    def _is_split(self, number: int) -> bool:
        step = self._batching.step(number)
        return step.stop - step.start > self._micro_batch_size


class Schedule:
    """What is due at each step. Every rank works it out alone and gets the same answer."""

    follows_scheduler = True
    """Whether the task's own scheduler is used, if it has one."""

    def __init__(self, config: Config, plan: Plan) -> None:
        self.batching = plan.batching
        self.total_steps = plan.total_steps
        optimizer, saving = config.optimizer, config.checkpoints.every
        phases = (optimizer.schedule, plan.total_steps, plan.warmup_steps, plan.decay_steps, optimizer.final_lr_ratio)
        lr = StagedLrSchedule(*phases, self.batching, plan.scaling_rule) if plan.stages else LrSchedule(*phases)
        self.lr = replace(lr, milestones=milestones_of(config, plan), drop=optimizer.factor or DEFAULT_FACTOR)
        units = Units.of(plan)
        self._logging = units.interval(config.training.log_every, "training.log_every")
        self._evaluating = units.interval(config.evaluation.every, "evaluation.every")
        self._saving = units.interval(saving, "checkpoints.every") if saving.seconds is None else None
        intervals = config.evaluation.intervals.items()
        self._costly = {name: units.interval(every, f"evaluation.intervals.{name}") for name, every in intervals}
        self._has_validation = plan.validation_examples > 0

    def logs_at(self, step: int) -> bool:
        return step == self.total_steps or self._logging.is_due(step)

    def evaluates_at(self, step: int) -> bool:
        is_due = step == self.total_steps or self._evaluating.is_due(step)
        return self._has_validation and (is_due or any(interval.is_due(step) for interval in self._costly.values()))

    def sets_left_out(self, step: int) -> list[str]:
        """The validation sets with an interval of their own that an evaluation at this step passes over."""
        return [
            name for name, interval in self._costly.items() if not (step == self.total_steps or interval.is_due(step))
        ]

    def saves_at(self, step: int) -> bool:
        return step == self.total_steps or (self._saving is not None and self._saving.is_due(step))

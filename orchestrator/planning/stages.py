"""The stages of a batch-size ramp, in examples."""

import math
from fractions import Fraction

from orchestrator.config.durations import PERCENT, Duration
from orchestrator.config.schema import TrainingConfig
from orchestrator.data.streams import ENDLESS
from orchestrator.errors import InputError
from orchestrator.maths.batching import Batching, Stage
from orchestrator.planning.survey import Survey
from orchestrator.planning.timetable import Units
from orchestrator.words import counted

KEY = "training.global_batch_size"


def in_examples(size: int | Duration, survey: Survey, key: str) -> int:
    """A batch size in tokens becomes the nearest whole number of examples."""
    if isinstance(size, int):
        return size
    if not survey.tokens_per_example:
        raise InputError(f"{key}: tokens need a task with a fixed tokens_per_example. Give examples.", key=key)
    if size.amount < survey.tokens_per_example:
        raise InputError(f"{key}: {size} is less than one example of {survey.tokens_per_example:,}.", key=key)
    return round(size.amount / survey.tokens_per_example)


def ramp_of(training: TrainingConfig, survey: Survey) -> tuple[Stage, ...]:
    """The stages before the last."""
    ramp: list[Stage] = []
    before = Fraction(0)
    for number, stage in enumerate(training.stages[:-1], 1):
        assert stage.until is not None
        until = _end(stage.until, training.duration, survey)
        if until <= before:
            raise InputError(
                f"{KEY}: stage {number} ends at {stage.until} ({counted(float(until), 'example')}), which is not after "
                f"stage {number - 1} ({counted(float(before), 'example')}). Each until counts from the run's start.",
                key=KEY,
            )
        ramp.append(Stage(in_examples(stage.size, survey, KEY), math.ceil(until)))
        before = until
    return tuple(ramp)


def _end(until: Duration, duration: Duration, survey: Survey) -> Fraction:
    units = Units(Batching(survey.sizes["train"], 1), survey.tokens_per_example)
    if until.unit == "epochs" and survey.sizes["train"] == ENDLESS:
        raise InputError(f"{KEY}: the training stream has no __len__, so it has no epochs. Use examples or %.", key=KEY)
    if until.unit != PERCENT:
        return units.examples(until, KEY)
    if duration.unit == "steps":
        raise InputError(
            f"{KEY}: {until} is a share of the run's examples, and how many {duration} hold depends on the stages. "
            "Give training.duration in examples, tokens or epochs.",
            key=KEY,
        )
    return units.examples(duration, "training.duration") * until.amount / 100

"""Durations such as "20 epochs", "15B tokens" or "10 minutes", and batch sizes and stages, which are given in them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationError

from orchestrator.config.fields import Auto, Count, any_case, parse_number, parse_whole_number, written_as
from orchestrator.errors import did_you_mean

WORK_UNITS = ("epochs", "steps", "examples", "tokens")
SECONDS_IN = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}
PERCENT = "%"

_BUDGET_UNITS = (*WORK_UNITS, PERCENT, "trials", *SECONDS_IN)
_SPELLINGS = {
    "epochs": ("epoch",),
    "steps": ("step",),
    "examples": ("example", "sample", "samples"),
    "tokens": ("token",),
    "trials": ("trial",),
    "seconds": ("second", "sec", "secs", "s"),
    "minutes": ("minute", "min", "mins"),
    "hours": ("hour", "hr", "hrs", "h"),
    "days": ("day", "d"),
    PERCENT: ("percent",),
}
_UNIT_OF = {word: unit for unit, words in _SPELLINGS.items() for word in (unit, *words)}
_AMOUNT_AND_UNIT = re.compile(r"(?P<amount>[-\d.][\d.,_ ]*(?:e[+-]?\d+)?(?:\s*[kmbt]\b)?)\s*(?P<unit>.*)")
_COUNT: TypeAdapter[int] = TypeAdapter(Count)

_STAGE_KEYS = ("size", "until")
_UNTIL_UNITS = ("examples", "tokens", "epochs", PERCENT)
_STAGES_EXAMPLE = "as in [{size: 64, until: 20%}, {size: 256}]"


@dataclass(frozen=True)
class Duration:
    """An amount with its unit."""

    amount: Fraction
    unit: str

    @property
    def seconds(self) -> float | None:
        """The length in seconds, or None where this is an amount of work."""
        return float(self.amount * SECONDS_IN[self.unit]) if self.unit in SECONDS_IN else None

    def __str__(self) -> str:
        return format(self)

    def __format__(self, separator: str) -> str:
        amount = format(int(self.amount) if self.amount.denominator == 1 else float(self.amount), separator)
        if self.unit == PERCENT:
            return amount + PERCENT
        return f"{amount} {self.unit.removesuffix('s') if self.amount == 1 else self.unit}"


@dataclass(frozen=True)
class StageConfig:
    """One stage of a global batch that changes during the run."""

    size: int | Duration
    until: Duration | None
    """Counted from the start of the run. None for the last stage."""


def parse_duration(value: Any, units: tuple[str, ...], allow_zero: bool = False) -> Duration:
    """Read a duration in one of these units, or raise ValueError with the reason."""
    text = str(value).strip().lower()
    example = f"Use {', '.join(units[:-1])} or {units[-1]}"
    match = _AMOUNT_AND_UNIT.fullmatch(text)
    if match is None:
        raise ValueError(f"expected a number and a unit, not {value!r}. {example}.")
    amount_text, word = match["amount"].strip(), match["unit"]
    if amount_text.startswith("-"):
        raise ValueError(f"{value} is negative.")
    if not word:
        if allow_zero and parse_number(amount_text) == 0:
            return Duration(Fraction(0), "steps")
        raise ValueError(f'{value} what? {example}, as in "{amount_text.rstrip("m ")} {units[0]}".')
    if word not in _UNIT_OF:
        raise ValueError(f"{word!r} is not a unit. {example}.{did_you_mean(word, units)}")
    unit = _UNIT_OF[word]
    if unit not in units:
        raise ValueError(f"this cannot be given in {unit}. {example}.")
    is_whole = unit in ("steps", "examples", "tokens", "trials")
    amount = Fraction(parse_whole_number(amount_text)) if is_whole else parse_number(amount_text)
    if amount == 0 and not allow_zero:
        raise ValueError("this must be more than 0.")
    return Duration(amount, unit)


def _parse_batch_size(value: Any) -> int | Duration:
    """Read a number of examples as an int, or a number of tokens as a `Duration`."""
    if not re.search("token|ample", str(value).lower()):
        return _COUNT.validate_python(value)
    size = parse_duration(value, ("examples", "tokens"))
    return int(size.amount) if size.unit == "examples" else size


def _amount_in(*units: str) -> dict[str, Any]:
    """The JSON Schema of a duration. It leaves the finer faults of the number to `parse_duration`."""
    spellings = any_case(spelling for spelling, unit in _UNIT_OF.items() if unit in units)
    return {
        "type": "string",
        "pattern": rf"^\s*[\d.][-+\d.,_ eE]*\s*([kKmMbBtT]\b\s*)?{spellings}\s*$",
        "patternErrorMessage": f"Expected a number and one of {', '.join(units)}.",
    }


def _duration_in(*units: str, allow_zero: bool = False) -> PlainValidator:
    zero = [{"type": ["number", "string"], "minimum": 0, "maximum": 0, "pattern": r"^[\s0.]+$"}] if allow_zero else []
    return PlainValidator(lambda value: parse_duration(value, units, allow_zero), written_as(_amount_in(*units), *zero))


def _budget(value: Any) -> Duration | str:
    return "auto" if str(value).strip().lower() == "auto" else parse_duration(value, _BUDGET_UNITS)


def _size_or_stages(value: Any) -> int | Duration | list[StageConfig]:
    if not isinstance(value, list | Mapping):
        return _parse_batch_size(value)
    if not (value and all(isinstance(stage, Mapping) for stage in value)):
        raise ValueError(f"expected one size or a list of stages, {_STAGES_EXAMPLE}.")
    stages = []
    for number, given in enumerate(value, 1):
        try:
            stages.append(_stage(given, is_last=number == len(value)))
        except ValueError as error:
            raise ValueError(f"stage {number}: {error}") from None
    return stages if len(stages) > 1 else stages[0].size


def _stage(given: Mapping[Any, Any], is_last: bool) -> StageConfig:
    for key in map(str, given):
        if key[:1].isdecimal():
            raise ValueError("between braces a comma ends the value. Write 1024 or 1_024, not 1,024.")
        if key not in _STAGE_KEYS:
            raise ValueError(
                f"{key} is not a setting of a stage, only size and until are.{did_you_mean(key, _STAGE_KEYS)}"
            )
    size, until = given.get("size"), given.get("until")
    if size is None:
        raise ValueError(f"size is missing. Give it in examples or tokens, {_STAGES_EXAMPLE}.")
    if is_last and until is not None:
        raise ValueError("the last stage lasts until the run ends, so remove its until, or add a stage after it.")
    if not is_last and until is None:
        raise ValueError(f"until is missing. Every stage but the last says where it ends, {_STAGES_EXAMPLE}.")
    return StageConfig(_size(size), None if is_last else _until(until))


def _size(value: Any) -> int | Duration:
    if isinstance(value, float) and value < 1000:  # YAML has already read 2.000 as 2
        raise ValueError("write its size as a whole number without a point.")
    try:
        return _parse_batch_size(value)
    except ValidationError:
        raise ValueError(f"size must be a whole number from 1 up, or a number of tokens, not {value!r}.") from None


def _until(value: Any) -> Duration:
    try:
        is_in_steps = parse_duration(value, (*WORK_UNITS, PERCENT)).unit == "steps"
    except ValueError:
        is_in_steps = False
    if is_in_steps:
        raise ValueError("until cannot be in steps, whose size the stages change. Use examples, tokens, epochs or %.")
    try:
        return parse_duration(value, _UNTIL_UNITS)
    except ValueError as error:
        raise ValueError(f"until: {error}") from None


def _as_written(value: int | Duration | list[StageConfig]) -> Any:
    if not isinstance(value, list):
        return value if isinstance(value, int) else str(value)
    return [{"size": _as_written(one.size)} | ({"until": str(one.until)} if one.until else {}) for one in value]


_as_text = PlainSerializer(str, return_type=str)
_STAGE_AS_WRITTEN = {
    "type": "object",
    "properties": {
        "size": {"type": ["number", "string"], "description": "the stage's global batch, in examples or tokens"},
        "until": _amount_in(*_UNTIL_UNITS) | {"type": ["string", "null"], "description": "where the stage ends"},
    },
    "additionalProperties": False,
}

# Whatever decides the weights is an amount of work: time would tie the result to the hardware.
Work = Annotated[Duration, _duration_in(*WORK_UNITS), _as_text]
WorkOrPercent = Annotated[Duration, _duration_in(*WORK_UNITS, PERCENT), _as_text]
WorkOrZero = Annotated[Duration, _duration_in(*WORK_UNITS, PERCENT, allow_zero=True), _as_text]
Time = Annotated[Duration, _duration_in("minutes", "hours", "days", "seconds"), _as_text]
AnyDuration = Annotated[Duration, _duration_in(*SECONDS_IN, *WORK_UNITS, PERCENT), _as_text]
Budget = Annotated[
    Duration | Literal["auto"], PlainValidator(_budget, Auto | written_as(_amount_in(*_BUDGET_UNITS))), _as_text
]
BatchSize = Annotated[
    int | Duration,
    PlainValidator(_parse_batch_size, Count | written_as(_amount_in("examples", "tokens"))),
    PlainSerializer(_as_written),
]
"""Examples, or a number of tokens."""
SizeOrStages = Annotated[
    int | Duration | list[StageConfig],
    PlainValidator(_size_or_stages, BatchSize | written_as({"type": "array", "items": _STAGE_AS_WRITTEN})),
    PlainSerializer(_as_written),
]
"""A list has at least two stages: one stage alone is read as its size."""

"""Building blocks of the schema, which read values as people type them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic.fields import FieldInfo

from orchestrator.errors import did_you_mean

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_NUMBER = re.compile(
    r"(?P<digits>(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+)"
    r"(?P<exponent>e[+-]?\d{1,2})?\s*(?P<multiplier>[kmbt]?)"
)


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _read_empty_values(cls, given: Any) -> Any:
        """Take Python's None for null, and a heading with nothing under it for no options."""
        if not isinstance(given, dict):
            return given
        optional = [name for name, field in cls.model_fields.items() if NoneType in get_args(field.annotation)]
        nulls = {name: None for name in optional if given.get(name) in ("None", "none")}
        return {name: value for name, value in (given | nulls).items() if (name, value) != ("options", None)}


def parse_number(text: str) -> Fraction:
    """Read 1000, 1_000, 1,000, 1e3 or 1k, exactly."""
    match = _NUMBER.fullmatch(text.strip().lower())
    if match is None:
        hint = " Write decimals with a point." if re.fullmatch(r"\d+,\d+", text.strip()) else ""
        raise ValueError(f"{text!r} is not a number.{hint}")
    digits = re.sub("[, _]", "", match["digits"])
    return Fraction(digits + (match["exponent"] or "")) * _MULTIPLIERS[match["multiplier"]]


def parse_whole_number(text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text.strip()):
        raise ValueError(f"{text} could be read two ways. Write a whole number without a point.")
    number = parse_number(text)
    if number.denominator != 1:
        raise ValueError(f"{text} is not a whole number.")
    return int(number)


def _whole(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number, not {str(value).lower()}.")
    return parse_whole_number(value) if isinstance(value, str) else value


def _real(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}.")
    if isinstance(value, str) and re.fullmatch(r"-?\d+,\d+(e-?\d+)?", value):
        raise ValueError(f"{value} has a comma. Write decimals with a point, as in {value.replace(',', '.')}.")
    return value


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(f"expected a finite number, not {value}.")
    return value


def _text(value: Any) -> Any:
    """Take a number or a path as text: YAML reads a column called 2024 as a number."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return str(value) if is_number or isinstance(value, Path) else value


def any_case(words: Iterable[str]) -> str:
    """A pattern that matches these words in any letter case, since JSON Schema's patterns take no flags."""
    spelt = (
        "".join(f"[{c}{c.upper()}]" if c.isalpha() else re.sub(r"[.|\\]", r"\\\g<0>", c) for c in word)
        for word in words
    )
    return f"({'|'.join(spelt)})"


def written_as(*schemas: dict[str, Any]) -> Any:
    """The `json_schema_input_type` of a validator that reads any of these JSON Schemas."""
    return Annotated[Any, WithJsonSchema({"anyOf": list(schemas)})]


def word(*choices: str, aliases: Iterable[str] = ()) -> dict[str, Any]:
    """The JSON Schema of a choice. An editor offers the choices, and accepts them and the aliases in any case."""
    pattern = rf"^\s*{any_case([*choices, *aliases])}\s*$"
    return {"anyOf": [{"enum": list(choices)}, {"type": "string", "pattern": pattern}]}


def one_of(*choices: str, aliases: Mapping[str, str] | None = None) -> BeforeValidator:
    """A validator that accepts these words in any letter case."""

    def choose(value: Any) -> str:
        given = str(value).strip().lower()
        given = (aliases or {}).get(given, given)
        if given not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}.{did_you_mean(given, choices)}")
        return given

    null = [{"type": "null"}] if "none" in choices else []  # whose text is "None"
    return BeforeValidator(choose, written_as(word(*choices, aliases=aliases or ()), *null))


def read_auto_or_count(value: Any) -> int | str:
    if str(value).strip().lower() == "auto":
        return "auto"
    if not re.match(r"\s*[1-9]", str(value)):
        raise ValueError(f"expected auto or a whole number from 1 up, not {value!r}.")
    return parse_whole_number(str(value))


Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(gt=0)]
Real = Annotated[float, BeforeValidator(_real), AfterValidator(_finite)]
Text = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
Auto = written_as(word("auto"))

auto_or_count = BeforeValidator(read_auto_or_count, Count | Auto)


def settings_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key of a section with its field, its subsections' included."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for member in (field.annotation, *get_args(field.annotation)):
            if isinstance(member, type) and issubclass(member, Section):
                yield from settings_of(member, f"{prefix}{name}.")

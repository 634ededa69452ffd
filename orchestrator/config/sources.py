"""The sources of a mixture: the list that `data.train` may hold, and the names by which they are logged."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Annotated, Any

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, field_validator

from orchestrator.config.fields import Real, Section, Text
from orchestrator.errors import did_you_mean

_EXAMPLE = "[{path: a, weight: 0.7}, {path: b, weight: 0.3}]"


class Source(Section):
    """One entry of a mixture."""

    path: Text = Field(description="a file, folder, glob or URI")
    weight: Annotated[Real, Field(gt=0)] | None = Field(
        default=None, description="its fraction of the sampled examples. Without weights, it is proportional to size"
    )
    name: Text | None = Field(default=None, description="as in `val_<name>_loss`. By default it comes from the path")
    subset: Text | None = Field(default=None, description="replaces `data.subset` for this source")
    split: Text | None = Field(default=None, description="replaces `data.splits.train` for this source")

    @field_validator("name")
    @classmethod
    def _fits_in_a_metric(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"\w+", name):
            raise ValueError(f"{name!r} would be part of a metric's name. Use letters, digits and _.")
        return name


def map_locations(value: Any, change: Callable[[str], str]) -> Any:
    """The plain value of a data setting, with each location in it changed."""
    if isinstance(value, list):
        return [map_locations(source, change) for source in value]
    if isinstance(value, Mapping) and "path" in value:
        return {**value, "path": map_locations(value["path"], change)}
    return change(value) if isinstance(value, str) else value


def _location_or_sources(value: Any, read: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, Mapping):
        raise ValueError(f"expected a path, or a whole list of sources such as {_EXAMPLE}.")
    if not isinstance(value, list | tuple):
        try:
            return read(value)
        except ValidationError:
            raise ValueError(f"expected a path, or a list of sources, not {value!r}.") from None
    if not value:
        raise ValueError(f"the list is empty. Give a path, or sources such as {_EXAMPLE}.")
    sources = [_source(given, number) for number, given in enumerate(value, 1)]
    lacking = [source.path for source in sources if source.weight is None]
    if 0 < len(lacking) < len(sources):
        raise ValueError(f"{lacking[0]} has no weight. Give every source one, or none to draw them by their sizes.")
    return _named(sources)


def _source(given: Any, number: int) -> Source:
    try:
        return Source.model_validate(given if isinstance(given, Mapping | Source) else {"path": given})
    except ValidationError as error:
        detail = max(error.errors(), key=lambda one: one["type"] == "extra_forbidden")
    field, fields = str(detail["loc"][0]), list(Source.model_fields)
    match detail["type"]:
        case "extra_forbidden":
            problem = f"{field} is not a setting.{did_you_mean(field, fields)} A source has {', '.join(fields)}."
        case "missing":
            problem = f"{field} is missing."
        case "value_error":
            problem = f"{field}: {detail['ctx']['error']}"
        case _:
            problem = f"{field} must be {'a number above 0' if field == 'weight' else 'text'}, not {detail['input']!r}."
    raise ValueError(f"source {number}: {problem}")


def _named(sources: Sequence[Source]) -> list[Source]:
    """Fill in the names. They are stored with the config, so they stay when a path moves."""
    names = []
    for source in sources:
        last, own = _path_words(source)[-1], _words(source)
        alike = [_words(other) for other in sources if _path_words(other)[-1] == last and not other.name]
        shared = sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*alike, strict=False)))
        names.append(source.name or ("_".join(own[shared:]) if len(alike) > 1 else "") or last)
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{count} sources are called {name}. Give each a name of its own, as in {{path: a, name: web}}."
        )
    return [source.model_copy(update={"name": name}) for source, name in zip(sources, names, strict=True)]


def _words(source: Source) -> list[str]:
    return [*_path_words(source), *(re.sub(r"\W+", "_", part) for part in (source.subset, source.split) if part)]


def _path_words(source: Source) -> list[str]:
    """The parts of the path, less extensions, wildcards and a revision."""
    path = re.sub(r"\?\w+=.*|@[^/]*", "", source.path.rpartition("://")[2])
    path = re.sub(r"(\.[A-Za-z]\w*)+$", "", path)
    return [word for part in path.split("/") if (word := "_".join(re.findall(r"[^\W_]+", part)))] or ["source"]


LocationOrSources = Annotated[
    Text | list[Source] | None, WrapValidator(_location_or_sources, Text | list[Source | Text] | None)
]

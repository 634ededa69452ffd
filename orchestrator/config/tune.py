"""The `tune` section, which only the `tune` command reads."""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from orchestrator.config.data import listed_sizes
from orchestrator.config.durations import BatchSize, Budget
from orchestrator.config.fields import Auto, Count, Real, Section, Text, auto_or_count, one_of, written_as
from orchestrator.errors import did_you_mean

MAX_BATCH_SIZES, MAX_REPEATS = 16, 100
_KINDS = ("choice", "grid", "uniform", "log_uniform")
_SPELLINGS = {"loguniform": "log_uniform", "choices": "choice", "grid_search": "grid"}
_MappingOrEmpty = written_as({"maxLength": 0, "maxItems": 0, "maximum": 0})


class Range(Section):
    """The values that one setting may take."""

    choice: Annotated[list[Any], Field(min_length=1)] | None = None
    grid: Annotated[list[Any], Field(min_length=1)] | None = None
    uniform: tuple[Real, Real] | None = None
    log_uniform: tuple[Real, Real] | None = None
    whole: bool = False

    @property
    def values(self) -> list[Any] | None:
        return self.choice or self.grid

    @property
    def bounds(self) -> tuple[float, float] | None:
        return self.uniform or self.log_uniform

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}.")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError(f"write the bounds as [lowest, highest], not {list(self.bounds)}.")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError("log_uniform needs bounds above 0.")
        if self.whole and not (self.bounds and all(bound.is_integer() for bound in self.bounds)):
            raise ValueError("whole needs uniform or log_uniform with whole bounds.")
        return self


def searched_setting(key: str) -> str:
    """The setting that `tune.space.data.train.grid` or `tune.repeat.data.train` has values for.

    The path of a source in a mixture belongs to `data.train`. Other keys stay.
    """
    if "data.train." in key:
        key = key.removesuffix(".path")
    if key.startswith("tune.space."):
        return key.removeprefix("tune.space.").rpartition(".")[0]
    return key.removeprefix("tune.repeat.")


def _kind(word: Any) -> str:
    word = str(word).lower().replace("-", "_")
    return _SPELLINGS.get(word, word)


def _ranges(given: Any, prefix: str = "") -> dict[str, dict[str, Any] | None]:
    """Map each dotted key to its range. Keys may be dotted or nested, as an override makes them."""
    if not isinstance(given, Mapping):
        raise ValueError("expected settings with their ranges, as in optimizer.lr: {log_uniform: [1e-4, 1e-2]}.")
    ranges: dict[str, dict[str, Any] | None] = {}
    for name, value in given.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and any(_kind(word) in _KINDS for word in value):
            ranges[key] = _validated_range(key, {_kind(word): member for word, member in value.items()})
        elif isinstance(value, Mapping):
            ranges |= _ranges(value, f"{key}.")
        elif value is None:
            ranges[key] = None
        else:
            raise ValueError(
                f"{key} needs one of {', '.join(_KINDS)}, as in {{choice: [1, 2]}}.{did_you_mean(str(name), _KINDS)}"
            )
    return ranges


def _space(given: Any) -> dict[str, dict[str, Any]]:
    """Read `tune.space`. An override of null takes a setting out."""
    return {key: values for key, values in _ranges(given or {}).items() if values is not None}


def _validated_range(key: str, given: dict[str, Any]) -> dict[str, Any]:
    try:
        return Range.model_validate(given).model_dump(mode="json", exclude_defaults=True)
    except ValidationError as error:
        detail = error.errors()[0]
        problem = detail.get("ctx", {}).get("error") or f"{detail['loc'][0]}: {detail['msg'].lower()}."
        raise ValueError(f"{key}: {problem}") from None


def _repeated(given: Any, prefix: str = "") -> dict[str, list[Any] | None]:
    if not isinstance(given, Mapping):
        raise ValueError("expected settings with a list of values each, as in training.seed: [0, 1, 2].")
    lists: dict[str, list[Any] | None] = {}
    for name, values in given.items():
        key = f"{prefix}{name}"
        if isinstance(values, Mapping):
            lists |= _repeated(values, f"{key}.")
        elif values is None or (isinstance(values, list | tuple) and values):
            lists[key] = values and list(values)
        else:
            raise ValueError(f"{key} needs a list of values in brackets, as in [0, 1, 2].")
    return lists


def _repeat(given: Any) -> dict[str, list[Any]]:
    """Read `tune.repeat`. Keys may be dotted or nested, and an override of null takes a setting out."""
    return {key: values for key, values in _repeated(given or {}).items() if values is not None}


def _repeat_axes(repeat: Mapping[str, list[Any]]) -> list[list[dict[str, Any]]]:
    """The lists that are combined. Those of `data` are one, or a fold would be validated on another's training data."""
    data = {key: values for key, values in repeat.items() if key.startswith("data.")}
    if len({len(values) for values in data.values()}) > 1:
        raise ValueError(f"{' and '.join(data)} are taken together, fold by fold. Give each as many values.")
    folds = [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
    others = [[{key: value} for value in values] for key, values in repeat.items() if key not in data]
    return [folds, *others] if folds else others


def _auto_is_null(value: Any) -> Any:
    return None if str(value).strip().lower() == "auto" else value


class TuneConfig(Section):
    goal: Annotated[Literal["auto", "model", "speed"], one_of("auto", "model", "speed")] = Field(
        default="auto",
        description="`model` is [the best model](tune.md) from your run, and `speed` [the quickest way to a "
        "target](tune-speed.md). `auto` is `speed` where `tune.target` or `tune.start_from` is set",
    )
    batch_sizes: Annotated[
        list[BatchSize] | None,
        BeforeValidator(listed_sizes),
        BeforeValidator(_auto_is_null, Auto | BatchSize | list[BatchSize] | None),
    ] = Field(
        default=None,
        description="up to 16 sizes, in examples or tokens. `auto` starts from the config's size, and halves and "
        "doubles it",
        json_schema_extra={"default": "auto"},
    )
    target: Annotated[Real | None, BeforeValidator(_auto_is_null, Auto | Real | None)] = Field(
        default=None,
        description="for `speed`, the value of `evaluation.monitor` that each batch size must reach. `auto` finds one "
        "from a short first run",
        json_schema_extra={"default": "auto"},
    )
    budget: Budget = Field(
        default="auto",
        description="the limit of the whole search: a duration, or a number of `trials`. `auto` is [sized to the "
        "run](tune.md#the-budget), or 20 trials with `tune.space`",
    )
    start_from: Text | None = Field(
        default=None,
        description="for `speed`, a run from whose newest checkpoint the trials start. It needs the same task, data, "
        "seed and optimizer",
    )
    space: Annotated[dict[str, dict[str, Any]], BeforeValidator(_space, _MappingOrEmpty)] = Field(
        default={},
        description="[settings to search](search.md) in place of the batch size, each with its range, as in "
        "`optimizer.lr: {log_uniform: [1e-4, 1e-2]}`",
    )
    repeat: Annotated[dict[str, list[Any]], BeforeValidator(_repeat, _MappingOrEmpty)] = Field(
        default={},
        description="[seeds or folds](search.md#seeds-and-folds) on which every candidate is run, as in "
        "`training.seed: [0, 1, 2]`. Candidates are then ranked by their mean",
    )
    search: Annotated[Literal["random", "optuna"], one_of("random", "optuna")] = Field(
        default="random",
        description="how `tune.space` is sampled: `random`, or `optuna` for its TPE sampler. That needs `pip install "
        "optuna`, and takes no `grid`",
    )
    prune: bool = Field(
        default=True,
        description="stops trials that are far behind, for `speed` and for [`tune.space`](search.md). With "
        "`tune.repeat`, nothing is pruned",
    )
    trial_workers: Count = Field(default=1, description="the workers of one trial")
    concurrency: Annotated[int | Literal["auto"], auto_or_count] = Field(
        default="auto",
        description="the maximum number of trials at a time. `auto` fills `resources.workers`, or else every GPU, or "
        "up to 4 CPU cores",
    )

    @property
    def ranges(self) -> dict[str, Range]:
        return {key: Range.model_validate(given) for key, given in self.space.items()}

    @property
    def repeats(self) -> list[dict[str, Any]]:
        """The settings of each run of a candidate. Without `repeat` there is one, which is empty."""
        combinations = itertools.product(*_repeat_axes(self.repeat))
        return [{key: value for part in parts for key, value in part.items()} for parts in combinations]

    @property
    def uses_asha(self) -> bool:
        return bool(self.space) and self.prune and not self.repeat

    def listed_values(self, key: str) -> list[Any]:
        """The values that `space` or `repeat` lists for a setting."""
        return (self.ranges[key].values if key in self.space else self.repeat.get(key)) or []

    @field_validator("repeat")
    @classmethod
    def _repeats_differ(cls, repeat: dict[str, list[Any]]) -> dict[str, list[Any]]:
        axes = _repeat_axes(repeat)
        if (count := math.prod(map(len, axes))) > MAX_REPEATS:
            raise ValueError(f"this is {count:,} runs of each candidate. Give at most {MAX_REPEATS}.")
        if twice := next((one for axis in axes for one in axis if axis.count(one) > 1), None):
            raise ValueError(f"{', '.join(twice)} has a value twice, which would give the same run. Remove one.")
        return repeat

    @field_validator("batch_sizes")
    @classmethod
    def _limit_batch_sizes(cls, sizes: list[Any] | None) -> list[Any] | None:
        if sizes is not None and not 1 <= len(sizes) <= MAX_BATCH_SIZES:
            raise ValueError(f"give from 1 to {MAX_BATCH_SIZES} sizes, or auto.")
        return sizes

    @model_validator(mode="after")
    def _is_one_search(self) -> Self:
        if self.space and (given := [name for name in ("batch_sizes", "target", "start_from") if getattr(self, name)]):
            raise ValueError(f"{given[0]} belongs to the search for a batch size, and space to another. Remove one.")
        if both := [key for key in self.repeat if key in self.space]:
            raise ValueError(f"{both[0]} is in both space and repeat. Remove it from one.")
        for_speed = [name for name in ("target", "start_from") if getattr(self, name) is not None]
        if self.goal == "model" and for_speed:
            raise ValueError(f"{for_speed[0]} belongs to the goal speed. Remove it, or set goal to speed.")
        if self.goal == "speed" and self.space:
            raise ValueError("a search over space looks for the best model. Remove goal, or space.")
        if self.repeat and (self.goal == "speed" or for_speed):
            raise ValueError(
                f"repeat ranks final models, so it does not go with {[*for_speed, 'speed'][0]}. Remove one."
            )
        if not self.space and self.search != "random":
            raise ValueError("search says how tune.space is sampled. Add that, or remove this.")
        if self.search == "optuna" and any("grid" in given for given in self.space.values()):
            raise ValueError("Optuna chooses the values itself. Write choice for grid, or set search to random.")
        return self

"""The `tune` section, which only the `tune` command reads."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from orchestrator.config.data import listed_sizes
from orchestrator.config.durations import BatchSize, Budget
from orchestrator.config.fields import Auto, Count, Real, Section, Text, auto_or_count, one_of, written_as
from orchestrator.errors import did_you_mean

MAX_BATCH_SIZES = 16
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
    """The setting that a key such as `tune.space.data.train.grid` gives values for. Any other key stays."""
    return key.removeprefix("tune.space.").rpartition(".")[0] if key.startswith("tune.space.") else key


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


def _auto_is_null(value: Any) -> Any:
    return None if str(value).strip().lower() == "auto" else value


class TuneConfig(Section):
    batch_sizes: Annotated[
        list[BatchSize] | None,
        BeforeValidator(listed_sizes),
        BeforeValidator(_auto_is_null, Auto | BatchSize | list[BatchSize] | None),
    ] = Field(
        default=None,
        description="up to 16 sizes, in examples or tokens. `auto` is five doublings around the config's size, or "
        "lower if a trial would have under 64 steps there. Up to four more are added at the ends",
        json_schema_extra={"default": "auto"},
    )
    target: Annotated[Real | None, BeforeValidator(_auto_is_null, Auto | Real | None)] = Field(
        default=None,
        description="the value of `evaluation.monitor` that each batch size must reach. `auto` finds one from a short "
        "first run",
        json_schema_extra={"default": "auto"},
    )
    budget: Budget = Field(
        default="auto",
        description="a cap on the whole search: examples, tokens, epochs, steps, `%` of the run, `trials`, or a time. "
        "`auto` is [a share of the run](tune.md#settings), or with `tune.space` 20 trials, rounded up to "
        "whole grids",
    )
    start_from: Text | None = Field(
        default=None,
        description="a run of the same task, data, seed and optimizer. Trials start from its newest checkpoint, with "
        "its optimizer state and its place in the data",
    )
    space: Annotated[dict[str, dict[str, Any]], BeforeValidator(_space, _MappingOrEmpty)] = Field(
        default={},
        description="[settings to search](search.md) in place of the batch size, each with its range, as in "
        "`optimizer.lr: {log_uniform: [1e-4, 1e-2]}`",
    )
    search: Annotated[Literal["random", "optuna"], one_of("random", "optuna")] = Field(
        default="random",
        description="how `tune.space` is sampled: `random`, or `optuna` for its TPE sampler. That needs `pip install "
        "optuna`, and takes no `grid`",
    )
    prune: bool = Field(
        default=True,
        description="`false` keeps a trial that is far behind, until it has had the leader's steps. With "
        "`tune.space`, ASHA stops a trial that is not in the best third at a ninth, or at a third, of its "
        "length. It can do so only at an evaluation",
    )
    trial_workers: Count = Field(default=1, description="the workers of one trial")
    concurrency: Annotated[int | Literal["auto"], auto_or_count] = Field(
        default="auto",
        description="the most trials at a time. `auto` fills `resources.workers`; where that is `auto` too, every "
        "GPU, or up to 4 CPU cores",
    )

    @property
    def ranges(self) -> dict[str, Range]:
        return {key: Range.model_validate(given) for key, given in self.space.items()}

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
        if not self.space and self.search != "random":
            raise ValueError("search says how tune.space is sampled. Add that, or remove this.")
        if self.search == "optuna" and any("grid" in given for given in self.space.values()):
            raise ValueError("Optuna chooses the values itself. Write choice for grid, or set search to random.")
        return self

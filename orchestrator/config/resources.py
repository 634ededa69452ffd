"""The `resources` section: where a run trains, which leaves its weights alone."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from orchestrator.config.durations import Time, parse_duration
from orchestrator.config.fields import Auto, Count, Section, Text, Whole, one_of, read_auto_or_count, word, written_as

Placement = Literal["pack", "spread", "strict_pack", "strict_spread"]
_RangeAsWritten = written_as({"type": "object", "properties": {"min": {}, "max": {}}, "additionalProperties": False})
_GpusAsWritten = list[Whole] | written_as(
    word("auto", "none"), {"type": ["string", "null"], "pattern": r"^[\s\d,'()\[\]]*$"}
)


def _gpus(value: Any) -> Any:
    text = str(value).strip().lower()
    if text in ("auto", "none"):
        return text
    if isinstance(value, int) and not isinstance(value, bool):
        raise ValueError(
            f"{value} could be a count or a device. Write [{value}] for GPU number {value}, or "
            + (f"resources.workers: {value} for that many GPUs." if value else "none for CPUs.")
        )
    numbers = [word.strip(" '") for word in text.strip("[]()").split(",") if word.strip()]
    if not all(number.isdecimal() for number in numbers):
        raise ValueError(f"expected auto, none or nvidia-smi's device numbers, such as [6, 4], not {value!r}.")
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"{value} names a GPU twice. Each worker needs its own.")
    return [int(number) for number in numbers] or "none"


def _address(address: str) -> str:
    if not re.fullmatch(r"auto|(\[[\da-fA-F:]+\]|[\w.-]+):\d{1,5}", address):
        raise ValueError(f"expected auto, or the head's host:port as in 10.0.0.5:6379, not {address!r}.")
    return address


class WorkerRange(Section):
    min: Count = Field(description="the fewest workers to train on")
    max: Count = Field(description="the maximum number of workers to train on")

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min is {self.min} and max is {self.max}. Swap them.")
        return self


def _workers(value: Any) -> Any:
    return WorkerRange.model_validate(value) if isinstance(value, dict | WorkerRange) else read_auto_or_count(value)


class ResourcesConfig(Section):
    """The `resources` section."""

    workers: Annotated[
        int | Literal["auto"] | WorkerRange, BeforeValidator(_workers, Auto | Count | _RangeAsWritten)
    ] = Field(
        default="auto",
        description="`auto` is one per GPU or SLURM task, or else 1. `{min: 2, max: 8}` takes [as many as there is "
        "room for](faults.md#a-cluster-that-shrinks-and-grows)",
    )
    gpus: Annotated[Literal["auto", "none"] | list[int], BeforeValidator(_gpus, _GpusAsWritten)] = Field(
        default="auto", description="`auto` is every visible GPU. Or `none`, or a list of `nvidia-smi`'s numbers"
    )
    address: Annotated[Text, AfterValidator(_address)] | None = Field(
        default=None, description="an existing Ray cluster, as `host:port` or `auto`; `null` starts a private Ray"
    )
    accelerator: Text | None = Field(
        default=None,
        description="on a Ray cluster, the type of GPU, under Ray's name for it, such as `A100` or `H100`. "
        "`plan` [works out the memory](large-models.md#what-fits) for it on any machine",
    )
    cpus_per_worker: Count = Field(
        default=1,
        description="on a Ray cluster or under `slurm`, the CPUs that each worker reserves, for threads and loaders",
    )
    placement: Annotated[Placement, one_of(*get_args(Placement))] = Field(
        default="pack",
        description="on a Ray cluster: `pack` prefers few nodes, and `spread` many. `strict_pack` needs one node for "
        "all workers, and `strict_spread` one for each",
    )
    max_failures: Annotated[Whole, Field(ge=0)] = Field(
        default=3, description="how often lost or hung workers are replaced. An exception in the task is never retried"
    )
    hang_timeout: Time | None = Field(
        default=parse_duration("10 minutes", ("minutes",)),
        description="how long a worker may make no progress before it is reported, and [maybe "
        "restarted](faults.md#hangs); `null` is no limit",
    )

    @property
    def hang_seconds(self) -> float | None:
        return self.hang_timeout.seconds if self.hang_timeout else None

    @property
    def is_elastic(self) -> bool:
        return self.min_workers != self.max_workers

    @property
    def max_workers(self) -> int | None:
        """The largest number of workers, or None for `auto`."""
        if isinstance(self.workers, WorkerRange):
            return self.workers.max
        return None if self.workers == "auto" else self.workers

    @property
    def min_workers(self) -> int | None:
        return self.workers.min if isinstance(self.workers, WorkerRange) else self.max_workers

    @field_validator("placement")
    @classmethod
    def _a_range_is_not_strict(cls, placement: str, info: ValidationInfo) -> str:
        if placement.startswith("strict") and isinstance(info.data.get("workers"), WorkerRange):
            raise ValueError(f"a range of workers takes room wherever it is. Use {placement.removeprefix('strict_')}.")
        return placement

    @field_validator("address")
    @classmethod
    def _cluster_assigns_gpus(cls, address: str | None, info: ValidationInfo) -> str | None:
        if address is not None and isinstance(info.data.get("gpus"), list):
            raise ValueError("a cluster assigns its own GPUs. Set resources.gpus to auto or none.")
        return address

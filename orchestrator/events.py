"""What the workers tell the driver while they train."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.store.records import Plan, State, Usage


@dataclass(frozen=True)
class WorkerInfo:
    """Where one rank runs."""

    rank: int
    host: str
    process_id: int
    device: str


@dataclass(frozen=True)
class Started:
    workers: list[WorkerInfo]
    group: str
    """The backend and the master's address and port."""
    state: State
    buffers: list[str]
    """The saved tensors that are not parameters."""


@dataclass(frozen=True)
class Stepped:
    step: int
    lr: float
    loss: float
    is_logged: bool
    tokens_per_second: float | None = None
    global_batch_size: int | None = None
    """The batch size of the current stage, in a run that has stages."""
    noise_scale: float | None = None
    """In examples, as last measured. NaN while the measurements cannot tell."""


@dataclass(frozen=True)
class Evaluated:
    state: State
    measured: dict[str, float]


@dataclass(frozen=True)
class Note:
    text: str


class Warned(Note):
    """A note that the result may differ from a plain loop's, or on other workers."""


class Detail(Note):
    """A note for the log and `--verbose`, such as what would change on more workers."""


@dataclass(frozen=True)
class Printed:
    """A line that the task's own code wrote on rank 0."""

    text: str


@dataclass(frozen=True)
class Replanned:
    """The run goes on with other workers, or smaller batches."""

    plan: Plan


@dataclass(frozen=True)
class Restarting:
    """The workers have ended, and new ones will go on from the last checkpoint."""

    cause: Literal["worker lost", "hang", "out of memory", "pre-emption", "more workers"]
    detail: str


Event = Started | Stepped | Evaluated | Note | Printed | Replanned | Restarting | Usage

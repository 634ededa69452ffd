"""The interface of a tracker: what it is sent, and where its runs go. This imports no tracker's library."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.config.tracking import TrackerName, TrackingConfig
from orchestrator.errors import InputError
from orchestrator.installation import require
from orchestrator.storage.paths import StoragePath
from orchestrator.store.run_folder import RunFolder

if TYPE_CHECKING:  # it imports NumPy, and `doctor` must be able to report a broken one
    from orchestrator.store.media import Media

Row = dict[str, Any]
Outcome = Literal["finished", "interrupted", "failed"]

TITLES: dict[TrackerName, str] = {"tensorboard": "TensorBoard", "mlflow": "MLflow", "wandb": "W&B"}

_DEFAULT_PROJECT = "orchestrator"


@dataclass(frozen=True)
class Ending:
    """How a run, a trial or a search ended. Ledgers store its `str`."""

    status: str
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome:
        if self.status in ("interrupted", "stopped"):
            return "interrupted"
        return "failed" if self.status in ("failed", "diverged") else "finished"

    def __str__(self) -> str:
        return f"{self.status} at {self.step}"


@dataclass(frozen=True)
class Subject:
    """The run, trial or search that becomes one run in a tracker."""

    key: str
    """A trial's name in its search. It is empty for a run, and for the search itself."""
    name: str
    settings: dict[str, Any]
    ending: Ending | None
    metrics: StoragePath | None = None
    curve: list[Row] = field(default_factory=list)
    """The rows of a trial that keeps no metrics.jsonl."""
    varied: dict[str, Any] = field(default_factory=dict)
    """The settings that a search chose for this trial."""
    search: str | None = None
    """The name of the search that this is, or is in."""

    @property
    def has_begun(self) -> bool:
        """False for a trial that still waits for its turn."""
        return not self.key or (self.metrics is not None and self.metrics.is_file())


@dataclass(frozen=True)
class Destination:
    """The server and project that a tracker's runs go to."""

    server: str | None = None
    """The server's URI, which may hold a password, or None for files in the run's folder."""
    project: str = ""
    entity: str | None = None

    @property
    def digest(self) -> str:
        host = (self.server or "").rpartition("@")[2].rpartition("://")[2].rstrip("/")
        return hashlib.sha256(repr((host, self.project, self.entity)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Target:
    """Where one folder's runs go."""

    destination: Destination
    folder: RunFolder
    id: str
    tags: list[str]

    def id_of(self, subject: Subject) -> str:
        return f"{self.id}-{subject.key}".rstrip("-")


class TrackedRun(ABC):
    """One run in a tracker, opened or reopened by the constructor. Any call may raise, and is then retried."""

    where: str
    """A URL or a command that shows the run."""
    closes_steps = False
    """Whether a step takes no more values once a later one was logged, or the run was closed."""

    @abstractmethod
    def position(self) -> int:
        """The position of the last row that the tracker has."""

    @abstractmethod
    def log(self, rows: list[Row]) -> None: ...

    @abstractmethod
    def log_media(self, step: int, item: "Media") -> None:
        """Send an image or a text. It usually comes after its step's training row, and before the evaluation's."""

    @abstractmethod
    def close(self, ending: Ending, facts: dict[str, str]) -> None: ...

    def go_back_to(self, position: int) -> None:  # noqa: B027
        """Forget the rows after this position. A tracker that cannot do so keeps the first values of each step."""

    def flush(self) -> None:  # noqa: B027
        """Write out buffered rows, before the ledger says that they were sent."""


def position_of(row: Row) -> int:
    """A row's place in the log: twice its step, plus one for an evaluation. `training.log_every` cannot move it."""
    return 2 * int(row["step"]) + ("train_loss" not in row)


def metrics_of(row: Row) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in row.items() if name != "step"}


def destination_of(tracker: TrackerName, config: TrackingConfig) -> Destination:
    variable = os.environ.get
    match tracker:
        case "tensorboard":
            return Destination()
        case "mlflow":
            server = config.mlflow_uri or variable("MLFLOW_TRACKING_URI")
            return Destination(server, config.project or variable("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_PROJECT)
        case "wandb":
            is_offline = config.wandb_offline or variable("WANDB_MODE") in ("offline", "dryrun")
            return Destination(
                None if is_offline else variable("WANDB_BASE_URL") or "W&B's own",
                config.project or variable("WANDB_PROJECT") or _DEFAULT_PROJECT,
                config.wandb_entity or variable("WANDB_ENTITY"),
            )


def active_trackers(config: TrackingConfig) -> list[TrackerName]:
    return [one for one in config.trackers if not (one == "wandb" and os.environ.get("WANDB_MODE") == "disabled")]


def check_trackers(config: TrackingConfig) -> None:
    """Refuse a tracker whose package or server is missing."""
    for tracker in active_trackers(config):
        require(f"tracking: {TITLES[tracker]}", tracker, key="tracking.trackers")
    if "mlflow" in config.trackers and not destination_of("mlflow", config).server:
        raise InputError(
            "tracking: say where the MLflow server is. Set MLFLOW_TRACKING_URI, or write "
            "tracking: {trackers: mlflow, mlflow_uri: http://127.0.0.1:5000}.",
            key="tracking.trackers",
        )

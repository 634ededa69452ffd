"""What each tracker offers. Any call may raise, and is then made again later.

Where a tracker's runs go, by the config and the tracker's own variables. This imports no tracker.

What a folder holds for a tracker: one run, or a search and its trials.

Reading `metrics.jsonl` while it grows, and after a resume has cut it short.
"""

import hashlib
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from orchestrator.config.loading import flatten
from orchestrator.config.schema import Config
from orchestrator.config.secrets import Secrets
from orchestrator.config.tracking import TrackerName, TrackingConfig
from orchestrator.errors import InputError
from orchestrator.installation import require
from orchestrator.reporting.environment import read_starts
from orchestrator.storage.paths import StoragePath
from orchestrator.store.records import Result
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder, SearchState
from orchestrator.store.trials import TrialRecord

Row = dict[str, Any]
Outcome = Literal["finished", "interrupted", "failed"]

_OF_A_STATUS: dict[str, Outcome] = {
    "interrupted": "interrupted",
    "stopped": "interrupted",
    "failed": "failed",
    "diverged": "failed",
}

_ROWS_AT_ONCE = 200

TITLES: dict[TrackerName, str] = {"tensorboard": "TensorBoard", "mlflow": "MLflow", "wandb": "W&B"}

_PROJECT = "orchestrator"


@dataclass(frozen=True)
class Ending:
    status: str
    step: int = 0
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome:
        return _OF_A_STATUS.get(self.status, "finished")

    def __str__(self) -> str:
        return f"{self.status} at {self.step}"


@dataclass(frozen=True)
class Subject:
    """What becomes one run in a tracker."""

    key: str
    """A trial's name in its search. It is empty for a run, and for the search itself."""
    name: str
    settings: dict[str, Any]
    ending: Ending | None
    metrics: StoragePath | None = None
    curve: list[Row] = field(default_factory=list)
    """Of a trial that keeps no metrics.jsonl."""
    varied: dict[str, Any] = field(default_factory=dict)
    """The settings that a search chose for this trial."""
    search: str | None = None
    """The name of the search that this is, or is in."""


class Source:
    def __init__(self, output: str, name: str | None, is_search: bool) -> None:
        self._search = SearchFolder(output) if is_search else None
        self.folder = RunFolder(self._search.path if self._search else output)
        self._name = name or _default_name(RunFolder(output).path)
        self._config = (self._search or self.folder).read_config()
        self._secrets = Secrets(self._config.model_dump())
        self._settings = self._shown(_settings_of(self._config, is_search))

    def subjects(self) -> list[Subject]:
        """A search comes before its trials."""
        if self._search is None:
            result = self.folder.read_result()
            ending = _of_a_run(result) if result else None
            return [Subject("", self._name, self._settings, ending, self.folder.metrics)]
        state = self._search.read_state()
        search = Subject("", self._name, self._settings, _of_a_search(self._search, state), search=self._name)
        return [search, *(self._trial(self._search, trial) for trial in state.trials)]

    def facts(self) -> dict[str, str]:
        """The commit and the versions of the latest start."""
        if not (starts := read_starts(self.folder.environment)):
            return {}
        git = starts[-1].git
        facts = {f"version.{name}": version for name, version in starts[-1].versions.items()}
        return facts | ({"git.commit": git.commit, "git.is_dirty": str(git.is_dirty).lower()} if git else {})

    def _trial(self, search: SearchFolder, trial: TrialRecord) -> Subject:
        key, monitor, varied = f"trial-{trial.number:03d}", self._config.evaluation.monitor, self._shown(trial.settings)
        curve = trial.ending.curve if trial.ending else []
        values = [value for _, value in curve if value is not None]
        best = {f"best_{monitor}": (max if self._config.evaluation.maximises else min)(values)} if values else {}
        # A trial of the batch-size search has a duration and a schedule of its own.
        is_a_run = bool(self._config.tune.space)
        shared = ("task.", "data.", "training.", "optimizer.", "evaluation.") if is_a_run else ("task.", "data.")
        return Subject(
            key,
            f"{self._name}/{key}",
            {name: value for name, value in self._settings.items() if name.startswith(shared)} | varied,
            Ending(trial.ending.status, trial.ending.steps, best) if trial.ending else None,
            RunFolder(search.trial(trial.number)).metrics if is_a_run else None,
            [] if is_a_run else [{"step": step, monitor: value} for step, value in curve],
            varied,
            self._name,
        )

    def _shown(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return flatten(self._secrets.hidden_in(settings))


def _default_name(output: StoragePath) -> str:
    """Every search's recommended run is in a folder called best."""
    return f"{output.parent.name}/best" if output == SearchFolder(output.parent).best_run else output.name or "run"


def _settings_of(config: Config, is_search: bool) -> dict[str, Any]:
    unused = {"tracking", *(() if is_search else ("tune",)), *(() if config.task.is_built_in else ("data",))}
    return config.model_dump(exclude=unused)


def _of_a_run(result: Result) -> Ending:
    figures = {f"best_{name}": value for name, value in (result.best or {}).items()}
    figures |= {name: value for name, value in (result.test or {}).items() if name != "step"}
    return Ending(result.status, result.steps, _numbers(figures))


def _of_a_search(search: SearchFolder, state: SearchState) -> Ending | None:
    if (result := search.read_result_of(state)) is None:
        return None
    figures = {name: getattr(result, name) for name in ("trials", "examples_spent", "critical_batch_size")}
    figures |= {f"recommended_{name}": value for name, value in (result.recommended or {}).items()}
    figures |= {f"best_{result.monitor}": result.best and result.best.value}
    return Ending("completed", result.trials, _numbers(figures))


def _numbers(figures: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if value is not None}


def position_of(row: Row) -> int:
    """Rows stand in this order, whatever a resume does to `training.log_every`."""
    return 2 * int(row["step"]) + ("train_loss" not in row)


class Tail:
    def __init__(self, file: StoragePath) -> None:
        self._file, self._offset, self._last_line = file, 0, b""
        self._read_as_of: object = None

    def batches(self) -> Iterator[list[Row]]:
        """The new rows, or all again where the file is another. A batch is done with once the next is asked for."""
        with suppress(FileNotFoundError):
            if (version := (self._file.size(), self._file.modified())) == self._read_as_of:
                return
            with self._file.local_copy() as copy, copy.open("rb") as file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._offset, self._last_line = file.seek(0), b""
                lines = _whole_lines(file)
                while batch := list(islice(lines, _ROWS_AT_ONCE)):
                    yield [row for row, _ in batch]
                    self._offset += sum(len(line) for _, line in batch)
                    self._last_line = batch[-1][1]
            self._read_as_of = version


def _whole_lines(file: Iterator[bytes]) -> Iterator[tuple[Row, bytes]]:
    with suppress(ValueError):  # a crash cut that line off
        for line in file:
            if not line.endswith(b"\n"):
                return
            yield json.loads(line), line


@dataclass(frozen=True)
class Destination:
    server: str | None = None
    """None for files in the run's folder. It may hold a password."""
    project: str = ""
    entity: str | None = None

    @property
    def digest(self) -> str:
        host = (self.server or "").rpartition("@")[2].rpartition("://")[2].rstrip("/")
        return hashlib.sha256(repr((host, self.project, self.entity)).encode()).hexdigest()[:16]


def destination_of(tracker: TrackerName, config: TrackingConfig) -> Destination:
    variable = os.environ.get
    match tracker:
        case "tensorboard":
            return Destination()
        case "mlflow":
            server = config.mlflow_uri or variable("MLFLOW_TRACKING_URI")
            return Destination(server, config.project or variable("MLFLOW_EXPERIMENT_NAME") or _PROJECT)
        case "wandb":
            is_offline = config.wandb_offline or variable("WANDB_MODE") in ("offline", "dryrun")
            return Destination(
                None if is_offline else variable("WANDB_BASE_URL") or "W&B's own",
                config.project or variable("WANDB_PROJECT") or _PROJECT,
                config.wandb_entity or variable("WANDB_ENTITY"),
            )


def active_trackers(config: TrackingConfig) -> list[TrackerName]:
    return [one for one in config.trackers if not (one == "wandb" and os.environ.get("WANDB_MODE") == "disabled")]


def check_trackers(config: TrackingConfig) -> None:
    for tracker in active_trackers(config):
        require(f"tracking: {TITLES[tracker]}", tracker, key="tracking.trackers")
    if "mlflow" in config.trackers and not destination_of("mlflow", config).server:
        raise InputError(
            "tracking: say where the MLflow server is. Set MLFLOW_TRACKING_URI, or write "
            "tracking: {trackers: mlflow, mlflow_uri: http://127.0.0.1:5000}.",
            key="tracking.trackers",
        )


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
    """Creating one opens the subject's run, or takes it up again."""

    where: str
    """How to see it."""

    @abstractmethod
    def position(self) -> int:
        """Of the last row that it has."""

    @abstractmethod
    def log(self, rows: list[Row]) -> None: ...

    @abstractmethod
    def close(self, ending: Ending, facts: dict[str, str]) -> None: ...

    def go_back_to(self, position: int) -> None:  # noqa: B027
        """Forget the rows after it. A tracker that cannot do so keeps the first figures of each step."""

    def flush(self) -> None:  # noqa: B027
        """Called before the ledger says that the rows were sent."""


def figures_of(row: Row) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in row.items() if name != "step"}

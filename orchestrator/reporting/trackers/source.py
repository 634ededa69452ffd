"""Reading a run's or a search's folder for a tracker, while the command still writes to it."""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any

from PIL import Image

from orchestrator.config.loading import flatten
from orchestrator.config.schema import Config
from orchestrator.config.secrets import Secrets
from orchestrator.reporting.environment import read_starts
from orchestrator.reporting.trackers.tracker import Ending, Row, Subject
from orchestrator.storage.paths import StoragePath
from orchestrator.store.media import Media, StoredMedia, folder_name
from orchestrator.store.records import Result
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder, SearchState, goal_of
from orchestrator.store.trials import TrialRecord

_ROWS_AT_ONCE = 200


class FolderReader:
    """Presents a folder as a tracker's runs: one for a run, or one for a search and one for each trial."""

    def __init__(self, output: str, name: str | None, is_search: bool) -> None:
        self._search = SearchFolder(output) if is_search else None
        self.folder = RunFolder(self._search.path if self._search else output)
        self._name = name or _default_name(RunFolder(output).path)
        self._config = (self._search or self.folder).read_config()
        self._secrets = Secrets(self._config.model_dump())
        self._settings = self._without_secrets(_settings_of(self._config, is_search))

    def subjects(self) -> list[Subject]:
        """The folder's current subjects, with a search before its trials."""
        if self._search is None:
            result = self.folder.read_result()
            ending = _run_ending(result) if result else None
            return [Subject("", self._name, self._settings, ending, self.folder.metrics)]
        state = self._search.read_state()
        search = Subject("", self._name, self._settings, _search_ending(self._search, state), search=self._name)
        are_runs = goal_of(self._config, state) == "model"  # one for speed has a duration and a schedule of its own
        return [search, *(self._trial(self._search, trial, are_runs) for trial in state.trials)]

    def facts(self) -> dict[str, str]:
        """The commit and the versions of the latest start."""
        if not (starts := read_starts(self.folder.environment)):
            return {}
        git = starts[-1].git
        facts = {f"version.{name}": version for name, version in starts[-1].versions.items()}
        return facts | ({"git.commit": git.commit, "git.is_dirty": str(git.is_dirty).lower()} if git else {})

    def read_media(self, item: StoredMedia) -> Media | None:
        """An image, or a text without its secrets. None if it is damaged, or a resume has just dropped it."""
        try:
            content = item.file.read_bytes()
        except FileNotFoundError:
            return None
        if item.kind == "text":
            return Media(item.name, "text", self._secrets.redact(content.decode(errors="replace")).encode())
        with suppress(OSError, SyntaxError):  # the latter is Pillow's for a wrong checksum
            Image.open(io.BytesIO(content)).verify()
            return Media(item.name, "image", content)
        return None

    def _trial(self, search: SearchFolder, trial: TrialRecord, is_a_run: bool) -> Subject:
        key, monitor = f"trial-{trial.number:03d}", self._config.evaluation.monitor
        varied = self._without_secrets(trial.settings)
        curve = trial.ending.curve if trial.ending else []
        best = _without_none({f"best_{monitor}": trial.best_value(self._config.evaluation.maximises)})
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

    def _without_secrets(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return flatten(self._secrets.redact(settings))


def media_key(name: str) -> str:
    """The name of an image or a text, for a tracker that makes a file's name of it."""
    return name if re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII) else folder_name(name)


def _default_name(output: StoragePath) -> str:
    # Every search's recommended run is in a folder called best.
    return f"{output.parent.name}/best" if output == SearchFolder(output.parent).best_run else output.name or "run"


def _settings_of(config: Config, is_search: bool) -> dict[str, Any]:
    unused = {"tracking", *(() if is_search else ("tune",)), *(() if config.task.is_built_in else ("data",))}
    return config.model_dump(exclude=unused)


def _run_ending(result: Result) -> Ending:
    metrics = {f"best_{name}": value for name, value in (result.best or {}).items()}
    metrics |= {name: value for name, value in (result.test or {}).items() if name != "step"}
    return Ending(result.status, result.steps, _without_none(metrics))


def _search_ending(search: SearchFolder, state: SearchState) -> Ending | None:
    if (result := search.read_result_of(state)) is None:
        return None
    metrics = {name: getattr(result, name) for name in ("trials", "examples_spent", "critical_batch_size")}
    metrics |= {f"recommended_{name}": value for name, value in (result.recommended or {}).items()}
    metrics |= {f"best_{result.monitor}": result.best and result.best.value}
    return Ending("completed", result.trials, _without_none(metrics))


def _without_none(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None}


class MetricsTail:
    """Reads `metrics.jsonl` while it grows, and after a resume has cut it short."""

    def __init__(self, file: StoragePath) -> None:
        self._file, self._offset, self._last_line = file, 0, b""
        self._read_as_of: object = None

    def batches(self) -> Iterator[list[Row]]:
        """Yield the new rows, or all if the file was replaced. A batch counts as read once the next is asked for.

        All were written before the first batch is yielded, so one listing then finds the images and text of them all.
        """
        with suppress(FileNotFoundError):
            if (version := (self._file.size(), self._file.modified())) == self._read_as_of:
                return
            with self._file.local_copy() as copy, copy.open("rb") as file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._offset, self._last_line = file.seek(0), b""
                size = os.fstat(file.fileno()).st_size
                lines = takewhile(lambda _: file.tell() <= size, _whole_lines(file))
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

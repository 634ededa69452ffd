"""What the page tells of a search, of either kind, finished or not."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from orchestrator.config.schema import Config
from orchestrator.config.secrets import Secrets
from orchestrator.reporting.environment import read_starts
from orchestrator.reporting.page.charts import Chart, Line, Series, Style
from orchestrator.reporting.page.runs import environment_of, setting
from orchestrator.storage.locks import is_locked
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder
from orchestrator.store.trials import TrialRecord, TuneResult

_SIZE = "training.global_batch_size"
_PICTURES = {"steps": "Steps to the target", "time": "Time against compute", "rates": "The rates tried"}
_GREY = -1


@dataclass(frozen=True)
class Trial:
    number: int
    settings: dict[str, Any]
    status: str
    steps: int
    curve: list[tuple[int, float | None]]
    value: float | None
    """The best of its curve."""
    error: str | None


@dataclass(frozen=True)
class Search:
    name: str
    config: Config
    status: str
    trials: list[Trial]
    result: TuneResult | None
    pictures: dict[str, bytes]
    environment: dict[str, str]

    @property
    def keys(self) -> list[str]:
        return [*dict.fromkeys(key for trial in self.trials for key in trial.settings)]

    @property
    def winner(self) -> int | None:
        return self.result.best.trial if self.result and self.result.best else None

    @property
    def ranked(self) -> list[Trial]:
        """A search over a space has the best first."""
        if not self.config.tune.space:
            return self.trials
        sign = -1 if self.config.evaluation.maximises else 1
        return sorted(
            self.trials,
            key=lambda one: (one.number != self.winner, math.inf if one.value is None else sign * one.value),
        )

    @property
    def conclusions(self) -> list[str]:
        """The sentences of the answer. Its table, whose lines are indented, and its paths are left to the page."""
        lines = self.result.summary if self.result else []
        told_otherwise = (" ", "To reach ", "Its plots are in ", "To train: ", "The best is trial ")
        text = "\n".join(line for line in lines if line and not line.startswith(told_otherwise))
        return re.sub(r"(?<!\.)\n", " ", text).splitlines()  # undoes the wrapping

    def charts(self) -> list[Chart]:
        monitor, target = self.config.evaluation.monitor, self.result.target if self.result else self.config.tune.target
        scored = [trial for trial in self.trials if trial.value is not None]
        if not scored:
            return []
        if self.config.tune.space:
            scored.sort(key=lambda trial: trial.number == self.winner)  # so that it is drawn on top
            lines = [_line(trial, trial.curve, *self._colour(trial), style="dotted") for trial in scored]
            curves = Chart("Trials", lines, monitor, is_wide=True, own_axis="step")
            return [curves, *(self._against(key, scored) for key in self.keys)]
        by_size = groupby(sorted(scored, key=lambda trial: trial.settings[_SIZE]), lambda trial: trial.settings[_SIZE])
        lines = [
            _line(trial, trial.curve, colour, f"batch {size:,}", "plain")
            for colour, (size, trials) in enumerate(by_size)
            for trial in trials
        ]
        return [Chart("Trials", lines, monitor, is_wide=True, own_axis="step", is_log_x=True, target=target)]

    def _colour(self, trial: Trial) -> tuple[int, str]:
        if trial.number == self.winner:
            return 1, "best"
        return (0, "completed") if trial.status == "completed" else (_GREY, "cut short")

    def _against(self, key: str, trials: list[Trial]) -> Chart:
        """The best value of each trial, by one setting."""
        given, ranges = [trial.settings[key] for trial in trials], self.config.tune.ranges[key]
        in_order = [value for value in ranges.values or () if value in given]
        is_continuous = ranges.bounds and all(isinstance(value, int | float) for value in given)
        categories = [] if is_continuous else [*dict.fromkeys(map(setting, in_order + given))]
        places = [categories.index(setting(value)) for value in given] if categories else given
        lines = [
            _line(trial, [(place, trial.value)], *self._colour(trial), style="points")
            for trial, place in zip(trials, places, strict=True)
        ]
        is_log = bool(ranges.log_uniform) and not categories
        note = f"each trial's best {self.config.evaluation.monitor}"
        return Chart(key, lines, note, own_axis=key, is_log_x=is_log, categories=categories)


def read_search(folder: SearchFolder, name: str) -> Search:
    is_live = is_locked(folder.path)
    state, config = folder.read_state(), folder.read_config()
    result = None if is_live else folder.read_result_of(state)
    status = "running" if is_live else "completed" if result else "unfinished"
    files = {title: folder.path / f"{picture}.png" for picture, title in _PICTURES.items()}
    pictures = {title: file.read_bytes() for title, file in files.items() if result and file.is_file()}
    trials = [_trial(record, config, status) for record in state.trials]
    environment = environment_of(read_starts(RunFolder(folder.path).environment))
    return Search(name, config, status, trials, result, pictures, environment)


def _trial(record: TrialRecord, config: Config, search_status: str) -> Trial:
    settings = Secrets().hidden_in(record.settings)
    if (ending := record.ending) is None:
        return Trial(
            record.number, settings, "running" if search_status == "running" else "unfinished", 0, [], None, None
        )
    values = [value for _, value in ending.curve if value is not None]
    best = (max if config.evaluation.maximises else min)(values, default=None)
    return Trial(record.number, settings, ending.status, ending.steps, ending.curve, best, ending.error)


def _line(trial: Trial, points: Sequence[tuple[float, float | None]], colour: int, group: str, style: Style) -> Line:
    places, values = np.array(points, dtype=np.float64).T
    at = np.column_stack([places, places * np.nan, places * np.nan])
    settings = ", ".join(f"{key.rpartition('.')[2]} {setting(value)}" for key, value in trial.settings.items())
    return Line(f"trial {trial.number}: {settings}", colour, Series(at, values), style, group=group)

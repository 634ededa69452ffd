"""What the page shows of a search of any kind, finished or not."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.config.schema import Config
from orchestrator.config.secrets import Secrets
from orchestrator.reporting.environment import read_starts
from orchestrator.reporting.page.charts import Chart, Line, Series, Style
from orchestrator.reporting.page.runs import environment_of, setting
from orchestrator.storage.locks import is_locked
from orchestrator.store.search_folder import SearchFolder, goal_of
from orchestrator.store.trials import Candidate, TrialRecord, TuneResult

Points = Sequence[tuple[float, float | None]]

_BATCH_SIZE = "training.global_batch_size"
_PICTURES = {
    "candidates": "Whole runs, by learning rate and batch size",
    "horizon-rate": "The best learning rate, by the run's length",
    "horizon-batch": "The critical batch size, by the run's length",
    "horizon-value": "The monitored value, by the run's length",
    "steps": "Steps to the target",
    "time": "Time against compute",
    "rates": "The rates tried",
}
_GREY = -1


@dataclass(frozen=True)
class TrialView:
    number: int
    settings: dict[str, Any]
    status: str
    steps: int
    curve: list[tuple[int, float | None]]
    value: float | None
    """The best value of its curve."""
    error: str | None


@dataclass(frozen=True)
class SearchView:
    """A search as the page's templates see it."""

    name: str
    config: Config
    goal: str
    status: str
    trials: list[TrialView]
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
    def ranked(self) -> list[TrialView]:
        """The trials in the table's order: best first for a search over a space, otherwise as they ran."""
        if not self.config.tune.space:
            return self.trials
        sign = self.config.evaluation.sign
        return sorted(
            self.trials,
            key=lambda one: (one.number != self.winner, math.inf if one.value is None else sign * one.value),
        )

    @property
    def conclusions(self) -> list[str]:
        return (self.result.conclusions or _conclusions_in(self.result.summary)) if self.result else []

    @property
    def candidates(self) -> list[Candidate]:
        """Those that the list of trials does not show as well."""
        if self.result is None or (self.config.tune.space and not self.config.tune.repeat):
            return []
        return [replace(one, settings=Secrets().redact(one.settings)) for one in self.result.candidates]

    def is_recommended(self, candidate: Candidate) -> bool:
        if self.config.tune.space:
            return self.winner in candidate.trials
        return self.result is not None and [*candidate.settings.values()] == [*(self.result.recommended or {}).values()]

    def charts(self) -> list[Chart]:
        monitor, target = self.config.evaluation.monitor, self.result.target if self.result else self.config.tune.target
        scored = [trial for trial in self.trials if trial.value is not None]
        if not scored:
            return []
        if self.config.tune.space:
            scored.sort(key=lambda trial: trial.number == self.winner)  # so that it is drawn on top
            lines = [_line(trial, trial.curve, *self._colour(trial), style="dotted") for trial in scored]
            curves = Chart("Trials", lines, monitor, is_wide=True, own_axis="step")
            return [curves, *(self._scatter(key, scored) for key in self.config.tune.space)]
        sizes = sorted({trial.settings.get(_BATCH_SIZE, 0) for trial in scored})  # the config's stages have none
        style: Style = "plain" if self.goal == "speed" else "dotted"
        lines = [
            _line(trial, trial.curve, colour, f"batch {size:,}" if size else "stages", style)
            for colour, size in enumerate(sizes)
            for trial in scored
            if trial.settings.get(_BATCH_SIZE, 0) == size
        ]
        return [Chart("Trials", lines, monitor, is_wide=True, own_axis="step", is_log_x=True, target=target)]

    def _colour(self, trial: TrialView) -> tuple[int, str]:
        if trial.number == self.winner:
            return 1, "best"
        return (0, "completed") if trial.status == "completed" else (_GREY, "cut short")

    def _scatter(self, key: str, trials: list[TrialView]) -> Chart:
        """A chart of each trial's best value against one setting."""
        given, ranges = [trial.settings[key] for trial in trials], self.config.tune.ranges[key]
        in_order = [value for value in ranges.values or () if value in given]
        is_continuous = ranges.bounds and all(isinstance(value, int | float) for value in given)
        categories = [] if is_continuous else [*dict.fromkeys(map(setting, in_order + given))]
        xs = [categories.index(setting(value)) for value in given] if categories else given
        lines = [
            _line(trial, [(x, trial.value)], *self._colour(trial), style="points")
            for trial, x in zip(trials, xs, strict=True)
        ]
        is_log = bool(ranges.log_uniform) and not categories
        note = f"each trial's best {self.config.evaluation.monitor}"
        return Chart(key, lines, note, own_axis=key, is_log_x=is_log, categories=categories)


def read_search(folder: SearchFolder, name: str) -> SearchView:
    is_live = is_locked(folder.path)
    state, config = folder.read_state(), folder.read_config()
    result = None if is_live else folder.read_result_of(state)
    status = "running" if is_live else "completed" if result else "unfinished"
    files = {title: folder.path / f"{picture}.png" for picture, title in _PICTURES.items()}
    pictures = {title: file.read_bytes() for title, file in files.items() if result and file.is_file()}
    trials = [_trial(record, config, is_live) for record in state.trials]
    environment = environment_of(read_starts(folder.shared.environment))
    return SearchView(name, config, goal_of(config, state), status, trials, result, pictures, environment)


def _conclusions_in(summary: list[str]) -> list[str]:
    """The conclusions of a search from the first release, which stored them only within the console's text."""
    shown_from_fields = (" ", "To reach ", "Its plots are in ", "To train: ", "The best is trial ")
    text = "\n".join(line for line in summary if line and not line.startswith(shown_from_fields))
    return re.sub(r"(?<!\.)\n", " ", text).splitlines()  # undoes the wrapping


def _trial(record: TrialRecord, config: Config, is_live: bool) -> TrialView:
    settings = Secrets().redact(record.settings)
    if (ending := record.ending) is None:
        return TrialView(record.number, settings, "running" if is_live else "unfinished", 0, [], None, None)
    best = record.best_value(config.evaluation.maximises)
    return TrialView(record.number, settings, ending.status, ending.steps, ending.curve, best, ending.error)


def _line(trial: TrialView, points: Points, colour: int, group: str, style: Style) -> Line:
    xs, values = np.array(points, dtype=np.float64).T
    at = np.column_stack([xs, xs * np.nan, xs * np.nan])
    settings = ", ".join(f"{key.rpartition('.')[2]} {setting(value)}" for key, value in trial.settings.items())
    return Line(f"trial {trial.number}: {settings}", colour, Series(at, values), style, group=group)

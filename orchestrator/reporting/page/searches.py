"""What the page shows of a search of any kind, finished or not."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.config.schema import Config
from orchestrator.config.secrets import Secrets
from orchestrator.formatting import command_line
from orchestrator.reporting.environment import read_starts
from orchestrator.reporting.page.charts import Chart, Line, Series, Style
from orchestrator.reporting.page.runs import environment_of, setting
from orchestrator.storage.locks import is_locked
from orchestrator.store.search_folder import SearchFolder, goal_of
from orchestrator.store.trials import Candidate, TrialRecord, TuneResult

Points = Sequence[tuple[float, float | None]]

_BATCH_SIZE, _LR = "training.global_batch_size", "optimizer.lr"
_PICTURES = {
    "candidates": "Whole runs, by learning rate and batch size",
    "horizon-rate": "The best learning rate, by the run's length",
    "horizon-batch": "The critical batch size, by the run's length",
    "horizon-value": "The monitored value, by the run's length",
    "steps": "Steps to the target",
    "time": "Time against compute",
    "rates": "The learning rates tried",
}
_GREY = -1
_OUTLIER = 10  # times as far from the best value as the median trial's worst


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
    best_config: str

    @property
    def keys(self) -> list[str]:
        return [*dict.fromkeys(key for trial in self.trials for key in trial.settings)]

    @property
    def winner(self) -> int | None:
        return self.result.best.trial if self.result and self.result.best else None

    @cached_property
    def chosen(self) -> list[int]:
        """The numbers of the trials that have the winning or recommended settings."""
        if self.result is None or self.result.recommended is None or self.result.prediction:
            return []
        if self.result.best:
            return next(
                (one.trials for one in self.result.candidates if self.winner in one.trials), [self.result.best.trial]
            )
        recommended = {_BATCH_SIZE: self.result.recommended["global_batch_size"], _LR: self.result.recommended["lr"]}
        if self.result.candidates:
            return next((one.trials for one in self.result.candidates if one.settings == recommended), [])
        return [trial.number for trial in self.trials if trial.settings == recommended]

    @property
    def role(self) -> str:
        """What the page calls the chosen trials."""
        return "best" if self.config.tune.space else "recommended"

    @property
    def value_name(self) -> str:
        is_last = self.config.evaluation.keep == "last" and self.goal == "model"
        return f"{'Last' if is_last else 'Best'} {self.config.evaluation.monitor}"

    @property
    def command_to_train(self) -> str:
        return command_line("run", self.best_config)

    @property
    def critical_batch_size(self) -> tuple[str, str] | None:
        """The value and note of the critical batch size's tile. For an open interval, the value is its known end."""
        if self.result is None or self.result.prediction:
            return None
        estimates = (self.result.critical_batch_size, *self.result.critical_batch_size_interval)
        size, low, high = (None if one is None else f"{max(one, 1):,.0f}" for one in estimates)
        if size and low and high:
            return size, f"90% interval: {low} to {high}"
        if low or high:
            return f"above {low}" if low else f"below {high}", f"the trials give no {'upper' if low else 'lower'} bound"
        return None

    @property
    def ranked(self) -> list[TrialView]:
        """The trials in the table's order: best first for a search over a space, otherwise as they ran."""
        if not self.config.tune.space:
            return self.trials
        if self.candidates:
            places = {number: place for place, one in enumerate(self.candidates) for number in one.trials}
            return sorted(self.trials, key=lambda one: places.get(one.number, math.inf))
        sign = self.config.evaluation.sign
        return sorted(
            self.trials,
            key=lambda one: (
                one.number not in self.chosen,
                one.status != "completed",
                math.inf if one.value is None else sign * one.value,
            ),
        )

    @property
    def conclusions(self) -> list[str]:
        return (self.result.conclusions or _conclusions_in(self.result.summary)) if self.result else []

    @property
    def candidates(self) -> list[Candidate]:
        """The candidates, or none if the list of trials already shows them."""
        if self.result is None or (self.config.tune.space and not self.config.tune.repeat):
            return []
        return [replace(one, settings=Secrets().redact(one.settings)) for one in self.result.candidates]

    def charts(self) -> list[Chart]:
        scored = [trial for trial in self.trials if trial.value is not None]
        return [self._curves(scored), *(self._scatter(key, scored) for key in self.config.tune.space)] if scored else []

    def _curves(self, trials: list[TrialView]) -> Chart:
        """Each trial's curve, coloured by its batch size where the search compares those, or else by its outcome."""
        sizes = sorted({trial.settings.get(_BATCH_SIZE, 0) for trial in trials if not self.config.tune.space})
        style: Style = "plain" if self.goal == "speed" else "dotted"
        notes = [self.config.evaluation.monitor]
        if len(sizes) > 1:
            notes += ["bold: recommended"] if self.chosen else []
            lines = [
                self._line(trial, trial.curve, colour, f"batch {size:,}" if size else "stages", style)
                for colour, size in enumerate(sizes)  # the config's stages have no size
                for trial in trials
                if trial.settings.get(_BATCH_SIZE, 0) == size
            ]
        else:
            lines = [self._line(trial, trial.curve, *self._colour(trial), style) for trial in trials]
        limits = _without_outliers(lines, self.config.evaluation.sign)
        note = "; ".join([*notes, "outliers are off the scale"] if limits else notes)
        target = self.result.target if self.result else self.config.tune.target
        is_log = len(sizes) > 1 or self.goal == "speed"
        return Chart(
            "Trials", lines, note, is_wide=True, own_axis="step", is_log_x=is_log, target=target, limits=limits
        )

    def _colour(self, trial: TrialView) -> tuple[int, str]:
        if trial.number in self.chosen:
            return 1, self.role
        return (0, "finished") if trial.status in ("completed", "reached") else (_GREY, "pruned or stopped")

    def _scatter(self, key: str, trials: list[TrialView]) -> Chart:
        """A chart of each trial's best value against one setting."""
        given, ranges = [trial.settings[key] for trial in trials], self.config.tune.ranges[key]
        in_order = [value for value in ranges.values or () if value in given]
        is_continuous = ranges.bounds and all(isinstance(value, int | float) for value in given)
        categories = [] if is_continuous else [*dict.fromkeys(map(setting, in_order + given))]
        xs = [categories.index(setting(value)) for value in given] if categories else given
        lines = [
            self._line(trial, [(x, trial.value)], *self._colour(trial), style="points")
            for trial, x in zip(trials, xs, strict=True)
        ]
        is_log = bool(ranges.log_uniform) and not categories
        note = f"{self.value_name} of each trial"
        return Chart(key, lines, note, own_axis=key, is_log_x=is_log, categories=categories)

    def _line(self, trial: TrialView, points: Points, colour: int, group: str, style: Style) -> Line:
        xs, values = np.array(points, dtype=np.float64).T
        series = Series(np.column_stack([xs, xs * np.nan, xs * np.nan]), values)
        settings = ", ".join(f"{key.rpartition('.')[2]} {setting(value)}" for key, value in trial.settings.items())
        is_chosen = trial.number in self.chosen
        role = f" ({self.role})" if is_chosen else ""
        return Line(f"trial {trial.number}{role}: {settings}", colour, series, style, group=group, is_chosen=is_chosen)


def _without_outliers(lines: list[Line], sign: float) -> tuple[float, float] | None:
    """Limits for the axis, where a trial that diverged would flatten all the other curves."""
    curves = [sign * line.series.values for line in lines]
    best, worst = min(map(np.nanmin, curves)), sorted(map(np.nanmax, curves))
    span = worst[(len(worst) - 1) // 2] - best
    if not 0 < _OUTLIER * span < worst[-1] - best:
        return None
    kept = max(np.max(one, where=one <= best + _OUTLIER * span, initial=best) for one in curves)
    low, high = sorted((float(sign * best), float(sign * kept)))
    return low, high


def read_search(folder: SearchFolder, name: str) -> SearchView:
    is_live = is_locked(folder.path)
    state, config = folder.read_state(), folder.read_config()
    result = None if is_live else folder.read_result_of(state)
    status = "running" if is_live else "completed" if result else "unfinished"
    files = {title: folder.path / f"{picture}.png" for picture, title in _PICTURES.items()}
    pictures = {title: file.read_bytes() for title, file in files.items() if result and file.is_file()}
    trials = [_trial(record, config, is_live) for record in state.trials]
    environment = environment_of(read_starts(folder.shared.environment))
    goal = goal_of(config, state)
    return SearchView(name, config, goal, status, trials, result, pictures, environment, str(folder.best_config))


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


def label(key: str) -> str:
    """A setting's name as a column's heading."""
    return {_BATCH_SIZE: "Global batch", _LR: "Learning rate"}.get(key, key)

"""What the page shows of a run, read from a folder that may be in any state, and how it formats values."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from orchestrator.config.loading import flatten
from orchestrator.config.schema import Config
from orchestrator.formatting import abbreviated_list, counted, quantity
from orchestrator.reporting.environment import StartRecord, read_starts
from orchestrator.reporting.page.charts import Numbers, Series, read_series
from orchestrator.storage.locks import is_locked
from orchestrator.store.media import MediaReader, StoredMedia
from orchestrator.store.records import Baseline, Metrics, Plan, Restart, Result, Usage, evaluation_step
from orchestrator.store.run_folder import RunFolder

Position = tuple[float, float, float]
"""The step, examples and seconds. The seconds are NaN where they are not known."""

UNKNOWN = "–"


@dataclass(frozen=True)
class RunView:
    """A run as the page's templates see it."""

    name: str
    config: Config
    plan: Plan
    result: Result | None
    is_live: bool
    series: dict[str, Series]
    damaged_lines: list[int]
    restarts: list[Restart]
    usage: Usage | None
    starts: list[StartRecord]
    media: list[StoredMedia]

    @property
    def status(self) -> str:
        return self.result.status if self.result else "running" if self.is_live else "unfinished"

    @property
    def reason(self) -> str:
        if self.result:
            return self.result.reason
        return "this page shows it up to there" if self.is_live else "it left no result, as when a run is killed"

    @property
    def monitor(self) -> str:
        return self.config.evaluation.monitor

    @property
    def keeps_last(self) -> bool:
        return self.config.evaluation.keep == "last"

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.result and (skipped := self.result.skipped_steps):
            warnings.append(f"It skipped {counted(skipped, 'step')} whose loss or gradient was not finite.")
        if self.result and self.result.train_longer:
            warnings.append(str(self.result.train_longer))
        if lines := abbreviated_list(self.damaged_lines):
            warnings.append(f"These lines of metrics.jsonl are damaged, and were left out: {lines}.")
        return warnings

    @cached_property
    def end(self) -> Position:
        """The furthest position reached. A failed run may have logged steps past the one in its result."""
        logged = [one.at[-1].tolist() for one in self.series.values()]
        ended = [[self.result.steps, self.result.examples, self.result.seconds or np.nan]] if self.result else []
        step, examples, _ = max([[0, 0, 0], *logged, *ended], key=lambda position: position[0])
        return step, examples, max((seconds for *_, seconds in logged + ended if seconds > 0), default=np.nan)

    @cached_property
    def best(self) -> Metrics | None:
        if self.result and self.result.best and self.monitor in self.result.best:
            return self.result.best
        monitored = self.series.get(self.monitor)
        if monitored is None or np.isnan(monitored.values).all():
            return None
        pick = np.nanargmax if self.config.evaluation.maximises else np.nanargmin
        return self._evaluation(monitored.steps[pick(monitored.values)])

    @property
    def best_step(self) -> int | None:
        return evaluation_step(self.best) if self.best else None

    @property
    def baseline(self) -> Baseline | None:
        return self.result.baseline if self.result else None

    @property
    def evaluations(self) -> dict[str, Metrics]:
        """The best, latest, test and baseline metrics, where there are any, without their prefixes."""
        steps = [one.steps[-1] for name, one in self.series.items() if name.startswith("val_")]
        latest = self._evaluation(max(steps)) if steps else None
        found = {f"Best {self.monitor}": self.best, "Latest": latest, "Test": self.result.test if self.result else None}
        if self.baseline:
            found[f"Baseline ({self.baseline.predicts})"] = self.baseline.metrics
        return {
            label: {name.removeprefix("test_" if label == "Test" else "val_"): metrics[name] for name in metrics}
            for label, metrics in found.items()
            if metrics
        }

    @property
    def examples_per_second(self) -> float:
        _, examples, seconds = self.end
        return self.usage.examples_per_second if self.usage else examples / seconds

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in flatten(self.config.model_dump()).items() if not key.startswith("tune.")}

    def position_of(self, step: int) -> Position:
        """A step's position on every axis. Between logged steps, the seconds are interpolated."""
        if step == self.end[0]:
            return self.end
        return step, self.plan.batching.examples_after(step), float(np.interp(step, *self._clock))

    @cached_property
    def _clock(self) -> tuple[Numbers, Numbers]:
        logged = [self.series[name].at for name in (self.monitor, "train_loss") if name in self.series]
        positions = np.concatenate([[[0, 0, 0]], *logged, [self.end]])
        steps, indices = np.unique(positions[:, 0], return_index=True)
        return steps, positions[indices, 2]

    def _evaluation(self, step: float) -> Metrics:
        measured = {name: one.values[one.steps == step] for name, one in self.series.items() if name.startswith("val_")}
        return {"step": int(step)} | {name: float(values[-1]) for name, values in measured.items() if values.size}


def read_run(folder: RunFolder, name: str) -> RunView:
    is_live = is_locked(folder.path)  # first, or a run that ends meanwhile would seem to have been killed
    plan, result = folder.read_plan(), folder.read_result()
    starts = read_starts(folder.environment)
    series, damaged_lines = read_series(folder.metrics)
    restarts = _with_resumes(folder.read_restarts() or (result.restarts if result else []), starts, plan)
    usage = (result and result.usage) or folder.read_usage()
    config, media = folder.read_config(), MediaReader(folder).items()
    return RunView(name, config, plan, result, is_live, series, damaged_lines, restarts, usage, starts, media)


def winners(runs: Sequence[RunView]) -> list[int]:
    """The indices of the runs with the best value. There are none if they monitor different things, or all tie."""
    if len({(run.monitor, run.config.evaluation.maximises) for run in runs if run.best}) > 1:
        return []
    values = {
        index: run.config.evaluation.sign * value
        for index, run in enumerate(runs)
        if run.best and (value := run.best[run.monitor]) is not None
    }
    best = [index for index, value in values.items() if value == min(values.values())]
    return best if len(best) < len(runs) else []


def _with_resumes(restarts: list[Restart], starts: list[StartRecord], plan: Plan) -> list[Restart]:
    """The restarts, plus a "resumed" for each later start that no fault accounts for."""
    unmatched, resumes = [restart.step for restart in restarts], []
    for index, start in enumerate(starts):
        if start.step in unmatched and index:
            unmatched.remove(start.step)
        elif start.step:
            detail = "The command was run again."
            resumes.append(Restart(start.step, "resumed", detail, len(start.workers), plan.micro_batch_size))
    return sorted(restarts + resumes, key=lambda restart: restart.step)


def environment_of(starts: Sequence[StartRecord]) -> dict[str, str]:
    """The rows of the environment's table. A value that changed between starts is shown as "a → b"."""
    rows = [_environment_rows(start) for start in starts]
    keys = dict.fromkeys(key for own in rows for key in own)
    changes = {key: " → ".join(text for text, _ in groupby(own.get(key, "none") for own in rows)) for key in keys}
    return {"started": starts[0].time} | changes if starts else {}


def _environment_rows(start: StartRecord) -> dict[str, str]:
    machine, rows = start.machine, dict(start.versions)
    if git := start.git:
        commit = f"{git.commit} on {git.branch}" if git.branch else git.commit
        rows["commit"] = f"{commit}, with changes" if git.is_dirty else commit
    rows["machine"] = f"{machine.host}, {machine.system}"
    rows["processor"] = f"{machine.processor}, {counted(machine.cores, 'core')}"
    rows["memory"] = f"{machine.memory_bytes / 2**30:,.0f} GiB"
    if start.workers:
        devices = ", ".join(f"{count} × {name}" for name, count in Counter(one.device for one in start.workers).items())
        rows["workers"] = f"{devices}, on {counted(len({one.host for one in start.workers}), 'host')}"
    return rows


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def whole(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    return quantity(value)


def duration(seconds: float | None) -> str:
    if seconds is None or math.isnan(seconds):
        return UNKNOWN
    if seconds < 59.95:
        return f"{seconds * 1000:.3g} ms" if 0 < seconds < 0.9995 else f"{seconds:.3g} s"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))


def setting(value: Any) -> str:
    """A setting's value as a config would spell it."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def status(name: str) -> str:
    return {"early_stopped": "stopped early", "reached": "reached the target"}.get(name, name)

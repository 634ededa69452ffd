"""The charts of the runs: which logged series share a chart, and the marks on them."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.formatting import abbreviated_list
from orchestrator.reporting.page.charts import AXES, Chart, Line, Series, Style, rounded, thinned
from orchestrator.reporting.page.runs import RunView, status

_MIN_INTERVAL_SECONDS = 0.05  # the clock is logged in milliseconds
_INTERVALS = 1000
_TRAINING_CHARTS: dict[str, tuple[Chart, Style]] = {
    "lr": (Chart("Learning rate", [], from_zero=True), "plain"),
    "global_batch_size": (Chart("Global batch", [], "examples per step", from_zero=True), "stairs"),
    "grad_norm": (Chart("Gradient norm", [], "before clipping", from_zero=True), "noisy"),
    "examples_per_second": (Chart("Throughput", [], "examples/s, with evaluation and saving", from_zero=True), "noisy"),
    "tokens_per_second": (Chart("Tokens per second", [], "training steps only", from_zero=True), "noisy"),
    "noise_scale": (Chart("Gradient noise scale", [], "in examples"), "plain"),
}
_TITLES = {"loss": "Validation losses", "chosen_reward": "Rewards", "rejected_reward": "Rewards"}
_NOT_CHARTED = ("noise_scale_tokens",)
_WITH_PARTS = ("lr", "grad_norm")  # `lr_GROUP` and `grad_norm_PHASE` are drawn in the same chart
_MAX_LEGEND, _FAINT_POINTS = 6, 300


def run_charts(runs: Sequence[RunView]) -> list[Chart]:
    """The charts of these runs: losses, then metrics with the monitored one first, then the training's own."""
    series = [run.series | _derived(run) for run in runs]

    def lines(name: str, style: Style) -> list[Line]:
        return [
            Line(run.name, index, own[name], style, index, run.best_step if style == "dotted" else None)
            for index, (run, own) in enumerate(zip(runs, series, strict=True))
            if name in own
        ]

    training, validation = lines("train_loss", "noisy"), lines("val_loss", "dotted")
    if len(runs) == 1:
        both = [replace(line, name="training", group="training") for line in training]
        both += [replace(line, name="validation", group="validation", colour=1) for line in validation]
        charts = [Chart("Loss", both, is_wide=True)]
    else:
        charts = [Chart("Training loss", training, is_wide=True), Chart("Validation loss", validation, is_wide=True)]
    monitors, logged = [run.monitor for run in runs], [*dict.fromkeys(name for own in series for name in own)]
    prefixes = _prefixes(logged)
    for title, names in _by_metric(logged, prefixes, monitors).items():
        drawn = {name: lines(name, "dotted" if name.startswith("val_") else "noisy") for name in names}
        if len(runs) == 1 and len(names) > 1:
            colours = [prefixes.index(_prefix_of(name, prefixes)) for name in names]  # the same in every chart
            colours = colours if len(set(colours)) == len(names) else [*range(len(names))]
            together = [
                replace(drawn[name][0], name=name, group=name, colour=colour)
                for name, colour in zip(names, colours, strict=True)
            ]
            charts.append(Chart(title, together, f"{monitors[0]} is monitored" if monitors[0] in names else ""))
            continue
        for name, own in drawn.items():
            own = [replace(own[0], colour=1)] if len(runs) == 1 and name.startswith("val_") else own
            charts.append(Chart(name, own, "monitored" if name in monitors else ""))
    for name, (chart, style) in _TRAINING_CHARTS.items():
        chart = replace(chart, lines=lines(name, style))
        charts.append(_with_parts(chart, name, style, runs) if name in _WITH_PARTS else chart)
    return [chart for chart in charts if chart.lines]


def _prefixes(logged: list[str]) -> list[str]:
    """How the names of each split and named validation set begin. A set has a loss, which training does not log."""
    losses = [name.removeprefix("val_") for name in logged if name.startswith("val_") and name.endswith("_loss")]
    sets = [f"val_{loss.removesuffix('loss')}" for loss in losses if loss != "loss" and f"train_{loss}" not in logged]
    return ["train_", "val_", *sets, ""]


def _prefix_of(name: str, prefixes: list[str]) -> str:
    return max(filter(name.startswith, prefixes), key=len)


def _by_metric(logged: list[str], prefixes: list[str], monitors: list[str]) -> dict[str, list[str]]:
    """The task's own names, grouped by what they measure: one metric in training and on each validation set."""
    elsewhere = ("train_loss", "val_loss", *_TRAINING_CHARTS, *_NOT_CHARTED)
    parts = tuple(f"{name}_" for name in _WITH_PARTS)
    groups: dict[str, list[str]] = {}
    for name in sorted(logged, key=lambda name: name.startswith("val_")):
        if name not in elsewhere and not name.startswith(parts):
            metric = name.removeprefix(_prefix_of(name, prefixes))
            groups.setdefault(_TITLES.get(metric, metric), []).append(name)

    def rank(title: str) -> tuple[bool, ...]:
        names = groups[title]
        is_monitored, is_evaluated = any(name in monitors for name in names), names[-1].startswith("val_")
        return is_monitored, title == _TITLES["loss"], title.startswith("loss_"), is_evaluated

    return {title: groups[title] for title in sorted(groups, key=rank, reverse=True)}


def _with_parts(chart: Chart, whole: str, style: Style, runs: Sequence[RunView]) -> Chart:
    """Add a line for each parameter group or phase. Where a legend cannot hold them, they are faint."""
    parts = [_distinct_parts(run, whole) for run in runs]
    if not any(parts):
        return chart
    if len(runs) == 1 and len(parts[0]) <= _MAX_LEGEND:
        own = runs[0].series.get(whole)
        is_repeated = own is None or _identity(own) in map(_identity, parts[0].values())
        named = [*([(whole, own)] if own and not is_repeated else []), *parts[0].items()]
        lines = [Line(name, colour, one, style, 0, group=name) for colour, (name, one) in enumerate(named)]
        return replace(chart, lines=lines)
    faint = []
    for index, (run, own_parts) in enumerate(zip(runs, parts, strict=True)):
        for name, one in own_parts.items():
            kept = thinned(one.values, _FAINT_POINTS)  # or they would use up the page's points
            label = name if len(runs) == 1 else f"{run.name}: {name}"
            faint.append(Line(label, index, Series(one.at[kept], one.values[kept]), "faint", index))
    note = ", ".join(filter(None, [chart.note, f"faint: each {'group' if whole == 'lr' else 'phase'}"]))
    return replace(chart, lines=[*faint, *chart.lines], note=note)


def _distinct_parts(run: RunView, whole: str) -> dict[str, Series]:
    """The series whose names are `WHOLE_PART`, by part. Those that are equal stand once."""
    equal: dict[bytes, list[str]] = {}
    for name, one in run.series.items():
        if name.startswith(f"{whole}_"):
            equal.setdefault(_identity(one), []).append(name.removeprefix(f"{whole}_"))
    return {abbreviated_list(names, 2): run.series[f"{whole}_{names[0]}"] for names in equal.values()}


def _identity(series: Series) -> bytes:
    return hashlib.sha256(series.steps.tobytes() + series.values.tobytes()).digest()


def _derived(run: RunView) -> dict[str, Series]:
    if (loss := run.series.get("train_loss")) is None:
        return {}
    logged = run.series.get("global_batch_size", Series(loss.at, np.full(len(loss.at), run.plan.global_batch_size)))
    derived = {"global_batch_size": Series(logged.at, np.minimum(logged.values, run.plan.train_examples))}
    return derived | ({"examples_per_second": rates} if (rates := _throughput(loss)).values.size else {})


def _throughput(loss: Series) -> Series:
    """Examples per second, over intervals that are long enough to time."""
    timed = loss.at[np.isfinite(loss.at).all(axis=1)]
    clock = np.maximum.accumulate(timed[:, 2])
    interval = max(clock.max(initial=0) / _INTERVALS, _MIN_INTERVAL_SECONDS)
    ends, end = [], 0
    while end < len(clock):
        ends.append(end)
        end = int(clock.searchsorted(clock[end] + interval))
    return Series(timed[ends[1:]], np.diff(timed[ends, 1]) / np.diff(clock[ends]))


def marks(runs: Sequence[RunView]) -> list[dict[str, Any]]:
    """Each run's best step, restarts and end, on every axis."""
    found = []
    for index, run in enumerate(runs):
        events = [("restart", f"restart: {restart.cause}", restart.step) for restart in run.restarts]
        events += [("best", f"best {run.monitor}", run.best_step)] if run.best_step is not None else []
        events += [("stop", status(run.status), int(run.end[0]))] if run.result else []
        for kind, label, step in events:
            position = dict(zip(AXES, rounded(np.array(run.position_of(step), dtype=float), 15), strict=True))
            found.append({"run": index, "kind": kind, "label": label} | position)
    return found

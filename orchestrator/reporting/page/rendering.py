"""Filling in the page's templates. All text passes through one place, which hides secrets, and is then escaped."""

import hashlib
import time
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from orchestrator.config.secrets import Secrets
from orchestrator.formatting import abbreviated_list, counted, measured
from orchestrator.reporting.page.charts import AXES, Chart, Line, Series, Style, as_data, rounded, thinned
from orchestrator.reporting.page.gallery import read_gallery
from orchestrator.reporting.page.runs import UNKNOWN, RunView, duration, environment_of, number, setting, status, whole
from orchestrator.reporting.page.searches import SearchView

SIGNATURE = '<meta name="generator" content="orchestrator">'

_SCRIPTS = ("scales.js", "drawing.js", "hovering.js", "controls.js")
_MIN_INTERVAL_SECONDS = 0.05  # the clock is logged in milliseconds
_INTERVALS = 1000
_TRAINING_CHARTS: dict[str, tuple[Chart, Style]] = {
    "lr": (Chart("Learning rate", [], from_zero=True), "plain"),
    "global_batch_size": (Chart("Global batch", [], "examples in a step", from_zero=True), "stairs"),
    "grad_norm": (Chart("Gradient norm", [], "before clipping", from_zero=True), "noisy"),
    "examples_per_second": (Chart("Throughput", [], "examples/s, with pauses", from_zero=True), "noisy"),
    "tokens_per_second": (Chart("Tokens a second", [], "without pauses", from_zero=True), "noisy"),
    "noise_scale": (Chart("Gradient noise scale", [], "in examples"), "plain"),
}
_NOT_CHARTED = ("noise_scale_tokens",)
_WITH_PARTS = ("lr", "grad_norm")  # `lr_GROUP` and `grad_norm_PHASE` are drawn in the same chart
_MAX_LEGEND, _FAINT_POINTS = 6, 300


def render(runs: Sequence[RunView], searches: Sequence[SearchView]) -> str:
    configs = [one.config for one in runs] + [one.config for one in searches]
    secrets = Secrets(*(config.model_dump() for config in configs))
    of_runs, of_searches = _run_charts(runs), [search.charts() for search in searches]
    data = {
        # In the order in which they stand on the page.
        "charts": as_data([*(chart for charts in of_searches for chart in charts), *of_runs], secrets.redact),
        "marks": secrets.redact(_marks(runs)),
        "runs": [secrets.redact(run.name) for run in runs],
    }
    settings = [secrets.redact(run.settings) for run in runs]
    environments = [environment_of(run.starts) for run in runs]
    script = "\n".join(map(_asset, _SCRIPTS))
    page = _templates(secrets).get_template("page.html")
    return page.render(
        runs=runs,
        curves=of_runs,
        gallery=read_gallery(runs, secrets.redact),
        searches=[*zip(searches, of_searches, strict=True)],
        settings=_rows(_differing_settings(runs) if len(runs) > 1 else _keys(settings), settings),
        environment={key: _merge_if_equal(cells) for key, cells in _rows(_keys(environments), environments).items()},
        metrics=[name for name in _keys([own for run in runs for own in run.evaluations.values()]) if name != "step"],
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        data=data,
        signature=Markup(SIGNATURE),
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _run_charts(runs: Sequence[RunView]) -> list[Chart]:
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
    monitors = [run.monitor for run in runs]
    logged = sorted(_keys(series), key=lambda name: (not name.startswith("train_loss_"), not name.startswith("val_")))
    parts = tuple(f"{name}_" for name in _WITH_PARTS)
    for name in dict.fromkeys([*monitors, *logged]):
        if name not in ("train_loss", "val_loss", *_TRAINING_CHARTS, *_NOT_CHARTED) and not name.startswith(parts):
            is_validation = name.startswith("val_")
            drawn = lines(name, "dotted" if is_validation else "noisy")
            drawn = [replace(line, colour=1) for line in drawn] if len(runs) == 1 and is_validation else drawn
            charts.append(Chart(name, drawn, "monitored" if name in monitors else ""))
    for name, (chart, style) in _TRAINING_CHARTS.items():
        chart = replace(chart, lines=lines(name, style))
        charts.append(_with_parts(chart, name, style, runs) if name in _WITH_PARTS else chart)
    return [chart for chart in charts if chart.lines]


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


def _marks(runs: Sequence[RunView]) -> list[dict[str, Any]]:
    """Each run's best step, restarts and end, on every axis."""
    found = []
    for index, run in enumerate(runs):
        events = [("restart", f"restart: {restart.cause}", restart.step) for restart in run.restarts]
        events += [("best", "best", run.best_step)] if run.best_step is not None else []
        events += [("stop", status(run.status), int(run.end[0]))] if run.result else []
        for kind, label, step in events:
            position = dict(zip(AXES, rounded(np.array(run.position_of(step), dtype=float), 15), strict=True))
            found.append({"run": index, "kind": kind, "label": label} | position)
    return found


def _differing_settings(runs: Sequence[RunView]) -> list[str]:
    values = [run.settings for run in runs]

    def is_same(key: str) -> bool:
        first = values[0].get(key)
        return all(key in one and (one[key] == first or repr(one[key]) == repr(first)) for one in values)  # NaN too

    return [key for key in _keys(values) if key != "output" and not is_same(key)]


def _keys(values: Sequence[dict[str, Any]]) -> list[str]:
    return [*dict.fromkeys(key for own in values for key in own)]


def _rows(keys: list[str], values: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    return {key: [setting(own[key]) if key in own else UNKNOWN for own in values] for key in keys}


def _merge_if_equal(cells: list[str]) -> list[str]:
    return cells[:1] if len(set(cells)) == 1 else cells


def _templates(secrets: Secrets) -> jinja2.Environment:
    def redact(value: Any) -> Any:
        return value if isinstance(value, Markup) else secrets.redact(value)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.reporting.page"),
        autoescape=True,
        finalize=redact,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.filters |= {one.__name__: one for one in (number, whole, duration, setting, status, counted, measured)}
    templates.filters["base64"] = _base64
    return templates


def _base64(data: bytes) -> Markup:
    return Markup(b64encode(data).decode())


def _asset(name: str) -> str:
    return files("orchestrator.reporting.page").joinpath("assets", name).read_text(encoding="utf-8")

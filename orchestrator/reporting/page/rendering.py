"""Filling in the page. All text passes through one place, which hides secrets, and is then escaped.

Which charts some runs get, and what is marked on them.
"""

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
from orchestrator.formatting import counted
from orchestrator.reporting.page import runs
from orchestrator.reporting.page.charts import AXES, Chart, Line, Series, Style, as_data, rounded
from orchestrator.reporting.page.runs import Run, differing_settings, environment_of, status
from orchestrator.reporting.page.searches import Search

_SHORTEST_INTERVAL = 0.05  # the clock is logged in milliseconds
_INTERVALS = 1000

_OF_TRAINING: dict[str, tuple[Chart, Style]] = {
    "lr": (Chart("Learning rate", [], from_zero=True), "plain"),
    "global_batch_size": (Chart("Global batch", [], "examples in a step", from_zero=True), "stairs"),
    "examples_per_second": (Chart("Throughput", [], "examples/s, with pauses", from_zero=True), "noisy"),
    "tokens_per_second": (Chart("Tokens a second", [], "without pauses", from_zero=True), "noisy"),
    "noise_scale": (Chart("Gradient noise scale", [], "in examples"), "plain"),
}
_SAID_ANOTHER_WAY = ("noise_scale_tokens",)

SIGNATURE = '<meta name="generator" content="orchestrator">'

_SCRIPTS = ("scales.js", "drawing.js", "hovering.js", "controls.js")


def curves(runs: Sequence[Run]) -> list[Chart]:
    """Losses and metrics first, the monitored one ahead of the others, and then how the steps were taken."""
    series = [run.series | _derived(run) for run in runs]

    def lines(name: str, style: Style) -> list[Line]:
        return [
            Line(run.name, number, own[name], style, number, run.best_step if style == "dotted" else None)
            for number, (run, own) in enumerate(zip(runs, series, strict=True))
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
    for name in dict.fromkeys([*monitors, *(name for own in series for name in own)]):
        if name not in ("train_loss", "val_loss", *_OF_TRAINING, *_SAID_ANOTHER_WAY):
            drawn = lines(name, "dotted" if name.startswith("val_") else "noisy")
            drawn = [replace(line, colour=1) for line in drawn] if len(runs) == 1 else drawn
            charts.append(Chart(name, drawn, "monitored" * (name in monitors)))
    charts += [replace(chart, lines=lines(name, style)) for name, (chart, style) in _OF_TRAINING.items()]
    return [chart for chart in charts if chart.lines]


def marks(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each run's best step, restarts and end, on every axis."""
    found = []
    for number, run in enumerate(runs):
        events = [("restart", f"restart: {restart.cause}", restart.step) for restart in run.restarts]
        events += [("best", "best", run.best_step)] if run.best_step is not None else []
        events += [("stop", status(run.status), int(run.end[0]))] if run.result else []
        for kind, label, step in events:
            position = dict(zip(AXES, rounded(np.array(run.position_of(step), dtype=float), 15), strict=True))
            found.append({"run": number, "kind": kind, "label": label} | position)
    return found


def _derived(run: Run) -> dict[str, Series]:
    if (loss := run.series.get("train_loss")) is None:
        return {}
    logged = run.series.get("global_batch_size", Series(loss.at, np.full(len(loss.at), run.plan.global_batch_size)))
    derived = {"global_batch_size": Series(logged.at, np.minimum(logged.values, run.plan.train_examples))}
    return derived | ({"examples_per_second": rates} if (rates := _throughput(loss)).values.size else {})


def _throughput(loss: Series) -> Series:
    """Over intervals that are long enough to time."""
    timed = loss.at[np.isfinite(loss.at).all(axis=1)]
    clock = np.maximum.accumulate(timed[:, 2])
    interval = max(clock.max(initial=0) / _INTERVALS, _SHORTEST_INTERVAL)
    ends, end = [], 0
    while end < len(clock):
        ends.append(end)
        end = int(clock.searchsorted(clock[end] + interval))
    return Series(timed[ends[1:]], np.diff(timed[ends, 1]) / np.diff(clock[ends]))


def render(runs: Sequence[Run], searches: Sequence[Search]) -> str:
    configs = [one.config for one in runs] + [one.config for one in searches]
    secrets = Secrets(*(config.model_dump() for config in configs))
    of_runs, of_searches = curves(runs), [search.charts() for search in searches]
    data = {
        # In the order in which they stand on the page.
        "charts": as_data([*(chart for charts in of_searches for chart in charts), *of_runs], secrets.hidden_in),
        "marks": secrets.hidden_in(marks(runs)),
        "runs": [secrets.hidden_in(run.name) for run in runs],
    }
    settings = [secrets.hidden_in(run.settings) for run in runs]
    environments = [environment_of(run.starts) for run in runs]
    script = "\n".join(map(_asset, _SCRIPTS))
    page = _templates(secrets).get_template("page.html")
    return page.render(
        runs=runs,
        curves=of_runs,
        searches=[*zip(searches, of_searches, strict=True)],
        settings=_rows(differing_settings(runs) if len(runs) > 1 else _keys(settings), settings),
        environment={key: _once(cells) for key, cells in _rows(_keys(environments), environments).items()},
        figures=[name for name in _keys([own for run in runs for own in run.evaluations.values()]) if name != "step"],
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        data=data,
        signature=Markup(SIGNATURE),
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _keys(values: Sequence[dict[str, Any]]) -> list[str]:
    return [*dict.fromkeys(key for own in values for key in own)]


def _rows(keys: list[str], values: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    return {key: [runs.setting(own[key]) if key in own else runs.UNKNOWN for own in values] for key in keys}


def _once(cells: list[str]) -> list[str]:
    return cells[:1] if len(set(cells)) == 1 else cells


def _templates(secrets: Secrets) -> jinja2.Environment:
    def shown(value: Any) -> Any:
        return value if isinstance(value, Markup) else secrets.hidden_in(value)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.reporting.page"),
        autoescape=True,
        finalize=shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    for one in (runs.figure, runs.whole, runs.duration, runs.setting, runs.status, counted):
        templates.filters[one.__name__] = one
    templates.filters["base64"] = _base64
    return templates


def _base64(data: bytes) -> Markup:
    return Markup(b64encode(data).decode())


def _asset(name: str) -> str:
    return files("orchestrator.reporting.page").joinpath("assets", name).read_text(encoding="utf-8")

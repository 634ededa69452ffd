"""Filling in the page's templates. All text passes through one place, which hides secrets, and is then escaped."""

import hashlib
import time
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from orchestrator.config.secrets import Secrets
from orchestrator.formatting import abbreviated_list, counted, measured
from orchestrator.reporting.page.charts import as_data
from orchestrator.reporting.page.curves import marks, run_charts
from orchestrator.reporting.page.gallery import read_gallery
from orchestrator.reporting.page.runs import (
    UNKNOWN,
    RunView,
    duration,
    environment_of,
    number,
    setting,
    status,
    whole,
    winners,
)
from orchestrator.reporting.page.searches import SearchView, label

SIGNATURE = '<meta name="generator" content="orchestrator">'

_SCRIPTS = ("scales.js", "drawing.js", "hovering.js", "gestures.js", "controls.js")


def render(runs: Sequence[RunView], searches: Sequence[SearchView]) -> str:
    configs = [one.config for one in runs] + [one.config for one in searches]
    secrets = Secrets(*(config.model_dump() for config in configs))
    of_runs, of_searches = run_charts(runs), [search.charts() for search in searches]
    data = {
        # In the order in which they stand on the page.
        "charts": as_data([*(chart for charts in of_searches for chart in charts), *of_runs], secrets.redact),
        "marks": secrets.redact(marks(runs)),
        "runs": [secrets.redact(run.name) for run in runs],
    }
    settings = [secrets.redact(run.settings) for run in runs]
    environments = [environment_of(run.starts) for run in runs]
    script = "\n".join(map(_asset, _SCRIPTS))
    page = _templates(secrets).get_template("page.html")
    return page.render(
        runs=runs,
        winners=winners(runs),
        monitors=[*dict.fromkeys(run.monitor for run in runs if run.best)],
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
    formats = (number, whole, duration, setting, status, label, counted, measured, abbreviated_list)
    templates.filters |= {one.__name__: one for one in formats}
    templates.filters["base64"] = _base64
    return templates


def _base64(data: bytes) -> Markup:
    return Markup(b64encode(data).decode())


def _asset(name: str) -> str:
    return files("orchestrator.reporting.page").joinpath("assets", name).read_text(encoding="utf-8")

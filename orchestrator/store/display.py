"""The HTML in which a notebook shows the records that the Python API returns. Only `_element` writes markup."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

from orchestrator.formatting import counted

if TYPE_CHECKING:
    from orchestrator.store.records import Plan, Result
    from orchestrator.store.trials import TuneResult


def plan_html(plan: Plan) -> str:
    facts = {
        "workers": f"{plan.workers:,} on {'GPUs' if plan.device == 'cuda' else 'CPUs'}, in {plan.precision}",
        "global batch": plan.global_batch_size,
        "micro-batch": plan.micro_batch_size,
        "learning rate": plan.lr,
        "warm-up steps": plan.warmup_steps,
        "steps": plan.total_steps,
        "examples": plan.total_examples,
    }
    warnings = [_element("p", f"Warning: {warning}") for warning in plan.warnings]
    return _card("Plan", _table(facts.items()), *warnings, _folded("Why", plan.explanation))


def result_html(result: Result) -> str:
    verb = result.status.replace("early_stopped", "stopped early").capitalize()
    facts = {
        "steps": result.steps,
        "examples": result.examples,
        "workers": result.workers,
        "seconds": result.seconds,
        "restarts": len(result.restarts) or None,
        "skipped steps": result.skipped_steps or None,
        "checksum": result.checksum,
        "output": result.output,
    }
    splits = (("best", "val_", result.best), ("final", "val_", result.final), ("test", "test_", result.test))
    columns = {
        label: {name.removeprefix(prefix): value for name, value in metrics.items()}
        for label, prefix, metrics in splits
        if metrics and len(metrics) > 1
    }
    if baseline := result.baseline:
        columns[baseline.predicts] = {name.removeprefix("val_"): value for name, value in baseline.metrics.items()}
    names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    rows = [[name, *(metrics.get(name) for metrics in columns.values())] for name in names]
    return _card(f"{verb}: {result.reason}", _table(rows, ["", *columns]), _table(_known(facts)))


def search_html(result: TuneResult) -> str:
    recommended, best = result.recommended or {}, result.best
    facts = {
        "recommended global batch": recommended.get("global_batch_size"),
        "recommended learning rate": recommended.get("lr"),
        "critical batch size": result.critical_batch_size,
        f"target {result.monitor}": result.target,
        **({f"best {result.monitor}": best.value, "best trial": best.trial, **best.settings} if best else {}),
        "examples spent": result.examples_spent,
        "config": result.best_config,
    }
    header = ["global batch", "learning rate", "steps to target", "examples to target", "seconds a step"]
    rows = [
        [row.global_batch_size, row.lr, row.steps_to_target, row.examples_to_target, row.seconds_per_step]
        for row in result.batch_sizes
        if result.goal != "model"
    ]
    title = f"A search of {counted(result.trials, 'trial')}"
    answer = [_element("p", line) for line in (result.conclusions or [])[:2] if result.goal == "model" and not best]
    return _card(title, *answer, _table(_known(facts)), _table(rows, header), _folded("In words", result.summary))


class _Markup(str):
    """HTML that is not to be escaped again."""


def _element(tag: str, *content: str, attributes: str = "") -> _Markup:
    inner = "".join(part if isinstance(part, _Markup) else escape(part) for part in content)
    return _Markup(f"<{tag}{attributes}>{inner}</{tag}>")


def _card(title: str, *parts: str) -> str:
    # Without these classes, Jupyter typesets what stands between two dollar signs.
    return str(_element("div", _element("b", title), *parts, attributes=' class="tex2jax_ignore mathjax_ignore"'))


def _table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    body = [
        _element("tr", _element("th", _cell(name)), *(_element("td", _cell(v)) for v in rest)) for name, *rest in rows
    ]
    head = _element("thead", _element("tr", *(_element("th", name) for name in header))) if header else ""
    return _element("table", head, _element("tbody", *body)) if body else ""


def _folded(label: str, lines: list[str]) -> str:
    return _element("details", _element("summary", label), _element("pre", "\n".join(lines).strip("\n")))


def _known(facts: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(name, value) for name, value in facts.items() if value is not None]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "–" if value is None else f"{value:,}" if type(value) is int else str(value)

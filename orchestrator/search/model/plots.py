"""The pictures of a search for the best model."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator

from orchestrator.config.schema import Config
from orchestrator.search.figures import CHOSEN, FITTED, MEASURED, colour_of, picture
from orchestrator.search.model.forecast import Forecast
from orchestrator.search.model.full_length import FullLength
from orchestrator.search.model.results import Point
from orchestrator.storage.paths import StoragePath
from orchestrator.store.records import Plan
from orchestrator.store.trials import Estimate, HorizonRow


def draw_candidates(config: Config, planner: FullLength, chosen: Point, folder: StoragePath) -> None:
    sign = config.evaluation.sign
    with picture(folder / "candidates.png") as axes:
        for size in planner.sizes:
            if points := [point for point in planner.at(size) if math.isfinite(planner.value(point))]:
                rates, values = [point.lr for point in points], [sign * planner.value(point) for point in points]
                axes.plot(rates, values, "o-", color=colour_of(size, planner.sizes), label=f"batch {size:,}")
        for point, marker, colour, name in (
            (planner.own, "s", FITTED, "the config's"),
            (chosen, "o", CHOSEN, "recommended"),
        ):
            if math.isfinite(value := sign * planner.value(point)):
                axes.plot(point.lr, value, marker, color=colour, markersize=13, fillstyle="none", label=name)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.set(yscale="linear", title="Whole runs", xlabel="learning rate", ylabel=_plain(config.evaluation.monitor))
        axes.legend(fontsize="small")


def draw_forecast(config: Config, plan: Plan, found: Forecast, folder: StoragePath) -> None:
    sign, rate_law, loss_law = config.evaluation.sign, found.rate_law, found.loss_law
    with picture(folder / "horizon-rate.png") as axes:
        _by_size(axes, plan, found, lambda row: row.lr)
        if rate_law:
            _fit(axes, plan, found, partial(rate_law.at, size=found.size), found.best_lr is not None)
        _finish(axes, plan, "The best learning rate", "learning rate")
    with picture(folder / "horizon-value.png") as axes:
        axes.set(yscale="linear")
        _by_size(axes, plan, found, lambda row: sign * row.value)
        if loss_law:
            _fit(axes, plan, found, partial(loss_law.value, size=found.size), found.value is not None, sign)
        _finish(axes, plan, "The value at the best learning rate", _plain(config.evaluation.monitor))
    if loss_law and (found.critical_size or any(row.critical_batch_size for row in found.rows)):
        with picture(folder / "horizon-batch.png") as axes:
            each = plan.tokens_per_example or 1
            points = {row.examples * each: row.critical_batch_size for row in found.rows if row.critical_batch_size}
            axes.plot([*points], [*points.values()], "o", color=MEASURED, label="measured")
            _fit(axes, plan, found, loss_law.critical_size, found.critical_size is not None)
            _finish(axes, plan, "The critical batch size", "global batch")


def _by_size(axes: Axes, plan: Plan, found: Forecast, value_of: Callable[[HorizonRow], float]) -> None:
    sizes = sorted({row.global_batch_size for row in found.rows})
    for size in sizes:
        rows = [row for row in found.rows if row.global_batch_size == size]
        lengths = [row.examples * (plan.tokens_per_example or 1) for row in rows]
        axes.plot(lengths, [*map(value_of, rows)], "o-", color=colour_of(size, sizes), label=f"batch {size:,}")


def _fit(
    axes: Axes, plan: Plan, found: Forecast, law: Callable[[float], Estimate], is_supported: bool, sign: int = 1
) -> None:
    """The fit, on to the whole run only where the trials support that."""
    lengths = np.geomspace(found.rows[0].examples, plan.total_examples if is_supported else found.rows[-1].examples, 20)
    middle, low, high = sign * np.array([[one.value, one.low, one.high] for one in map(law, lengths)]).T
    lengths *= plan.tokens_per_example or 1
    axes.plot(
        lengths,
        middle,
        color=FITTED,
        label="fit, with its 90% interval" if is_supported else "fit, which does not extrapolate",
    )
    axes.fill_between(lengths, low, high, color=FITTED, alpha=0.15, linewidth=0)
    if is_supported:
        axes.plot(lengths[-1], middle[-1], "o", color=CHOSEN, markersize=9, label="the whole run")


def _finish(axes: Axes, plan: Plan, title: str, ylabel: str) -> None:
    axes.axvline(plan.total_examples * (plan.tokens_per_example or 1), color=CHOSEN, linestyle=":")
    axes.xaxis.set_major_locator(LogLocator())
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(title=title, xlabel=f"length in {'tokens' if plan.tokens_per_example else 'examples'}", ylabel=ylabel)
    axes.legend(fontsize="small")


def _plain(text: str) -> str:
    """matplotlib typesets what stands between two dollar signs."""
    return text.replace("$", r"\$")

"""The three pictures of a search for a batch size."""

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from orchestrator.search.summary import Answer, cost, seconds
from orchestrator.search.sweep import Sweep
from orchestrator.storage.paths import StoragePath

_MEASURED, _FITTED, _CHOSEN = "#1f5fa8", "#666666", "#d1495b"


def draw_all(sweep: Sweep, answer: Answer, folder: StoragePath) -> None:
    for name, draw in {"steps": _steps, "time": _time, "rates": _rates}.items():
        figure = Figure(figsize=(5.4, 3.8), layout="constrained")
        axes = figure.subplots()
        axes.set(xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        if draw(axes, sweep, answer):
            with (folder / f"{name}.png").atomic_write() as partial:
                figure.savefig(partial, format="png", dpi=130)


def _steps(axes: Axes, sweep: Sweep, answer: Answer) -> bool:
    sizes, fit = [row.global_batch_size for row in answer.reached], answer.fit
    steps = [row.steps_to_target or 0 for row in answer.reached]
    axes.plot(sizes, [steps[0] * sizes[0] / size for size in sizes], ":", color=_FITTED, label="perfect scaling")
    if fit.size and fit.fewest_steps:
        fine = [sizes[0] * (sizes[-1] / sizes[0]) ** (place / 50) for place in range(51)]
        axes.plot(fine, [fit.fewest_steps * (1 + fit.size / size) for size in fine], color=_FITTED, label="fit")
        axes.axvline(fit.size, color=_CHOSEN, label=f"critical batch size, {fit.size:,.0f}")
        ends = min(sizes[0], fit.size) / 1.3, max(sizes[-1], fit.size) * 1.3
        axes.axvspan(fit.low or ends[0], fit.high or ends[1], color=_CHOSEN, alpha=0.1, label="its 90% interval")
        axes.set_xlim(*ends)
    axes.plot(sizes, steps, "o", color=_MEASURED, label="measured, at the best rate")
    axes.set_xticks(sizes)
    axes.set(title="Steps to the target", xlabel="global batch", ylabel="steps")
    axes.legend()
    return True


def _time(axes: Axes, sweep: Sweep, answer: Answer) -> bool:
    rows = [row for row in answer.reached if row.seconds_per_step]
    axes.plot([*map(cost, rows)], [*map(seconds, rows)], "o-", color=_MEASURED)
    for row in rows:
        axes.annotate(f"{row.global_batch_size:,}", (cost(row), seconds(row)), (6, 6), textcoords="offset points")
        if row is answer.recommended:
            axes.plot(cost(row), seconds(row), "o", color=_CHOSEN, markersize=9, label="recommended")
            axes.legend()
    axes.set(xscale="linear", yscale="linear", xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(0, 1.2 * axes.get_xlim()[1])
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set(title="Time against compute, by batch size", xlabel="examples to the target", ylabel="seconds")
    return bool(rows)


def _rates(axes: Axes, sweep: Sweep, answer: Answer) -> bool:
    for place, size in enumerate(sweep.sizes):
        colour, tried = colormaps["viridis"](0.75 * place / max(len(sweep.sizes) - 1, 1)), sweep.at(size)
        points = [(one.lr, sweep.steps(one) or max(one.ending.steps, 1), sweep.steps(one)) for one in tried]
        if hits := [point[:2] for point in points if point[2]]:
            axes.plot(*zip(*hits, strict=True), "o-", color=colour, label=f"batch {size:,}")
        if misses := [point[:2] for point in points if not point[2]]:
            axes.plot(*zip(*misses, strict=True), "^", color=colour, fillstyle="none")
    axes.plot([], [], "^", color=_FITTED, fillstyle="none", label="ended here, short of it")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.set(title="The rates tried", xlabel="learning rate", ylabel="steps to the target")
    axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return True

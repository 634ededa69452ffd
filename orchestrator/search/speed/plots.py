"""The three pictures of a search for a batch size."""

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator

from orchestrator.search.figures import CHOSEN, FITTED, MEASURED, colour_of, picture
from orchestrator.search.speed.summary import Answer, cost, seconds
from orchestrator.search.speed.sweep import Sweep
from orchestrator.storage.paths import StoragePath


def draw_all(sweep: Sweep, answer: Answer, folder: StoragePath) -> None:
    drawings = {"steps": _steps, "rates": _rates} | ({"time": _time} if answer.fastest else {})
    for name, draw in drawings.items():
        with picture(folder / f"{name}.png") as axes:
            draw(axes, sweep, answer)


def _steps(axes: Axes, sweep: Sweep, answer: Answer) -> None:
    sizes, fit = [row.global_batch_size for row in answer.reached], answer.fit
    steps = [row.steps_to_target or 0 for row in answer.reached]
    axes.plot(sizes, [steps[0] * sizes[0] / size for size in sizes], ":", color=FITTED, label="perfect scaling")
    if fit.size and fit.fewest_steps:
        fine = [sizes[0] * (sizes[-1] / sizes[0]) ** (place / 50) for place in range(51)]
        axes.plot(fine, [fit.fewest_steps * (1 + fit.size / size) for size in fine], color=FITTED, label="fit")
        axes.axvline(fit.size, color=CHOSEN, label=f"critical batch size, {fit.size:,.0f}")
        ends = min(sizes[0], fit.size) / 1.3, max(sizes[-1], fit.size) * 1.3
        axes.axvspan(fit.low or ends[0], fit.high or ends[1], color=CHOSEN, alpha=0.1, label="its 90% interval")
        axes.set_xlim(*ends)
    axes.plot(sizes, steps, "o", color=MEASURED, label="measured, at the best learning rate")
    axes.set_xticks(sizes)
    axes.set(title="Steps to the target", xlabel="global batch", ylabel="steps")
    axes.legend()


def _time(axes: Axes, sweep: Sweep, answer: Answer) -> None:
    rows = [row for row in answer.reached if row.seconds_per_step]
    axes.plot([*map(cost, rows)], [*map(seconds, rows)], "o-", color=MEASURED)
    for row in rows:
        axes.annotate(f"{row.global_batch_size:,}", (cost(row), seconds(row)), (6, 6), textcoords="offset points")
        if row is answer.recommended:
            axes.plot(cost(row), seconds(row), "o", color=CHOSEN, markersize=9, label="recommended")
            axes.legend()
    axes.set(xscale="linear", yscale="linear", xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(0, 1.2 * axes.get_xlim()[1])
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set(title="Time against compute, by batch size", xlabel="examples to the target", ylabel="seconds")


def _rates(axes: Axes, sweep: Sweep, answer: Answer) -> None:
    for size in sweep.sizes:
        colour, tried = colour_of(size, sweep.sizes), sweep.at(size)
        points = [(one.lr, sweep.steps(one) or max(one.ending.steps, 1), sweep.steps(one)) for one in tried]
        if hits := [point[:2] for point in points if point[2]]:
            axes.plot(*zip(*hits, strict=True), "o-", color=colour, label=f"batch {size:,}")
        if misses := [point[:2] for point in points if not point[2]]:
            axes.plot(*zip(*misses, strict=True), "^", color=colour, fillstyle="none")
    axes.plot([], [], "^", color=FITTED, fillstyle="none", label="ended here, short of it")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.set(title="The learning rates tried", xlabel="learning rate", ylabel="steps to the target")
    axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))

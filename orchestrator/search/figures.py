"""The frame of a search's pictures."""

from collections.abc import Iterator
from contextlib import contextmanager

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from matplotlib.typing import ColorType

from orchestrator.storage.paths import StoragePath

MEASURED, FITTED, CHOSEN = "#1f5fa8", "#666666", "#d1495b"


@contextmanager
def picture(path: StoragePath) -> Iterator[Axes]:
    """Logarithmic axes, which are saved when the block ends."""
    figure = Figure(figsize=(5.4, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    yield axes
    with path.atomic_write() as partial:
        figure.savefig(partial, format="png", dpi=130)


def colour_of(size: int, sizes: list[int]) -> ColorType:
    return colormaps["viridis"](0.75 * sizes.index(size) / max(len(sizes) - 1, 1))

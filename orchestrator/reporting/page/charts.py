"""The data of the page's charts: series read from `metrics.jsonl`, and thinned to the points that are drawn."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from orchestrator.errors import InputError
from orchestrator.maths.batching import ceil_divide
from orchestrator.storage.paths import StoragePath

Numbers = NDArray[np.float64]
Indices = NDArray[np.intp]
Style = Literal["plain", "noisy", "dotted", "stairs", "points", "faint"]

AXES = ("step", "examples", "seconds")

_NOT_METRICS = (*AXES, "tokens")
_BYTES_AT_A_TIME = 1 << 22
_POINTS_ON_A_PAGE, _MAX_POINTS, _MIN_POINTS = 50_000, 3000, 20
_POINTS_PER_BIN = 3
_MIN_TO_SMOOTH, _WINDOWS_PER_SERIES, _MAX_IN_A_WINDOW = 30, 25, 1000


@dataclass(frozen=True)
class Series:
    """One metric's logged values, in the order of the steps."""

    at: Numbers
    """A row for each value, with a column for each of `AXES`. Older runs have NaN for seconds."""
    values: Numbers
    """NaN where the metric was not finite."""

    @property
    def steps(self) -> Numbers:
        return self.at[:, 0]


@dataclass(frozen=True)
class Line:
    name: str
    colour: int
    series: Series
    style: Style = "plain"
    run: int | None = None
    """The run whose checkbox hides it."""
    best_step: float | None = None
    group: str | None = None
    """What the chart's own legend calls the lines of this colour."""
    is_chosen: bool = False
    """Whether it is drawn in bold, on top of the others."""


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    note: str = ""
    is_wide: bool = False
    from_zero: bool = False
    own_axis: str | None = None
    """The name of the horizontal axis, in a chart that does not follow the page's choice of axis."""
    is_log_x: bool = False
    categories: list[str] = field(default_factory=list)
    """The names of 0, 1, 2 and so on along its own axis."""
    target: float | None = None
    limits: tuple[float, float] | None = None
    """The lowest and highest value that the vertical axis makes room for."""

    @property
    def legend(self) -> dict[str, int]:
        return {line.group: line.colour for line in self.lines if line.group}


def read_series(path: StoragePath) -> tuple[dict[str, Series], list[int]]:
    """Each metric's series, and the numbers of the damaged lines. It is quick enough for millions of rows."""
    tables: dict[tuple[str, ...], list[Numbers]] = defaultdict(list)
    damaged, lines_before = [], 0
    with suppress(FileNotFoundError), path.local_copy() as copy, copy.open("rb") as file:
        while lines := file.readlines(_BYTES_AT_A_TIME):
            cells: dict[tuple[str, ...], list[Any]] = defaultdict(list)
            for number, line in enumerate(lines, lines_before + 1):
                try:
                    row = from_json(line)
                    cells[tuple(row.keys())] += row.values()
                except (ValueError, AttributeError):
                    if line.endswith(b"\n"):
                        damaged.append(number)
            for names, values in cells.items():
                tables[names].append(_table(names, values, path))
            lines_before += len(lines)
            if not lines[-1].endswith(b"\n"):  # or the rest of it would be taken for a line
                break
    return _by_metric(tables), damaged


def _table(names: tuple[str, ...], cells: list[Any], path: StoragePath) -> Numbers:
    with suppress(ValueError, TypeError):
        table = np.array(cells, dtype=np.float64).reshape(-1, len(names))
        if np.isfinite(table[:, names.index("step")]).all():
            return np.where(np.isfinite(table), table, np.nan)
    raise InputError(
        f"{path}: a row with {', '.join(names) or 'nothing'} lacks a step or is not all numbers. Remove it."
    )


def _by_metric(tables: dict[tuple[str, ...], list[Numbers]]) -> dict[str, Series]:
    parts = defaultdict(list)
    for names, blocks in tables.items():
        columns = dict(zip(names, np.concatenate(blocks).T, strict=True))
        at = np.column_stack([columns.get(axis, columns["step"] * np.nan) for axis in AXES])
        for name in names:
            if name not in _NOT_METRICS:
                parts[name].append(Series(at, columns[name]))
    return {name: _joined(some) for name, some in parts.items()}


def _joined(parts: list[Series]) -> Series:
    order = np.argsort(np.concatenate([part.steps for part in parts]), kind="stable")
    at, values = np.concatenate([part.at for part in parts]), np.concatenate([part.values for part in parts])
    return Series(at[order], values[order])


def as_data(charts: Sequence[Chart], redact: Callable[[str], str]) -> list[dict[str, Any]]:
    """The charts as JSON for the page's script, with a bounded number of points. `redact` is applied to all text."""
    max_points = _points_for_a_line([len(line.series.values) for chart in charts for line in chart.lines])
    return [
        {
            "lines": [_line(line, max_points) | {"name": redact(line.name)} for line in chart.lines],
            "fromZero": chart.from_zero,
            "ownAxis": chart.own_axis and redact(chart.own_axis),
            "isLogX": chart.is_log_x,
            "categories": [*map(redact, chart.categories)],
            "target": chart.target,
            "limits": chart.limits,
        }
        for chart in charts
    ]


def _points_for_a_line(lengths: list[int]) -> int:
    """The maximum number of points in one line. Long lines divide what the short ones leave of the page's budget."""
    left = _POINTS_ON_A_PAGE
    for done, length in enumerate(sorted(lengths)):
        if min(length, _MAX_POINTS) > (each := left // (len(lengths) - done)):
            return max(each, _MIN_POINTS)
        left -= min(length, _MAX_POINTS)
    return _MAX_POINTS


def _line(line: Line, max_points: int) -> dict[str, Any]:
    series = line.series
    indices = np.union1d(thinned(series.values, max_points), np.flatnonzero(series.steps == line.best_step))
    is_smoothed = line.style == "noisy" and len(series.values) >= _MIN_TO_SMOOTH
    return {
        "colour": line.colour,
        "style": line.style,
        "run": line.run,
        "isChosen": line.is_chosen,
        "bestStep": line.best_step,
        **{axis: rounded(column, 15) for axis, column in zip(AXES, series.at[indices].T, strict=True)},
        "values": rounded(series.values[indices], 7),
        "trend": rounded(trend(series.values, indices), 5) if is_smoothed else None,
    }


def thinned(values: Numbers, max_points: int) -> Indices:
    """The indices of both ends, and of each bin's minimum, maximum and first NaN, so that no spike or gap is lost."""
    if len(values) <= max_points:
        return np.arange(len(values))
    bins = max((max_points - 2) // _POINTS_PER_BIN, 1)
    length = ceil_divide(len(values), bins)
    rows = np.pad(values, (0, -len(values) % length), mode="edge").reshape(-1, length)
    starts, gaps = np.arange(len(rows)) * length, np.isnan(rows)
    lowest, highest = np.where(gaps, np.inf, rows).argmin(axis=1), np.where(gaps, -np.inf, rows).argmax(axis=1)
    first_gaps = (starts + gaps.argmax(axis=1))[gaps.any(axis=1)]
    return np.unique(np.concatenate([[0, len(values) - 1], starts + lowest, starts + highest, first_gaps]))


def trend(values: Numbers, indices: Indices) -> Numbers:
    """The median around each index, which neither lags nor follows a spike. Its window is narrow where a run begins."""
    medians = np.full(len(indices), np.nan)
    widest = max(len(values) // (2 * _WINDOWS_PER_SERIES), 2)
    for number, index in enumerate(indices.tolist()):
        half = min(widest, (index + 3) // 4)
        window = values[index - half : index + half + 1 : 1 + 2 * half // _MAX_IN_A_WINDOW]
        if (finite := window[~np.isnan(window)]).size:
            medians[number] = np.median(finite)
    return np.where(np.isnan(values[indices]), np.nan, medians)


def rounded(numbers: Numbers, digits: int) -> list[float | int | None]:
    """The numbers in their shortest JSON form, with None for NaN."""
    values = [float(f"{number:.{digits}g}") for number in numbers.tolist()]
    return [int(one) if one.is_integer() and abs(one) < 1e15 else one if np.isfinite(one) else None for one in values]

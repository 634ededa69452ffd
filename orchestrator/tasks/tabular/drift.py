"""Warnings about rows that are unlike the training rows: far values, gaps and unknown categories."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.sampler import Indices
from orchestrator.data.scratch import chunks
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.tabular.state import CategoryColumn, NumberColumn, TableColumns

_FAR_WIDTHS = 3  # of the training range; new rows with a long tail often pass it by one
_FAR_DEVIATIONS = 10  # for an older run, which stored no range
_MIN_ROWS = 10  # of fewer, most may be unusual by chance
_COLUMNS_DESCRIBED = 3


class Drift:
    """Running counts of how a table's rows differ from the training rows."""

    def __init__(self, columns: TableColumns) -> None:
        self._columns, self.rows = columns, 0
        self._inputs = _NumberDrift(columns.numbers)
        self._target = _NumberDrift(columns.all_numbers()[len(columns.numbers) :])
        self._unknown = np.zeros(len(columns.categories), np.int64)

    def add(self, numbers: NDArray[np.float64], categories: Indices) -> None:
        """Count a piece. `numbers` has a row of raw values for each column; `categories` is encoded."""
        self.rows += len(categories)
        self._inputs.add(numbers)
        self._unknown += np.count_nonzero(categories == 0, axis=0)

    def add_targets(self, targets: NDArray[Any]) -> None:
        for part in chunks(targets) if isinstance(self._columns.target, NumberColumn) else ():
            self._target.add(part[None])

    def warnings(self) -> list[str]:
        unknown = unknown_category_warnings(self.rows, self._unknown, self._columns)
        return [*self._inputs.warnings(self.rows), *self._target.warnings(self.rows), *unknown]


class _NumberDrift:
    def __init__(self, columns: Sequence[NumberColumn]) -> None:
        self._columns = columns
        self._low, self._high, self._margin = np.array(list(map(_bounds, columns))).reshape(-1, 3).T[..., None]
        self._gaps, self._outside, self._far = np.zeros((3, len(columns)), np.int64)
        self._excess, self._farthest = np.zeros((2, len(columns)))

    def add(self, values: NDArray[np.float64]) -> None:
        excess = np.fmax(np.maximum(self._low - values, values - self._high), 0)  # 0 for a gap
        self._gaps += np.isnan(values).sum(axis=1)
        self._outside += (excess > 0).sum(axis=1)
        self._far += (excess > self._margin).sum(axis=1)
        worst = np.arange(len(values)), excess.argmax(axis=1)
        self._farthest = np.where(excess[worst] > self._excess, values[worst], self._farthest)
        self._excess = np.maximum(excess[worst], self._excess)

    def warnings(self, rows: int) -> list[str]:
        columns, filled = self._columns, rows - self._gaps

        def beyond(how: str, counts: Indices) -> Callable[[int], str]:
            return lambda n: (
                f"In {counts[n]:,} of {rows:,} rows, {_called(columns[n])} is {how} its training values "
                f"({_describe(columns[n])}), as far as {self._farthest[n]:.10g}. Check its cells and its unit: "
                "the model has seen no such rows."
            )

        def lacking(n: int) -> str:
            usual = f"only {columns[n].gap_fraction:.0%}" if columns[n].has_gaps else "none"
            return (
                f"In {self._gaps[n]:,} of {rows:,} rows, {_called(columns[n])} has no value; {usual} of the training "
                f"rows lacked one. The mean, {columns[n].mean:g}, stands in for it. Fill them in if you can."
            )

        is_shifted = (self._far == 0) & (filled >= _MIN_ROWS) & (2 * self._outside > filled)
        is_shifted &= np.array([not column.date_part for column in columns], bool)  # new rows have later dates
        is_lacking = [_has_new_gaps(column, gaps, rows) for column, gaps in zip(columns, self._gaps, strict=True)]
        for n, (before, column) in enumerate(pairwise(columns), 1):
            is_lacking[n] &= column.name != before.name  # the parts of a date have the same gaps
        return [
            *_sentences(self._far > 0, columns, beyond("far outside", self._far)),
            *_sentences(is_shifted, columns, beyond("outside", self._outside)),
            *_sentences(np.array(is_lacking), columns, lacking),
        ]


def _bounds(column: NumberColumn) -> tuple[float, float, float]:
    """The lowest and the highest usual value, and how much further out one is far."""
    if column.deviation == 0:  # the model takes no notice of it
        return -np.inf, np.inf, 0
    if column.extremes is None:
        return column.mean - _FAR_DEVIATIONS * column.deviation, column.mean + _FAR_DEVIATIONS * column.deviation, 0
    low, high = column.extremes
    return low, high, _FAR_WIDTHS * (high - low)


def _called(column: NumberColumn) -> str:
    return f"the {column.date_part} of {column.name!r}" if column.date_part else repr(column.name)


def _describe(column: NumberColumn) -> str:
    if column.extremes is None:
        return f"mean {column.mean:g}, standard deviation {column.deviation:g}"
    return "{:.10g} to {:.10g}".format(*column.extremes)


def _has_new_gaps(column: NumberColumn, gaps: int, rows: int) -> bool:
    if not column.has_gaps:
        return gaps > 0 and column.deviation > 0
    return column.gap_fraction is not None and rows >= _MIN_ROWS and gaps / rows > column.gap_fraction + 0.5


def unknown_category_warnings(rows: int, unknown: Indices, columns: TableColumns) -> list[str]:
    """Warn of columns with many new categories, which suggest that the files spell them differently."""

    def sentence(n: int) -> str:
        column = columns.categories[n]
        return (
            f"In {unknown[n]:,} of {rows:,} rows, {column.name!r} has a category that the model does not know. "
            f"It knows {abbreviated_list(column.categories)}."
        )

    return _sentences(unknown > rows / 10, columns.categories, sentence)


def _sentences(
    applies: NDArray[np.bool], columns: Sequence[NumberColumn | CategoryColumn], sentence: Callable[[int], str]
) -> list[str]:
    """A sentence for each of the first columns that it applies to. The last one names the rest."""
    places = np.flatnonzero(applies).tolist()
    sentences = list(map(sentence, places[:_COLUMNS_DESCRIBED]))
    if rest := [columns[place].name for place in places[_COLUMNS_DESCRIBED:]]:
        sentences[-1] += f" The same is true of {abbreviated_list(rest)}."
    return sentences

"""Studying a table's columns: whether the target is classes or an amount, and which inputs are categories."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from orchestrator.data.progress import Progress
from orchestrator.data.sampler import Indices
from orchestrator.data.scratch import Scratch, chunks
from orchestrator.data.tables import Labels, Table
from orchestrator.data.tables.sheet import MAX_CLASSES, check_classes, matching
from orchestrator.data.tables.table import LabelCounts, count_labels
from orchestrator.errors import Fix, InputError, did_you_mean
from orchestrator.formatting import abbreviated_list, counted
from orchestrator.tasks.builtin import Findings, case_variants
from orchestrator.tasks.tabular import dates
from orchestrator.tasks.tabular.amounts import worded_amount
from orchestrator.tasks.tabular.spec import TabularOptions
from orchestrator.tasks.tabular.state import CategoryColumn, ClassColumn, NumberColumn, TableColumns

_MAX_CATEGORIES = 1000
_MAX_NUMBERED_CLASSES = 20
_NAME_OF_AN_ID = re.compile(r"(\b|_)(?i:id)$|[a-z]I[dD]$")
_FEW_VALUES = 20  # among so few, it means nothing that they all differ
_LARGE_FOR_A_CLASS = 100
_MAX_BINS_IN_ALL = 2048
_ROWS_FOR_QUANTILES = 100_000

_OBJECTIVE = "task.options.objective"
_ORIGIN = "the run in task.init_from"
_IF_NOT_CLASSES = "If it is an ID, name another column in data.target. For regression, write it as plain numbers."
_IF_NOT_NUMBERS = "If the column is not numbers, list it in task.options.categorical or task.options.ignore."


@dataclass(frozen=True)
class ColumnReader:
    """Reads whole columns of a table, in bounded memory."""

    table: Table
    scratch: Scratch
    progress: Progress

    def column(self, read: Callable[[Table], NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
        """Join what `read` returns for each piece of the table."""
        whole = self.scratch.empty(len(self.table), dtype)
        for rows, piece in self._pieces():
            whole[rows] = read(piece)
        return whole

    def numbers(self, name: str, unit: str, advice: str = "") -> NDArray[np.float64]:
        return self.column(lambda piece: piece.numbers(name, advice, unit), np.float64)

    def count_labels(self, name: str, rows: Indices | None = None, limit: int | None = None) -> LabelCounts:
        """Count the labels of these rows, which ascend, or of all."""

        def counted() -> Iterator[tuple[Labels, Indices | slice]]:
            for span, piece in self._pieces():
                if rows is None:
                    yield piece.labels(name), slice(None)
                else:
                    first, last = np.searchsorted(rows, [span.start, span.stop])
                    yield piece.labels(name), rows[first:last] - span.start

        return count_labels(counted(), limit)

    def _pieces(self) -> Iterator[tuple[slice, Table]]:
        for rows, piece in self.table.pieces():
            yield rows, piece
            self.progress.advance(len(piece))


def choose_objective(reader: ColumnReader, name: str, findings: Findings) -> tuple[str, str]:
    """Return what `objective: auto` means for this column, and why."""
    table = reader.table
    if not table.holds_numbers(name):
        if table.holds_signed_amounts(name):
            return "regression", "it has amounts such as (5) or 5-, which are negative"
        _refuse_ids(table, name)
        _refuse_empty_labels(reader, name)
        counts = reader.count_labels(name, limit=_MAX_CATEGORIES)
        if (count := counts.different) > max(_MAX_NUMBERED_CLASSES, len(table) // 2):
            raise InputError(
                f"{name!r} has {count:,} different texts in {len(table):,} rows. For regression, write them "
                f"as plain numbers. If they are IDs, name another column. If they are classes, set {_OBJECTIVE} "
                "to classification.",
                key="data.target",
            )
        if example := worded_amount(counts.commonest, with_times=True):
            findings.warnings.append(
                f"{name!r} has amounts such as {example!r}, but is predicted as {count:,} classes. For regression, "
                f"write them as plain numbers, without the unit. To accept this, set {_OBJECTIVE} to classification."
            )
        return "classification", "its values are not numbers"
    unit = table.unit(name)
    amounts = _amounts(reader, name, unit, f"If these are classes, set {_OBJECTIVE} to classification.")
    if any((part % 1).any() for part in chunks(amounts)):
        return "regression", "it has fractions"
    values = reader.scratch.sorted(amounts)
    count = 1 + sum(int(np.count_nonzero(np.diff(part))) for part in chunks(values, overlap=1))
    if count <= min(_MAX_NUMBERED_CLASSES, max(2, len(table) // 2)):
        is_scattered = max(-values[0], values[-1]) >= _LARGE_FOR_A_CLASS and values[-1] - values[0] > 2 * count
        if count > 2 and (unit or is_scattered):
            findings.warnings.append(
                f"{name!r} has amounts from {values[0]:.0f} to {values[-1]:.0f}, but is predicted as {count} classes. "
                f"Set {_OBJECTIVE} to regression, or to classification to agree."
            )
        return "classification", f"it has only {count} different whole numbers"
    if values[0] in (0, 1) and values[-1] - values[0] == count - 1:
        findings.warnings.append(
            f"{name!r} takes every whole number from {values[0]:.0f} to {values[-1]:.0f}, and is predicted "
            f"as an amount. Set {_OBJECTIVE} to classification if these are classes, or else to regression."
        )
    return "regression", f"it has {count:,} different whole numbers in {len(table):,} rows"


def fit_classes(reader: ColumnReader, name: str, findings: Findings) -> ClassColumn:
    """Find the target's classes in the whole table. Each keeps a training row, so they are those of training."""
    _refuse_ids(reader.table, name)
    counts = reader.count_labels(name, limit=MAX_CLASSES + 1).commonest
    if None in counts:
        _refuse_empty_labels(reader, name)
    check_classes(len(counts), repr(name), _IF_NOT_CLASSES, "data.target")
    classes = [str(label) for label in counts]
    if len(classes) < 2:
        raise _nothing_to_learn(name, classes[0])
    if alike := case_variants(classes):
        findings.warnings.append(f"Classes that differ only in letter case are kept apart: {abbreviated_list(alike)}.")
    if stopped := [label for label in classes if label.endswith(".") and label[:-1] in counts]:
        findings.warnings.append(
            f"Classes that differ only in a full stop are kept apart: {abbreviated_list(stopped)}."
        )
    if lone := [label for label, count in counts.items() if count == 1]:
        findings.warnings.append(f"These classes have one row, and may be typing errors: {abbreviated_list(lone)}.")
    return ClassColumn(name=name, classes=classes)


def fit_amount(reader: ColumnReader, name: str, training_rows: Indices) -> NumberColumn:
    unit = reader.table.unit(name)
    amounts = _amounts(reader, name, unit)
    column = _fit_scaling(name, amounts, training_rows, unit)
    if column is None or column.deviation == 0:
        raise _nothing_to_learn(name, f"{amounts[training_rows[0]]:g}")
    return column


def read_numbers(piece: Table, columns: Sequence[NumberColumn]) -> NDArray[np.float64]:
    """A row of raw values for each of a model's number columns."""
    numbers, minutes = np.empty((len(columns), len(piece)), np.float64), cache(partial(dates.checked_minutes_of, piece))
    for place, column in enumerate(columns):
        if column.date_part:
            numbers[place] = dates.part_of(minutes(column.name, column.date_format), column.date_part)
        else:
            numbers[place] = piece.numbers(column.name, unit=column.unit)
    return numbers


def read_target(reader: ColumnReader, column: ClassColumn | NumberColumn) -> NDArray[Any]:
    """Each row's class number, or its amount in the column's own units."""
    if isinstance(column, NumberColumn):
        return _amounts(reader, column.name, column.unit)
    codes = reader.column(lambda piece: _class_numbers(piece, column), np.int64)
    if codes.min() < 0:
        _refuse_empty_labels(reader, column.name)
    return codes


def _class_numbers(table: Table, column: ClassColumn) -> Indices:
    """Each row's class number, or -1 where it has no label. An unknown class is refused."""
    labels = table.labels(column.name)
    codes = labels.places_in([None, *column.classes])
    if (codes < 0).any():  # in the format of C4.5, which many test sets have, each row ends in a full stop
        bare = Labels([label and label.removesuffix(".") for label in labels.values], labels.codes)
        codes = np.where(codes < 0, bare.places_in([None, *column.classes]), codes)
    if (codes < 0).any():
        row = int(codes.argmin())
        label = str(labels.values[labels.codes[row]])
        raise table.error(
            column.name,
            row,
            f"has the class {label!r}, which data.train lacks: it has {abbreviated_list(column.classes)}."
            f"{did_you_mean(label, column.classes)} Correct or remove the row, or train on that class too.",
        )
    return codes - 1


def _refuse_ids(table: Table, name: str) -> None:
    """Refuse a target with far too many classes, without counting them all."""
    if table.has_more_labels_than(name, MAX_CLASSES):
        check_classes(MAX_CLASSES + 1, repr(name), _IF_NOT_CLASSES, "data.target")


def _refuse_empty_labels(reader: ColumnReader, name: str) -> None:
    if (gaps := reader.column(lambda piece: piece.labels(name).places_in([None]) == 0, np.bool)).any():
        raise _no_target(reader.table, name, gaps)


def _amounts(reader: ColumnReader, name: str, unit: str, advice: str = "") -> NDArray[np.float64]:
    table, amounts = reader.table, reader.numbers(name, unit, advice)
    if np.isnan(amounts.min()):
        raise _no_target(table, name, np.isnan(amounts, out=reader.scratch.empty(len(table), np.bool)))
    if _ends_in_a_total(amounts):
        raise table.error(name, len(table) - 1, "is the sum of the rows above. Remove this row of totals.")
    return amounts


def _ends_in_a_total(amounts: NDArray[np.float64]) -> bool:
    above, last = amounts[:-1], amounts[-1]
    stands_out = np.count_nonzero(above) >= 5 and abs(last) > 2 * max(above.max(), -above.min())
    return bool(stands_out and np.isclose(last, above.sum(), rtol=1e-5, atol=0))


def _no_target(table: Table, name: str, gaps: NDArray[np.bool]) -> InputError:
    return table.no_target(name, int(gaps.argmax()), int(gaps.sum()) - 1)


def _nothing_to_learn(name: str, value: str) -> InputError:
    problem = f"{name!r} is {value} in every training row, so there is nothing to learn."
    return InputError(f"{problem} Check data.target.", key="data.target")


def fit_features(
    reader: ColumnReader, target: str, training_rows: Indices, options: TabularOptions, findings: Findings
) -> tuple[list[NumberColumn], list[CategoryColumn]]:
    """Sort the columns to predict from into numbers and categories, and leave out those of no use."""
    table = reader.table
    ignored = {table.find(name, "task.options.ignore") for name in options.ignore}
    forced = {table.find(name, "task.options.categorical") for name in options.categorical}
    if target in ignored | forced:
        key = "task.options.ignore" if target in ignored else "task.options.categorical"
        advice = f"Take it out of {key}; task.options.objective says how it is read."
        raise InputError(f"{target!r} is the target. {advice}", key=key)
    numbers, categories, unusable = [], [], dict[str, InputError]()
    bins = min(options.bins, _MAX_BINS_IN_ALL // len(table.names))
    for name in table.names:
        if name == target or name in ignored:
            continue
        try:
            if name not in forced and _is_for_numbers(table, name, findings):
                if number := _fit_number(reader, name, training_rows, bins, findings):
                    numbers.append(number)
                continue
            seen = reader.count_labels(name, training_rows, _MAX_CATEGORIES)
            if options.dates == "parts" and name not in forced and (formats := dates.likely_formats(seen.commonest)):
                numbers += _fit_dates(reader, name, formats, training_rows, bins, findings)
            elif category := _fit_category(name, seen, name in forced, findings):
                categories.append(category)
        except InputError as error:
            unusable[name] = error
    if unusable:
        first = next(iter(unusable.values()))
        first.fix = _without_unusable(reader, unusable, options) if numbers or categories else None
        raise first
    if not numbers and not categories:
        problem = f"{table.paths[0]} has no column to predict {target!r} from."
        raise InputError(" ".join([problem, *findings.warnings]), key="data.train")
    return numbers, categories


def _is_for_numbers(table: Table, name: str, findings: Findings) -> bool:
    if not table.holds_numbers(name):
        return table.holds_signed_amounts(name)
    if is_codes := table.holds_codes(name):
        findings.description.append(f"{name!r} has codes with letters among its numbers, so it is read as text.")
    return not is_codes


def _without_unusable(reader: ColumnReader, errors: dict[str, InputError], options: TabularOptions) -> Fix:
    """Leave out the columns that were refused. One with a few values, such as 2, 4 and more, becomes categories."""
    lists, notes = {"ignore": list(options.ignore), "categorical": list(options.categorical)}, []
    for name, error in errors.items():
        option, outcome = "ignore", "left out"
        with suppress(InputError):  # nested values
            if reader.count_labels(name, limit=1).different <= min(_FEW_VALUES, len(reader.table) // 10):
                option, outcome = "categorical", "read as categories"
        lists[option].append(name)
        notes.append(
            f"{name!r} is {outcome}, by task.options.{option}. {str(error).replace(_IF_NOT_NUMBERS, '').strip()}"
        )
    return Fix({f"task.options.{option}": names for option, names in lists.items() if names}, "\n".join(notes))


def _fit_dates(
    reader: ColumnReader, name: str, formats: list[str], rows: Indices, bins: int, findings: Findings
) -> list[NumberColumn]:
    """The parts of a column of dates that vary in training."""
    read = {one: reader.column(partial(dates.minutes_of, name=name, date_format=one), np.float64) for one in formats}
    unread = {one: sum(int(np.isinf(part).sum()) for part in chunks(minutes)) for one, minutes in read.items()}
    date_format, *others = (one for one in formats if unread[one] == min(unread.values()))
    minutes, left_out = read[date_format], f"{name!r} is left out"
    if unread[date_format]:
        place = reader.table.place(int(np.nanargmax(minutes)))
        findings.warnings.append(
            f"{left_out}: it holds dates such as {dates.example_of(date_format)}, but not in "
            f"{counted(unread[date_format], 'row')}, first at {place}. Correct those, or list them in data.missing."
        )
        return []
    pairs = (pair for one in others for pair in zip(chunks(minutes), chunks(read[one]), strict=True))
    if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
        findings.warnings.append(
            f"{left_out}: its dates could start with the day or with the month. To use it, write them as 2024-12-31."
        )
        return []
    if len(rows) < len(minutes) and dates.are_in_order(minutes):
        findings.warnings.append(
            f"The rows are in the order of {name!r}, but are held out at random, so the model may do worse on later "
            "dates than in validation. To measure that, move the last rows to a file, and name it in data.validation."
        )
    parts, values = [], reader.scratch.empty(len(minutes), np.float64)
    for part in dates.PARTS:
        for given, taken in zip(chunks(minutes), chunks(values), strict=True):
            taken[:] = dates.part_of(given, part)
        if (column := _fit_scaling(name, values, rows, "", bins)) and column.deviation:
            parts.append(column.model_copy(update={"date_format": date_format, "date_part": part}))
    if not parts:
        findings.warnings.append(f"{left_out}: all its dates have the same year, month, weekday and hour.")
    return parts


def _fit_number(reader: ColumnReader, name: str, rows: Indices, bins: int, findings: Findings) -> NumberColumn | None:
    unit = reader.table.unit(name)
    values = reader.numbers(name, unit, _IF_NOT_NUMBERS)
    column = _fit_scaling(name, values, rows, unit, bins)
    if column is None:
        findings.warnings.append(f"{name!r} is left out: no training row has a value for it.")
    elif _looks_like_an_id(name, values, reader.scratch):
        findings.identifiers += [name] * bool(_NAME_OF_AN_ID.search(name))  # consecutive numbers may also be years
        findings.warnings.append(
            f"{name!r} looks like a row number or an ID, which can give the target away. "
            "If it is one, list it in task.options.ignore."
        )
    elif reader.table.has_leading_zeros(name):
        findings.warnings.append(
            f"{name!r} is read as numbers, but has leading zeros, as postcodes do. "
            "If it holds codes, list it in task.options.categorical."
        )
    return column


def _fit_scaling(
    name: str, values: NDArray[np.float64], rows: Indices, unit: str, bins: int = 0
) -> NumberColumn | None:
    """Measure a column's mean and deviation in these rows. Return None if none of them has a value."""

    def known() -> Iterator[NDArray[np.float64]]:
        return (part[~np.isnan(part)] for part in map(values.take, chunks(rows)))

    if not (count := sum(map(len, known()))):
        return None
    # Measured from the first value, a constant column has a deviation of exactly 0.
    first = next(part[0] for part in known() if len(part))
    offset = sum((part - first).sum() for part in known()) / count
    deviation = np.sqrt(sum(np.square(part - first - offset).sum() for part in known()) / count)
    ends = [end for part in known() if len(part) for end in (part.min(), part.max())]
    return NumberColumn(
        name=name,
        mean=first + offset,
        deviation=deviation,
        has_gaps=count < len(rows),
        unit=unit,
        extremes=(min(ends), max(ends)),
        gap_fraction=1 - count / len(rows),
        edges=_bin_edges(values, rows, bins) if bins > 1 else [],
    )


def _bin_edges(values: NDArray[np.float64], rows: Indices, bins: int) -> list[float]:
    """The ends of bins that hold about as many training rows each. There are none if one bin would be all."""
    sample = values.take(rows[:: math.ceil(len(rows) / _ROWS_FOR_QUANTILES)])
    if not len(sample := sample[~np.isnan(sample)]):
        return []
    edges: list[float] = np.unique(np.quantile(sample, np.linspace(0, 1, bins + 1), method="nearest")).tolist()
    return edges if len(edges) > 2 else []


def _looks_like_an_id(name: str, values: NDArray[np.float64], scratch: Scratch) -> bool:
    if len(values) <= _FEW_VALUES or any((part % 1).any() for part in chunks(values)):
        return False
    is_consecutive = values.max() - values.min() == len(values) - 1
    if not (is_consecutive or _NAME_OF_AN_ID.search(name)):
        return False
    return all(np.diff(part).all() for part in chunks(scratch.sorted(values), overlap=1))


def _fit_category(name: str, seen: LabelCounts, forced: bool, findings: Findings) -> CategoryColumn | None:
    are_dates = not forced and dates.likely_formats(seen.commonest)
    if not forced and seen.different > max(_FEW_VALUES, seen.filled // 2):
        use = "write it as plain numbers or list it in task.options.categorical"
        example = next(filter(None, (seen.first, *seen.commonest)))
        findings.identifiers += [] if are_dates or worded_amount(seen.commonest) else [name]
        findings.warnings.append(
            f"{name!r} is left out: with {seen.different:,} different texts in {seen.filled:,} filled cells, such as "
            f"{example[:40]!r}, it looks like IDs, dates or free text. To accept this, list it in "
            f"task.options.ignore. To use it, {'set task.options.dates to parts' if are_dates else use}."
        )
        return None
    if seen.different > _MAX_CATEGORIES:
        findings.warnings.append(
            f"{name!r} has {seen.different:,} categories. All but the {_MAX_CATEGORIES:,} most common count as unknown."
        )
    categories = list(seen.commonest)
    if are_dates:
        findings.warnings.append(
            f"{name!r} holds dates, but each is read as a category. That flatters validation, and helps on no later "
            "date. Set task.options.dates to parts. To accept this, list it in task.options.categorical."
        )
    elif not forced and (amount := worded_amount(seen.commonest)):
        findings.warnings.append(
            f"{name!r} has amounts such as {amount!r}, but is read as categories, which have no order. To use them as "
            "numbers, write them as plain numbers, without the unit. To accept this, list it in "
            "task.options.categorical."
        )
    if alike := case_variants(categories):
        findings.warnings.append(
            f"Categories of {name!r} that differ only in letter case are kept apart: {abbreviated_list(alike)}."
        )
    return CategoryColumn(name=name, categories=categories)


def kept_target(
    table: Table, name: str, origin: ClassColumn | NumberColumn, objective: str, findings: Findings
) -> ClassColumn | NumberColumn | None:
    """The classes or scaling of the run in `task.init_from`, if they suit the column; or else None, with a warning."""
    earlier = "classification" if isinstance(origin, ClassColumn) else "regression"
    if objective not in ("auto", earlier):
        change = f"it was trained for {earlier}"
    elif isinstance(origin, NumberColumn):
        change = "" if matching(origin.name, [name]) else f"it predicted {origin.name!r}"
    else:
        is_known = all((piece.labels(name).places_in(origin.classes) >= 0).all() for _, piece in table.pieces())
        change = "" if is_known else f"its classes are only {abbreviated_list(origin.classes)}"
    if change:
        findings.warnings.append(
            f"The target {name!r} is read differently from {_ORIGIN}: {change}. The head has to be learnt again."
        )
        return None
    kept = "classes" if isinstance(origin, ClassColumn) else "scaling"
    findings.description.append(f"The target {name!r} is predicted by {earlier}, with the {kept} of {_ORIGIN}.")
    return origin.model_copy(update={"name": name})


def kept_features(
    table: Table, target: str, origin: TableColumns, options: TabularOptions, findings: Findings
) -> tuple[list[NumberColumn], list[CategoryColumn]]:
    """The input columns of the run in `task.init_from`, whose weights mean nothing with others."""
    try:
        numbers = {table.find(column.name, "data.train") for column in origin.numbers}
        used = numbers | {table.find(column.name, "data.train") for column in origin.categories}
    except InputError as error:
        raise InputError(f"The weights of task.init_from need all their columns. {error}", key=error.key) from None
    ignored = {table.find(name, "task.options.ignore") for name in options.ignore}
    forced = {table.find(name, "task.options.categorical") for name in options.categorical}
    for key, clashes, role in (
        ("data.target", used & {target}, "an input"),
        ("task.options.ignore", used & ignored, "an input"),
        ("task.options.categorical", numbers & forced, "a number"),
    ):
        if clashes:
            message = f"{key} has {min(clashes)!r}, which {_ORIGIN} takes as {role}. Change one of the two settings."
            raise InputError(message, key=key)
    findings.description.append(f"The columns, their categories and their scaling are those of {_ORIGIN}.")
    if others := [name for name in table.names if name != target and name not in used and name not in ignored]:
        findings.warnings.append(
            f"These columns are left out, since {_ORIGIN} does not take them: {abbreviated_list(others)}."
        )
    return origin.numbers, origin.categories

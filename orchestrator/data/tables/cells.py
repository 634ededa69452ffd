"""What the cells of one sheet mean: a number, a label, or a missing value.

A number may be written 1234.5, 1,234.5, 1.234,5, 1 234,5 or 1'234.5, or as an amount such as $5, 5% or (5).
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.config.data import DataConfig
from orchestrator.data.tables.conventions import Conventions
from orchestrator.data.tables.sheet import Names, Sheet, loosely
from orchestrator.errors import InputError

_MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null", r"\N")
# Among words these may be meant: "none" is a fair answer to "pain?".
_MISSING_NUMBER = (*_MISSING, "None", "none", "na", "n.a.", "Null", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}")
_FORMULA_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")
NO_NUMBER = sorted({spelling.lower() for spelling in (*_MISSING_NUMBER, *_FORMULA_ERRORS)})
"""What is missing, in any letter case, once a column is known to be numbers. It has no say in whether one is."""

_GAPS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_GROUPING = {"point": f"[,{_GAPS}]", "comma": f"[.{_GAPS}]"}
_SIGN = "[-+\N{MINUS SIGN}]?"
_SPACE = r"[\s\p{Zs}]*"
_UNIT = r"%|(?:\b[A-Z]{1,2})?\p{Sc}"  # R$ is not $
_ANY_UNIT = f"{_SPACE}(?:{_UNIT})?{_SPACE}"

_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_SAMPLE_SIZE = 1000
_MIN_CODES = 5


class TextColumn(NamedTuple):
    """One sheet's cells of a column that the file does not type as numbers."""

    name: str
    cells: pa.Array
    counts_for_others: bool
    """Whether it says anything about other columns' decimal marks."""
    has_floats: bool
    """Whether some of the cells were numbers of JSON, whose mark is always a point."""


class Cells:
    """Reads the columns of a sheet as text or as numbers.

    `names` are its columns. `has_elsewhere` says whether another is in the file, and so just empty here.
    """

    def __init__(
        self, sheet: Sheet, names: Names, data: DataConfig, marks: "DecimalMarks", has_elsewhere: Callable[[str], bool]
    ) -> None:
        self.sheet, self.names, self.has_elsewhere, self.marks = sheet, names, has_elsewhere, marks
        self.has_decimal_commas = False  # among the columns read so far
        self._decimal, self._missing = data.decimal, data.missing

    def error(self, name: str, row: int, problem: str) -> InputError:
        return InputError(f"{self.sheet.place(row)}: column {name!r} {problem}")

    def text(self, name: str, *, among_numbers: bool = False) -> pa.Array:
        """The cells without their padding, and null where the value is missing."""
        values = self._column(name)
        try:
            text = pc.utf8_trim_whitespace(values.cast(pa.large_string()).combine_chunks())
        except pa.ArrowException:
            raise InputError(
                f"{self.sheet.path}: column {name!r} holds {values.type}, and not one number or label a row. "
                "Give each value a column of its own, or list it in task.options.ignore."
            ) from None
        usual = _MISSING_NUMBER if among_numbers else _MISSING
        missing = pa.array(["", *(usual if self._missing is None else self._missing)], text.type)
        return pc.if_else(pc.is_in(text, missing), None, text)

    def gaps(self, name: str, *, among_numbers: bool) -> NDArray[np.bool]:
        """Which rows have no value."""
        text = self.text(name, among_numbers=among_numbers)
        gaps = np.asarray(text.is_null().to_numpy(zero_copy_only=False))
        if among_numbers:
            numbers = _parse_numbers(text, "point")
            gaps = (
                gaps
                | self._are_no_numbers(text)
                | np.isin(numbers, self._missing_numbers)
                | (np.isnan(numbers) & self.is_typed(name))
            )
        return gaps

    def numbers(self, name: str, advice: str, unit: str) -> NDArray[np.float64]:
        """The cells as numbers, and NaN where the value is missing. `advice` ends the message about text.

        `unit` is the column's currency or percent sign, if it is known to have one.
        """
        mark, units = "point", pa.nulls(self.sheet.size, pa.string())
        if self.is_typed(name):
            numbers = _as_floats(self.sheet.columns[name].combine_chunks())
            is_missing = np.isnan(numbers)
        else:
            text = self.text(name, among_numbers=True)
            mark = self._decimal_mark(name, text)
            self.has_decimal_commas |= mark == "comma"
            numbers = _parse_numbers(text, mark)
            is_missing = text.is_null().to_numpy(zero_copy_only=False)
            if (np.isnan(numbers) & ~is_missing).any():
                is_missing = is_missing | self._are_no_numbers(text)
                numbers, units = _parse_numbers(_without_units(_half_width(text)), mark), _units(text)
        is_missing |= np.isin(numbers, self._missing_numbers)
        if (is_bad := ~is_missing & ~(np.abs(numbers) <= _MAX_FLOAT32)).any():
            row = int(is_bad.argmax())
            raise self._not_a_number(name, row, numbers[row], mark, advice)
        numbers = np.where(is_missing, np.nan, numbers)
        if unit or units.null_count < len(units):
            self._check_units(name, units.fill_null("").to_numpy(zero_copy_only=False), np.abs(numbers) > 0, unit)
        return numbers / 100 if unit == "%" else numbers

    def unit(self, name: str) -> str:
        """The first currency or percent sign in the column, or nothing."""
        if self.is_typed(name):
            return ""
        if _are_plain_numbers(text := self.text(name, among_numbers=True)):
            return ""
        units = _units(text).drop_null()
        return str(units[0]) if len(units) else ""

    def is_typed(self, name: str) -> bool:
        """Whether the file itself says that the column is numbers."""
        kind = self._column(name).type
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))

    def _column(self, name: str) -> pa.ChunkedArray:
        columns = self.sheet.columns
        return columns[name] if name in columns else pa.chunked_array([pa.nulls(self.sheet.size)])

    def _are_no_numbers(self, text: pa.Array) -> NDArray[np.bool]:
        spellings = pa.array(NO_NUMBER if self._missing is None else [], text.type)
        return np.asarray(pc.is_in(pc.ascii_lower(text), spellings).to_numpy(zero_copy_only=False))

    def _check_units(self, name: str, units: NDArray[np.str_], nonzero: NDArray[np.bool], unit: str) -> None:
        """Refuse mixed units. A currency may be left out, but 5 beside 5% could mean 5% or 500%."""
        unit = unit or next((own for own in units if own not in ("", "%")), "")
        if (differs := nonzero & (units != unit) & ((units != "") | (unit == "%"))).any():
            row = int(differs.argmax())
            others = f"are in {unit}" if unit else "have no percent sign"
            problem = f"has {self._shown(name, row)}, but its other values, here or in training, {others}."
            raise self.error(name, row, f"{problem} Write them all in one unit.")

    def _shown(self, name: str, row: int) -> str:
        return str(self.sheet.columns[name][row].as_py()).strip()[:60]

    def _not_a_number(self, name: str, row: int, value: float, mark: str, advice: str) -> InputError:
        cell = self._shown(name, row)
        if not np.isnan(value):
            return self.error(name, row, f"has {cell}, which is too large to train on. Correct the cell.")
        manner = "" if (self._decimal, mark) == ("auto", "point") else f" with a decimal {mark} (data.decimal)"
        remedy = f"Correct the cell, or list it in data.missing if it stands for no value. {advice}".strip()
        return self.error(name, row, f"has {cell!r}, which is not a plain number{manner}. {remedy}")

    def _decimal_mark(self, name: str, text: pa.Array) -> str:
        if self._decimal != "auto":
            return self._decimal
        mark, doubt = self.marks.decide(name, text, self.sheet)
        if mark and (not doubt or doubt in self.marks.warnings):
            return mark
        point, comma = (_parse_numbers(_without_units(text), each) for each in ("point", "comma"))
        if not (differs := np.abs(point - comma) > 0).any():
            return mark or "point"  # without one the column mixes 1.5 and 1,5, and the latter is about to be refused
        row = int(differs.argmax())
        remedy = f"Set data.decimal to point if it means {point[row]:g}, or to comma if it means {comma[row]:g}."
        if mark is None:
            raise self.error(name, row, f"has {text[row]}, which could be read two ways. {remedy}")
        read = f"has {text[row]}, which is read as {(point if mark == 'point' else comma)[row]:g}"
        self.marks.warnings[doubt] = str(self.error(name, row, f"{read}: {doubt}. {remedy}"))
        return mark

    @cached_property
    def _missing_numbers(self) -> NDArray[np.float64]:
        """The numbers in `data.missing`, so that -999 also covers -999.0."""
        return _parse_numbers(pa.array(self._missing or [], pa.string()), "point")


class Decision(NamedTuple):
    mark: str | None
    """None if nothing decides it."""
    doubt: str = ""
    """Why a cell such as 1,234 may be misread with it."""


class DecimalMarks:
    """Decides the decimal mark of each column of a file, so that a cell such as 1,234 is never guessed at.

    The column itself decides; then the training files, unless this one is plainly written another way; then the rest
    of this file.
    """

    def __init__(self, read_again: Callable[[], Iterator[TextColumn]], trained: Conventions) -> None:
        self._read_again, self._trained = read_again, trained
        self.decided: dict[str, Decision] = {}
        self.warnings: dict[str, str] = {}
        """For each doubt, a sentence about the first cell that it applies to."""

    def decide(self, name: str, text: pa.Array, sheet: Sheet) -> Decision:
        """A column's mark. `text` is its cells in the sheet."""
        if name in self.decided:
            return self.decided[name]
        marks = _likeliest(_cells_that_fit(text))
        if not marks:
            return Decision("point")  # whole numbers, which either mark reads alike
        if len(marks) == 2:
            if self._whole_file[name].has_floats:
                return self.decided.setdefault(name, Decision("point"))
            marks = _likeliest(self._whole_file[name].fits)
        decision = Decision(min(marks)) if len(marks) == 1 else self._decide_from_outside(name, sheet)
        if decision.mark and (trained := self._in_training.get(loosely(name))) not in (None, decision.mark):
            doubt = f"this file has a decimal {decision.mark}, though the training data has a decimal {trained}"
            decision = Decision(decision.mark, doubt)
        if decision.mark:
            self.decided[name] = decision
        return decision

    def _decide_from_outside(self, name: str, sheet: Sheet) -> Decision:
        usual = {"point"} if sheet.point_is_usual and not self._whole_file[name].has_commas else set()
        shown = {mark for mark, _ in self._of_known_columns}
        if trained := self._in_training.get(loosely(name)):
            changed = {mark for mark, was in self._of_known_columns if was not in (None, mark)} - {trained}
            if changed and trained not in shown:
                return Decision(min(changed))
            if self._trained.are_marks_guessed and trained not in shown | usual:
                return Decision(trained, f"some columns of the training data have a decimal {trained}")
            is_confirmed = trained in shown | usual or sheet.delimiter == self._trained.delimiter
            doubt = f"the training data has a decimal {trained}, though this file is saved another way"
            return Decision(trained, "" if is_confirmed and not changed else doubt)
        marks = self._of_all_columns | usual
        if len(marks) != 1:
            return Decision(None)
        is_by_unused = loosely(name) in self._in_training and not shown | usual
        return Decision(min(marks), "only columns that the model does not take show the mark" if is_by_unused else "")

    @cached_property
    def _in_training(self) -> dict[str, str | None]:
        return {loosely(name): mark for name, mark in self._trained.decimal_marks.items()}

    @cached_property
    def _of_known_columns(self) -> set[tuple[str, str | None]]:
        """The marks that the model's number columns show here, each with the column's mark in training."""
        shown = {loosely(name): mark for name, mark in self._plain_marks()}
        return {(mark, self._in_training[name]) for name, mark in shown.items() if name in self._in_training}

    @cached_property
    def _of_all_columns(self) -> set[str]:
        return {mark for _, mark in self._plain_marks()}

    def _plain_marks(self) -> Iterator[tuple[str, str]]:
        for name, column in self._whole_file.items():
            if column.lead_of_numbers > 0 and len(marks := _likeliest(column.fits)) == 1:
                yield name, min(marks)

    @cached_property
    def _whole_file(self) -> dict[str, "_Evidence"]:
        columns: dict[str, _Evidence] = defaultdict(_Evidence)
        for name, text, counts_for_others, has_floats in self._read_again():
            column = columns[name]
            column.fits.update(_cells_that_fit(text))
            column.has_commas |= bool(pc.any(pc.match_substring(text, ",")).as_py())
            column.has_floats |= has_floats
            if counts_for_others:
                column.lead_of_numbers += (len(text) - text.null_count) * (1 if mostly_numbers(text) else -1)
        return columns


@dataclass
class _Evidence:
    """What all the cells of a column say about its decimal mark."""

    fits: Counter[str] = field(default_factory=Counter)
    has_commas: bool = False
    has_floats: bool = False
    lead_of_numbers: int = 0


def _likeliest(fits: Counter[str]) -> set[str]:
    """The marks that explain most of the cells: both for 1,234 alone, and none for whole numbers."""
    return {mark for mark, count in fits.items() if count and count == max(fits.values())}


def _cells_that_fit(text: pa.Array) -> Counter[str]:
    """How many of a sample of the cells with a point or a comma are numbers, under each decimal mark."""
    marked = _sample(text.filter(pc.or_(pc.match_substring(text, "."), pc.match_substring(text, ","))))
    if _are_plain_numbers(marked):
        return Counter(point=len(marked), comma=_count(marked, _pattern("comma")) if len(marked) else 0)
    marked = _without_units(marked)
    return Counter({mark: _count(marked, _pattern(mark)) for mark in _GROUPING})


def mostly_numbers(text: pa.Array) -> bool:
    """Whether half the filled cells, or most of the different values, are numbers. (1) and 1- alone are labels."""
    number = f"{_SIGN}{_ANY_UNIT}({_pattern('point')}|{_pattern('comma')}){_ANY_UNIT}"
    cells = _sample(text.drop_null())
    if _are_plain_numbers(cells):
        return True
    values = cells.unique()
    return 2 * _count(cells, number) >= len(cells) or 2 * _count(values, number) > len(values)


def are_codes(text: pa.Array) -> bool:
    """Whether whole numbers stand among too many different codes, such as PC 17599, for those to be typing errors."""
    cells = _sample(text.drop_null())
    others = cells.filter(pc.invert(pc.match_substring_regex(cells, r"^\d+$")))
    codes = others.filter(pc.match_substring_regex(others, r"^\pL.*\d|\d\pL+\d"))
    return len(codes.unique()) >= _MIN_CODES and 10 * len(codes) >= len(cells) and 2 * len(codes) > len(others)


def are_signed_amounts(text: pa.Array) -> bool:
    """Whether all the cells are numbers, however many are written (5) or 5-.

    Some must have a mark, a currency, or brackets beside plain numbers: (1) alone may be a code, and 2- a grade.
    """
    cells = _sample(text.drop_null())
    is_numbers = _count(_without_units(cells), f"({_pattern('point')}|{_pattern('comma')})") == len(cells)
    return is_numbers and (_count(cells, r".*(\d[.,]\d|\p{Sc}|%).*") > 0 or 0 < _count(cells, r"\(.*") < len(cells))


def _are_plain_numbers(text: pa.Array) -> bool:
    """Whether pyarrow can cast every cell to a number. This avoids compiling a regular expression on each call."""
    try:
        return bool(np.isnan(_as_floats(text)).sum() == text.null_count)
    except pa.ArrowInvalid:
        return False


def _parse_numbers(text: pa.Array, mark: str) -> NDArray[np.float64]:
    """Read text whose decimal mark is a "point" or a "comma". What is not a number becomes NaN."""
    if mark == "point":
        with suppress(pa.ArrowInvalid):  # the usual case, and ten times faster
            return _as_floats(text)
    text = pc.if_else(pc.match_substring_regex(text, f"^{_pattern(mark)}$"), text, None)
    text = pc.replace_substring_regex(text, _GROUPING[mark], "")
    return _as_floats(pc.replace_substring(pc.replace_substring(text, ",", "."), "\N{MINUS SIGN}", "-"))


def _pattern(mark: str) -> str:
    """A regular expression for a number with this decimal mark."""
    character = r"\." if mark == "point" else ","
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" if mark == "point" else ""
    whole = rf"(\d+|[1-9]\d{{0,2}}({_GROUPING[mark]}\d{{3}})+{lakhs})"
    return rf"(?i:{_SIGN}(({whole}({character}\d*)?|{character}\d+)(e[-+]?\d+)?|inf|infinity))"


def _units(text: pa.Array) -> pa.Array:
    """Each cell's currency or percent sign, or null."""
    return pc.struct_field(pc.extract_regex(text, f"(?P<unit>{_UNIT})"), "unit")


def _without_units(text: pa.Array) -> pa.Array:
    """Remove currency and percent signs, and rewrite an accountant's (5) or 5- as -5."""
    if not pc.match_substring_regex(text, r"[%\p{Sc}(]|-$").true_count:
        return text
    text = pc.replace_substring_regex(text, rf"^([-+(\x{{2212}}]?){_SPACE}(?:{_UNIT}){_SPACE}", r"\1")
    text = pc.replace_substring_regex(text, rf"{_SPACE}(?:{_UNIT})([-)]?)$", r"\1")
    return pc.replace_substring_regex(text, r"^(?:\(([\d.,].*)\)|([\d.,].*)-)$", r"-\1\2")


def _half_width(text: pa.Array) -> pa.Array:
    """Rewrite in ASCII the numbers that an East Asian keyboard has typed at full width."""
    is_wide = pc.match_substring_regex(text, r"^[\x{FF0B}-\x{FF19}\d.,-]*[\x{FF10}-\x{FF19}][\x{FF0B}-\x{FF19}\d.,]*$")
    return pc.if_else(is_wide, pc.utf8_normalize(text, "NFKC"), text) if is_wide.true_count else text


def _as_floats(values: pa.Array) -> NDArray[np.float64]:
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def sample_places(size: int) -> NDArray[np.int64]:
    return np.linspace(0, size - 1, min(size, _SAMPLE_SIZE), dtype=np.int64)


def _sample(text: pa.Array) -> pa.Array:
    return text.take(sample_places(len(text)))


def _count(text: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(text, f"^{pattern}$").true_count)

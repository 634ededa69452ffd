"""The decimal mark of each column of one file, which must be the same in all its sheets."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.tables.numbers import cells_that_fit, mostly_numbers

Texts = Iterator[tuple[str, pa.Array, bool]]
"""The name and cells of each text column of each sheet, and whether it has a say in other columns' marks."""


@dataclass
class _Evidence:
    fits: Counter[str] = field(default_factory=Counter)
    has_commas: bool = False
    lead_of_numbers: int = 0


class DecimalMarks:
    """Let the column decide, then the rest of the file. Never guess at 1,234."""

    def __init__(self, read_again: Callable[[], Texts]) -> None:
        self._read_again = read_again
        self._decided: dict[str, set[str]] = {}

    def possible(self, name: str, text: pa.Array, point_is_usual: bool) -> set[str]:
        """One mark, unless the whole file leaves it in doubt. `text` is the column in one sheet."""
        if name in self._decided:
            return self._decided[name]
        marks = _likeliest(cells_that_fit(text))
        if not marks:
            return {"point"}  # whole numbers, which either mark reads alike
        if len(marks) == 2:
            marks = _likeliest(self._whole_file[name].fits)
        if len(marks) != 1:
            others = (_likeliest(other.fits) for other in self._whole_file.values() if other.lead_of_numbers > 0)
            is_usual = point_is_usual and not self._whole_file[name].has_commas
            marks = {min(other) for other in others if len(other) == 1} | ({"point"} if is_usual else set())
        if len(marks) == 1:
            self._decided[name] = marks
        return marks

    @cached_property
    def _whole_file(self) -> dict[str, _Evidence]:
        columns: dict[str, _Evidence] = defaultdict(_Evidence)
        for name, text, has_a_say in self._read_again():
            column = columns[name]
            column.fits.update(cells_that_fit(text))
            column.has_commas |= bool(pc.any(pc.match_substring(text, ",")).as_py())
            if has_a_say:
                column.lead_of_numbers += (len(text) - text.null_count) * (1 if mostly_numbers(text) else -1)
        return columns


def _likeliest(fits: Counter[str]) -> set[str]:
    """The marks that explain most of the cells: both for 1,234 alone, and none for whole numbers."""
    return {mark for mark, count in fits.items() if count and count == max(fits.values())}

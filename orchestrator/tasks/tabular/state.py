"""What the task learns about a table's columns from the training rows. The run folder stores it as JSON."""

from typing import Any, Self

from pydantic import BaseModel

from orchestrator.config.data import DELIMITERS
from orchestrator.data.tables import Conventions
from orchestrator.tasks.builtin import check_readable
from orchestrator.tasks.tabular.dates import Part

FORMAT_VERSION = 2  # which added bins and dates


class NumberColumn(BaseModel):
    name: str
    mean: float
    deviation: float
    """The standard deviation, which is 0 for a constant column."""
    has_gaps: bool
    unit: str = ""
    """The currency or percent sign that its cells have. 5% is read as 0.05."""
    extremes: tuple[float, float] | None = None
    """The minimum and the maximum. Older runs have neither these nor the next."""
    gap_fraction: float | None = None
    edges: list[float] = []
    """The ascending ends of its bins, if it has any."""
    date_format: str | None = None
    date_part: Part | None = None
    """Where the table's column holds dates: how they are written, and which part of them this is."""


class CategoryColumn(BaseModel):
    name: str
    categories: list[str | None]
    """None stands for a missing value."""


class ClassColumn(BaseModel):
    name: str
    classes: list[str]


class TableColumns(BaseModel):
    """The model's input columns and its target."""

    numbers: list[NumberColumn]
    categories: list[CategoryColumn]
    target: ClassColumn | NumberColumn

    def all_numbers(self) -> list[NumberColumn]:
        """The columns that are read as numbers, the target among them."""
        return [column for column in (*self.numbers, self.target) if isinstance(column, NumberColumn)]


class TabularState(BaseModel):
    """All that the task learnt from the training rows."""

    format_version: int = FORMAT_VERSION
    columns: TableColumns
    checksum: int
    """A checksum of the values in `data.train`. On other rows a resume would hold out others, and leak."""
    held_out_checksums: dict[str, int] = {}
    """The same for each other split that has files of its own. Older runs have none."""
    conventions: Conventions
    """How `data.train` is written, which decides how any other file is read."""
    origin_conventions: Conventions | None = None
    """Those of the run in `task.init_from`, with which `data.train` is read."""
    description: list[str]
    warnings: list[str]
    identifiers: list[str] = []
    """The columns that look like IDs or free text."""

    @classmethod
    def stored(cls, values: dict[str, Any], run: str) -> Self:
        check_readable(values, FORMAT_VERSION, run)
        return cls(**values if "conventions" in values else values | {"conventions": _described_conventions(values)})


def _described_conventions(values: dict[str, Any]) -> Conventions:
    """The conventions of an older run, which stored them only as these words about `data.train`."""
    notes = values["description"][0].removesuffix(".").split("; ")
    names = [column.name for column in TableColumns(**values["columns"]).all_numbers()]
    mark = "comma" if "numbers have a decimal comma" in notes else None  # said if any column had one
    return Conventions(
        delimiter=next((sign for name, sign in DELIMITERS.items() if f"the delimiter is a {name}" in notes), ","),
        has_quoting="quotes are part of the text" not in notes,
        misreads_utf8=True,  # it may have: so keep to data.encoding, with a warning
        decimal_marks=dict.fromkeys(names, mark),
        are_marks_guessed=len(names) > 1,
    )

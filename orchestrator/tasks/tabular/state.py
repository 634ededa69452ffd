"""What the task learns about a table's columns from the training rows. The run folder stores it as JSON."""

from typing import Any, Self

from pydantic import BaseModel

from orchestrator.tasks.builtin import check_readable

FORMAT_VERSION = 1


class NumberColumn(BaseModel):
    name: str
    mean: float
    deviation: float
    """The standard deviation, which is 0 for a constant column."""
    has_gaps: bool
    unit: str = ""
    """The currency or percent sign that its cells have. 5% is read as 0.05."""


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


class TabularState(BaseModel):
    """All that the task learnt from the training rows."""

    format_version: int = FORMAT_VERSION
    columns: TableColumns
    checksum: int
    """A checksum of the values in `data.train`. On other rows a resume would hold out others, and leak."""
    held_out_checksums: dict[str, int] = {}
    """The same for each other split that has files of its own. Older runs have none."""
    description: list[str]
    warnings: list[str]

    @classmethod
    def stored(cls, values: dict[str, Any], run: str) -> Self:
        check_readable(values, FORMAT_VERSION, run)
        return cls(**values)

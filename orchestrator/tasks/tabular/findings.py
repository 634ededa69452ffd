"""What the user is told about how their table was read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.data.order import Indices
from orchestrator.tasks.tabular.columns import Columns


@dataclass
class Findings:
    description: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def case_variants(labels: Sequence[str | None]) -> list[str]:
    """The labels that differ from another only in letter case."""
    spellings = Counter(label.casefold() for label in labels if label)
    return [label for label in labels if label and spellings[label.casefold()] > 1]


def unknown_category_warnings(split: str, size: int, unknown: Indices, columns: Columns) -> list[str]:
    """A few new categories are normal. Many suggest that the files spell them differently."""
    return [
        f"In {count:,} of {size:,} {split} rows, {column.name!r} has a category that the model does not know. "
        f"It knows {some_of(column.categories)}."
        for column, count in zip(columns.categories, unknown.tolist(), strict=True)
        if count > size / 10
    ]


def some_of(names: Sequence[object], shown: int = 6) -> str:
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join("(no value)" if name is None else str(name) for name in names[:shown]) + rest

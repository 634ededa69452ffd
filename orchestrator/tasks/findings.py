"""What the user is told about how their data was read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Findings:
    description: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def case_variants(labels: Sequence[str | None]) -> list[str]:
    """The labels that differ from another only in letter case."""
    spellings = Counter(label.casefold() for label in labels if label)
    return [label for label in labels if label and spellings[label.casefold()] > 1]

"""Classes and categories, which stay the same however a program spells them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa

from orchestrator.data.order import Indices
from orchestrator.data.tables.sheet import tidy

Label = str | None  # None is a missing value


@dataclass(frozen=True)
class Labels:
    """A column as its different values, in sorted order, and each row's place among them."""

    values: list[Label]
    codes: Indices

    @classmethod
    def of(cls, text: pa.Array) -> "Labels":
        encoded = text.dictionary_encode(null_encoding="encode")
        spellings = encoded.dictionary.to_pylist()
        first_spellings = {_meaning(spelling): spelling for spelling in reversed(spellings)}
        values = sorted(first_spellings.values(), key=sort_key)
        return cls(values, cls(spellings, encoded.indices.to_numpy()).places_in(values))

    def places_in(self, known: Sequence[Label]) -> Indices:
        """Each row's place among the known values, or -1."""
        places = {_meaning(value): place for place, value in enumerate(known)}
        return np.array([places.get(_meaning(value), -1) for value in self.values], np.int64)[self.codes]


def _meaning(label: Label) -> str:
    """Excel writes TRUE for true. For 1, pandas writes 1.0 and NumPy writes 1.000000000000000000e+00."""
    if label is None:
        return ""
    if label.lower() in ("true", "false"):
        return label.lower()
    # Exactly three zeros may be thousands.
    if re.fullmatch(r"-?\d+[.,](?!000$)0+|-?\d[.,]\d+e\+\d\d", label):
        return f"{Decimal(label.replace(',', '.')).normalize():f}"
    return tidy(label)


def sort_key(label: Label) -> tuple[float, str]:
    """Numbers by value, then words by code point."""
    meaning = _meaning(label)
    return float(meaning) if re.fullmatch(r"[-+]?\d+(\.\d+)?", meaning) else np.inf, meaning

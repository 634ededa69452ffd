"""Numbers and lists in sentences."""

from collections.abc import Collection
from itertools import islice


def counted(number: float, noun: str) -> str:
    shown = f"{number:,.0f}" if number == int(number) or number >= 100 else f"{number:.3g}"
    return f"{shown} {noun}{'' if shown == '1' else 'es' if noun.endswith('tch') else 's'}"


def some(names: Collection[str], most: int = 6) -> str:
    """The first few of them, and how many more there are."""
    return ", ".join(islice(names, most)) + (f" and {len(names) - most:,} more" if len(names) > most else "")

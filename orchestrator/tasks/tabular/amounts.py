"""Noticing labels that are amounts with a unit in words, such as 50 kg, EUR 100, $1.2M or <5.

They are never read as numbers: 4 doors, 5G and 12 B look the same, and may well be categories.
"""

import re
from collections.abc import Mapping

from orchestrator.data.tables import Label

_NUMBER = r"\d+(?:[.,' ]\d+)*|[.,]\d+|[¼-¾]"
_CURRENCY = "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|RMB|HKD|SGD|INR|KRW|SEK|NOK|DKK|PLN|CZK|HUF|TRY|RUB|BRL|MXN|ZAR|AED"
_BEFORE = rf"(?:[^\w#]|(?:{_CURRENCY}|[A-Z]{{1,2}}\$|Rs|Rp|RM|S?Fr|[Kk]r|ca|approx|about|over|under)(?![a-z]))*"
# The rest of an ordinal, a seat such as 12A, a range such as 18-25, a date, or a time of day.
_NO_UNIT = (
    r"(?:st|nd|rd|th|[AC-FHIN-SUX-Z])\b|[-\N{EN DASH}/:._] ?\w"
    r"| ?(?i:[ap]m|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\b"
)
_UNIT = rf"(?!{_NO_UNIT})[^\d,]{{1,16}}[23]?"
_TWO_PARTS = r" ?(?:'|ft|h|hrs?|m|min|lbs?|[lL]/) ?\d+\D{0,8}"  # 5 ft 3 in, 1h 30m, 6 l/100km
_AMOUNT = re.compile(rf"{_BEFORE}(?>{_NUMBER})(?:,-|{_UNIT}|{_TWO_PARTS})?|(?:\d+ )?\d/\d\d?")
_TIME = re.compile(r"\d+(:\d\d){1,2}([.,]\d+)?")
_MIN_AMOUNTS = 3  # as categories, two lose nothing


def worded_amount(counts: Mapping[Label, int], *, with_times: bool = False) -> str | None:
    """A label such as 50 kg, if most rows have an amount with a unit. `with_times` reads 1:30 as a duration."""
    filled = {label: count for label, count in counts.items() if label is not None}
    amounts = [label for label in filled if _AMOUNT.fullmatch(label) or (with_times and _TIME.fullmatch(label))]
    worded = [label for label in amounts if not re.fullmatch(_NUMBER, label)]
    if len(amounts) < _MIN_AMOUNTS or not worded or 2 * sum(map(filled.__getitem__, amounts)) <= sum(filled.values()):
        return None
    # Names such as 7 Up and 3 Musketeers have other words in each.
    wordings = {re.sub(rf"{_NUMBER}|[-+\s]", "", label).casefold().removesuffix("s") for label in worded}
    return max(worded, key=filled.__getitem__) if 2 * len(wordings) <= len(amounts) else None

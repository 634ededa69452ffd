"""Reading a column of dates, and taking the year, month, weekday and hour from them.

No part names a single day. With one, a model would learn each day by heart, which helps on no later day.
"""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.scratch import chunks
from orchestrator.data.tables import Label, Table

Floats = NDArray[np.float64]
Part = Literal["year", "month", "weekday", "hour"]
PARTS: tuple[Part, ...] = ("year", "month", "weekday", "hour")

ISO = "%Y-%m-%d"
_NUMBERED = [sign.join([*two, year]) for two in (("%d", "%m"), ("%m", "%d")) for sign in "/.-" for year in ("%Y", "%y")]
_WORDED = ["%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d %Y", "%b %d, %Y", "%b %Y"]
_FORMATS = [ISO, "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", *_NUMBERED, *_WORDED, *(one.replace("%b", "%B") for one in _WORDED)]
_DAY_AND_TIME = re.compile(
    r"(?P<day>.+?)(?:,?[ T](?P<hour>\d\d?):(?P<minute>\d\d)(?::\d\d(?:[.,]\d+)?)?"
    r" ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?"
)
_PADDED_OR_LONG = re.compile(r"\d\d\.\d\d\.\d\d|.*\d{4}")  # 1.2.10 is more likely a version
_EPOCH = datetime(1970, 1, 1)
_SAMPLE_SIZE = 20
_IN_ORDER = 0.9  # of the steps from one date to another; a table of several shops starts again for each


def likely_formats(counts: Mapping[Label, int]) -> list[str]:
    """The formats that read most of a column's commonest labels."""
    labels = sorted(filter(None, counts), key=lambda label: -counts[label])[:_SAMPLE_SIZE]
    dated = [label for label in labels if re.search(r"\d\d", label)]
    dotted = [label for label in dated if _PADDED_OR_LONG.match(label)]
    return [
        one
        for one in _FORMATS
        if 2 * sum(np.isfinite(_minutes(label, one)) for label in (dotted if "." in one else dated)) > len(labels)
    ]


def minutes_of(table: Table, name: str, date_format: str) -> Floats:
    """Each row's local time in minutes since 1970: NaN where it is missing, and infinity where it is no date."""
    labels = table.labels(name)
    minutes = [np.nan if label is None else _minutes(label, date_format) for label in labels.values]
    return np.array(minutes, np.float64)[labels.codes]


def checked_minutes_of(table: Table, name: str, date_format: str) -> Floats:
    """As `minutes_of`, for a column that a model takes. A cell in the ISO format is always read."""
    minutes = minutes_of(table, name, date_format)
    if np.isinf(minutes).any():
        minutes = np.where(np.isinf(minutes), minutes_of(table, name, ISO), minutes)
    if np.isinf(minutes).any():
        cell = str(table.values(name)[row := int(np.isinf(minutes).argmax())]).strip()[:60]
        forms = " or ".join(dict.fromkeys(map(example_of, (date_format, ISO))))
        raise table.error(name, row, f"has {cell!r}, which is not a date like those in training. Write it as {forms}.")
    return minutes


def example_of(date_format: str) -> str:
    return datetime(2024, 12, 31).strftime(date_format)


def _minutes(label: str, date_format: str) -> float:
    if not (match := _DAY_AND_TIME.fullmatch(label)):
        return np.inf
    hour, minute = int(match["hour"] or 0), int(match["minute"] or 0)
    if half := match["half"]:
        hour = hour % 12 + (12 if half.lower() == "pm" else 0)
    return _midnight(match["day"], date_format) + 60 * hour + minute


@lru_cache(maxsize=4096)
def _midnight(day: str, date_format: str) -> float:
    try:
        return (datetime.strptime(day, date_format) - _EPOCH) / timedelta(minutes=1)
    except ValueError:
        return np.inf


def part_of(minutes: Floats, part: Part) -> Floats:
    """The year, month, weekday or hour of each time. January is month 1, and Monday is weekday 0."""
    if part == "hour":
        return minutes % 1440 // 60
    if part == "weekday":
        return (minutes // 1440 + 3) % 7
    months = np.nan_to_num(minutes).astype(np.int64).astype("datetime64[m]").astype("datetime64[M]").astype(np.int64)
    return np.where(np.isnan(minutes), np.nan, 1970 + months // 12 if part == "year" else 1 + months % 12)


def are_in_order(minutes: Floats) -> bool:
    """Whether the rows go forward in time, or backward."""
    steps = (np.diff(part[np.isfinite(part)]) for part in chunks(minutes, overlap=1))
    forward, backward = np.sum([((part > 0).sum(), (part < 0).sum()) for part in steps], axis=0)
    return bool(forward + backward > 1 and max(forward, backward) >= _IN_ORDER * (forward + backward))

"""Counting the labels of a column, of which there may be more than memory holds."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from orchestrator.data.order import Indices
from orchestrator.data.tables.labels import Label, Labels, sort_key

# Beside MIN, SQLite takes the other columns from the row of the minimum: the label's first spelling.
_TOTALS = """CREATE TABLE totals AS SELECT rank, meaning, spelling, MIN(rowid), SUM(rows) AS rows
    FROM counts GROUP BY meaning HAVING SUM(rows)"""
_SIZES = "SELECT COUNT(*), TOTAL(rows) FILTER (WHERE spelling IS NOT NULL) FROM totals"
_FIRST = "SELECT spelling FROM totals ORDER BY rank, meaning LIMIT 1"
_COMMONEST = """SELECT spelling, rows FROM (SELECT * FROM totals ORDER BY rows DESC, rank, meaning LIMIT ?)
    ORDER BY rank, meaning"""


class Tally(NamedTuple):
    different: int
    filled: int
    """The number of rows that have a value."""
    first: Label
    commonest: dict[Label, int]
    """The labels in sorted order, with their numbers of rows."""


def tally(pieces: Iterable[tuple[Labels, Indices | slice]], most: int | None) -> Tally:
    """Count the given rows of each piece. Of equally common labels, those that sort first are kept."""
    with closing(sqlite3.connect("")) as database:  # in memory while it is small, and then in a temporary file
        database.execute("CREATE TABLE counts (rank, meaning, spelling, rows)")
        for labels, rows in pieces:
            counts = np.bincount(labels.codes[rows], minlength=len(labels.values)).tolist()
            entries = ((*sort_key(label), label, count) for label, count in zip(labels.values, counts, strict=True))
            database.executemany("INSERT INTO counts VALUES (?, ?, ?, ?)", entries)
        database.execute(_TOTALS)
        different, filled = database.execute(_SIZES).fetchone()
        commonest = dict(database.execute(_COMMONEST, [different if most is None else most]))
        return Tally(different, int(filled), database.execute(_FIRST).fetchone()[0], commonest)

"""Parking sheets on disk, so that a table bigger than memory is parsed once and then read column by column."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa

from orchestrator.data.order import Indices
from orchestrator.data.tables.sheet import Sheet
from orchestrator.data.tables.source import Source


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[tuple[str, ...], dict[str, int]] = {}  # shared, since a table may be very wide

    def parked(self, sheet: Sheet, source: Source, number: int) -> Sheet:
        """The same sheet, holding none of its rows in memory. `number` is its place in the source."""
        offsets = [self._file.tell()]
        for values in sheet.columns.values():
            table = pa.table([values], [""])
            with pa.ipc.new_stream(self._file, table.schema) as writer:
                writer.write_table(table)
            offsets.append(self._file.tell())
        self._file.flush()
        names = tuple(sheet.columns)
        places = self._places.setdefault(names, {name: place for place, name in enumerate(names)})
        return replace(
            sheet,
            columns=_ParkedColumns(self._file, places, np.array(offsets)),
            place=lambda row: source.sheet_at(number).place(row),
            index={},
            originals=None,
        )


class _ParkedColumns(Mapping[str, pa.ChunkedArray]):
    def __init__(self, file: IO[bytes], places: dict[str, int], offsets: Indices) -> None:
        self._file, self._places, self._offsets = file, places, offsets

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        place = self._places[name]
        start, stop = self._offsets[place : place + 2]
        return pa.ipc.open_stream(os.pread(self._file.fileno(), stop - start, start)).read_all()[0]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

"""Reading JSON objects as rows: one on each line, in an array, or indented one after another."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain, dropwhile, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from orchestrator.data.tables.sheet import (
    MAX_COLUMNS,
    Sheet,
    as_text,
    check_columns,
    group_by_loose_name,
    named_columns,
    tidy,
)
from orchestrator.data.text import MAX_ROW_BYTES, TextBlock
from orchestrator.errors import InputError

Line = tuple[int, bytes]
"""The number of the line on which an object starts, and the object on one line."""

MAX_CELLS = 10**8  # of a block, with a cell for every key in every row
MAX_DEPTH = 100

_SPANS_LINES = re.compile(rb"\s*(\[\s*(\{|\]|\Z)|\{[ \t]*[\r\n])")  # the start of an array, or of an indented object
_NEXT_VALUE = re.compile(r"[^\s,]")
_KEY = re.compile(rb'"([^"]*+)(?<!\\)"\s*+:')
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ALL_BUT_BRACKETS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^"\[\]{}]++')
_ADVICE = 'Write an array of objects, or one object a line, such as {"x": 1.5, "label": "cat"}.'


def read_json_lines(path: str, blocks: Iterator[TextBlock]) -> Iterator[Sheet]:
    """Yield a sheet for each block of the file at `path`."""
    blocks = dropwhile(lambda block: block.content.isspace(), blocks)
    if (first := next(blocks, None)) is None:
        return
    blocks_again = chain([first], blocks)
    if _SPANS_LINES.match(first.content):
        for objects, size in _objects(path, blocks_again):
            yield _sheet(path, b"\n".join(line for _, line in objects), partial(iter, objects), size)
    else:
        for block in blocks_again:
            yield _sheet(path, block.content, partial(_lines, block), len(block.content))


def _lines(block: TextBlock) -> Iterator[Line]:
    return (
        (number, line) for number, line in enumerate(map(bytes.strip, block.content.splitlines()), block.line) if line
    )


def _objects(path: str, blocks: Iterator[TextBlock]) -> Iterator[tuple[list[Line], int]]:
    """Yield the objects that end in each block, each put on one line, and the size of that block."""
    decoder = json.JSONDecoder(parse_int=str)
    text, line, is_array, is_closed = "", 0, False, False
    for block in blocks:
        text += re.sub(r"\r\n?", "\n", block.content.decode())
        if not line:
            line, is_array = block.line, text.lstrip().startswith("[")
            text = text.replace("[", " ", 1) if is_array else text
        found, done = [], 0
        while value := _NEXT_VALUE.search(text, done):
            start = value.start()
            line, done = line + text.count("\n", done, start), start
            if is_array and not is_closed and text[start] == "]":
                is_closed, done = True, start + 1
                continue
            if is_closed:
                raise InputError(f"{path}:{line}: there is more after the end of the array. {_ADVICE}")
            try:
                _, done = decoder.raw_decode(text, start)
            except RecursionError:
                raise InputError(f"{path}:{line}: this is nested too deeply. Flatten it.") from None
            except json.JSONDecodeError as error:
                if error.pos == len(text) and len(text) - start <= MAX_ROW_BYTES:  # it goes on in the next block
                    break
                line += text.count("\n", start, error.pos)
                raise InputError(f"{path}:{line}: this is not JSON ({error.msg}). {_ADVICE}") from None
            found.append((line, text[start:done].replace("\n", " ").encode()))
            line += text.count("\n", start, done)
        text = text[done:]
        yield found, len(block.content)
    if text.strip(", \t\n") or is_array != is_closed:
        raise InputError(f"{path}:{line}: the file ends before its last bracket is closed. Is it cut short?")


def _sheet(path: str, content: bytes, lines: Callable[[], Iterator[Line]], text_bytes: int) -> Sheet:
    def place(row: int) -> str:
        return next((f"{path}:{number}" for number, _ in islice(lines(), row, None)), path)

    @cache
    def originals() -> dict[str, list[Any]]:
        return {tidy(name): values for name, values in _by_key([json.loads(line) for _, line in lines()]).items()}

    for number, line in lines():
        if line.count(b"[") + line.count(b"{") > MAX_DEPTH:
            _check_depth(f"{path}:{number}", line)

    table = None
    # pyarrow also takes objects that span lines, whose rows could then not be placed.
    if _is_narrow(content) and all(line.startswith(b"{") and line.endswith(b"}") for _, line in lines()):
        table = _read_typed(content)
    is_typed = table is not None
    if table is None:
        rows = [_parse_line(f"{path}:{number}", line) for number, line in lines()]
        _check_width(path, rows)
        try:
            table = pa.table({name: as_text(values) for name, values in _by_key(rows).items()})
        except UnicodeError:
            row = next(n for n, row in enumerate(rows) if _SURROGATE.search(json.dumps(row, ensure_ascii=False)))
            problem = "this has half of a character, as where a text was cut in an emoji. Remove that \\ud escape."
            raise InputError(f"{place(row)}: {problem}") from None
    columns, index, notes = named_columns(table, path)
    # Arrow gives the objects of a column one type: the keys of all, in one order, and 3.0 for 3 beside a 20.5.
    nested = [name for name, values in columns.items() if _holds(values.type, pa.types.is_struct)]
    as_written = (lambda: {name: originals()[name] for name in nested}) if nested else None
    return Sheet(
        path,
        columns,
        len(table),
        place,
        notes,
        index=index,
        originals=as_written if is_typed else originals,
        text_bytes=text_bytes,
    )


def _is_narrow(content: bytes) -> bool:
    # pyarrow makes a column of every key at any depth, so keys that are IDs would take rows × rows cells.
    max_keys = min(MAX_COLUMNS, MAX_CELLS // (content.count(b"\n") + 1))
    return content.count(b":") <= max_keys or len(set(_KEY.findall(content))) <= max_keys


def _check_depth(place: str, line: bytes) -> None:
    """Refuse nesting so deep that pyarrow's parser would overflow the stack, and Python's would raise."""
    brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub(b"", line), np.uint8)
    if np.where(np.isin(brackets, list(b"[{")), np.int8(1), np.int8(-1)).cumsum().max(initial=0) > MAX_DEPTH:
        raise InputError(f"{place}: this is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def _check_width(path: str, rows: list[dict[str, Any]]) -> None:
    keys = len({key for row in rows for key in row})
    check_columns(keys, path)
    if keys * len(rows) > MAX_CELLS:
        raise InputError(
            f"{path}: {len(rows):,} rows have {keys:,} different keys, which is over the limit of {MAX_CELLS:,} "
            'cells at a time. Give every row the same keys, as in {"id": "a7", "x": 1.5}.'
        )


def _read_typed(content: bytes) -> pa.Table | None:
    """Parse with pyarrow, or return None. It is fast, but refuses mixed types and names no line for a fault."""
    with suppress(pa.ArrowException):
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(content), options)
        # It also turns text that looks like a date into one, which would be spelt differently as a label.
        has_dates = any(_holds(kind, pa.types.is_timestamp) for kind in table.schema.types)
        if not has_dates and not _spellings(table.column_names):
            return table
    return None


def _holds(kind: pa.DataType, is_wanted: Callable[[pa.DataType], bool]) -> bool:
    return is_wanted(kind) or any(_holds(kind.field(n).type, is_wanted) for n in range(kind.num_fields))


def _parse_line(place: str, line: bytes) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise InputError(f"{place}: the key {max(keys, key=keys.count)!r} stands twice. Remove one.")
        return row

    advice = 'JSON Lines has one whole object on each line, such as {"x": 1.5, "label": "cat"}.'
    try:
        row = json.loads(line, parse_int=str, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: this is not JSON ({error.msg}, column {error.colno}). {advice}") from None
    if not isinstance(row, dict):
        raise InputError(f"{place}: this is not an object. {advice}")
    return row


def _by_key(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Turn rows into columns. Keys that differ only in letter case are one, unless a row has two of them."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    for first, *others in _spellings(names):
        alike = {first, *others}
        if all(len(row.keys() & alike) <= 1 for row in rows):
            for other in others:
                pairs = zip(columns[first], columns.pop(other), strict=True)
                columns[first] = [theirs if own is None else own for own, theirs in pairs]
    return columns


def _spellings(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ only in letter case or spacing."""
    return [group for group in group_by_loose_name(names).values() if len(group) > 1]

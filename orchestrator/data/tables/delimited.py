"""CSV, TSV and their kin. Every cell is read as text, so that no guess of a type can lose anything."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestrator.config.data import DELIMITERS, DataConfig
from orchestrator.data.tables.files import File, reading
from orchestrator.data.tables.layout import Layout, Row, find_layout, rows_of, unclosed_quote
from orchestrator.data.tables.sheet import Sheet, named_columns
from orchestrator.data.tables.text import LONGEST_ROW, Block, read_blocks
from orchestrator.errors import InputError

_HEAD_BYTES = 1 << 20  # the least that the layout is judged by


def read_delimited(file: File, data: DataConfig, expected: Sequence[str]) -> Iterator[Sheet]:
    blocks = read_blocks(file, data.encoding)
    layout, blocks = _take_header(file, blocks, data, expected)
    for body in _whole_rows(file, blocks, layout.delimiter):
        yield _sheet(file, body, layout)


def _take_header(
    file: File, blocks: Iterator[Block], data: DataConfig, expected: Sequence[str]
) -> tuple[Layout, Iterator[Block]]:
    """Return the layout, and the blocks below the header."""
    first = []
    for block in blocks:
        first.append(block)
        if sum(len(block.content) for block in first) >= _HEAD_BYTES:
            break
    layout = find_layout(file.path, reduce(Block.joined, first, Block(1, b"")), data, expected)
    return layout, chain([_below(block, layout.header.last_line) for block in first], blocks)


def _below(block: Block, line: int) -> Block:
    lines = io.TextIOWrapper(io.BytesIO(block.content), encoding="utf-8", newline="")
    return block.after(sum(len(above.encode()) for above in islice(lines, max(line + 1 - block.line, 0))))


def _whole_rows(file: File, blocks: Iterator[Block], delimiter: str) -> Iterator[Block]:
    """Cut the blocks again, so that none ends inside quotes. Only a quote at the start of a cell opens any."""
    quoted, within_a_cell = '"(?:[^"]++|"")*+"', rf'(?<=[^{re.escape(delimiter)}\r\n])"'
    rows = re.compile(rf'(?:(?:[^"\r\n]++|{within_a_cell}|{quoted})*+(?:[\r\n]|\Z))*+'.encode())
    rest = None
    for following in blocks:
        block = rest.joined(following) if rest else following
        match = rows.match(block.content) if b'"' in block.content else None
        end = match.end() if match else len(block.content)
        rest = block.after(end) if end < len(block.content) else None
        if end:
            yield Block(block.line, block.content[:end])
        if rest and len(rest.content) > LONGEST_ROW:
            break
    if rest:
        raise unclosed_quote(file.path, rest.line)


def _sheet(file: File, body: Block, layout: Layout) -> Sheet:
    def rows(*, strict: bool = False) -> Iterator[Row]:
        return rows_of(file.path, body, layout.delimiter, strict=strict)

    with reading(file.path):
        try:
            cells = _parse(body.content, layout)
        except pa.ArrowInvalid:
            _check_widths(file.path, rows(), layout)
            raise
    if _has_cells_that_span_lines(body.content, cells):
        # pyarrow lets a quote that is left open swallow the rows up to the next quote.
        _check_widths(file.path, rows(strict=True), layout)

    table = _without_blanks(cells, layout.names)
    columns, index, notes = named_columns(table, f"{file}:{layout.header.line}")
    return Sheet(
        file.path,
        columns,
        table.num_rows,
        place=lambda row: f"{file}:{next(islice(rows(), row, None)).line}",
        notes=[*_notes(layout), *notes],
        point_is_usual=layout.delimiter == ",",
        index=index,
    )


def _parse(body: bytes, layout: Layout) -> list[pa.ChunkedArray]:
    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(layout.delimiter, "").replace('""', "").strip() else "skip"

    numbers = [str(number) for number in range(layout.width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        # pyarrow cannot read a row that is longer than its block.
        read_options=pyarrow.csv.ReadOptions(column_names=numbers, block_size=len(body) + 1, use_threads=False),
        parse_options=pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank
        ),
        convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
    )
    return list(table.columns)


def _has_cells_that_span_lines(body: bytes, cells: list[pa.ChunkedArray]) -> bool:
    if b'"' not in body or len(body.splitlines()) == len(cells[0]):
        return False
    return any(pc.any(pc.match_substring_regex(column, r"[\r\n]")).as_py() for column in cells)


def _check_widths(path: str, rows: Iterator[Row], layout: Layout) -> None:
    for row in rows:
        if len(row.cells) != layout.width:
            raise InputError(
                f"{path}:{row.line}: this row has {len(row.cells)} cell(s), and the table that starts on "
                f"line {layout.header.line} has {layout.width}. Mend or remove the row, and put quotes round "
                f"a cell that holds {layout.delimiter!r}. If the table was misread, set data.delimiter or "
                "data.header_line."
            ) from None


def _without_blanks(cells: list[pa.ChunkedArray], names: list[str]) -> pa.Table:
    """Drop the empty rows, and the empty unnamed columns, that spreadsheets leave round a table."""
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in cells]
    used = [i for i, name in enumerate(names) if name.strip() or pc.any(filled[i]).as_py()]
    return pa.table(cells, names=names).select(used).filter(reduce(pc.or_, filled))


def _notes(layout: Layout) -> Iterator[str]:
    if layout.delimiter != ",":
        name = next(name for name, character in DELIMITERS.items() if character == layout.delimiter)
        yield f"the delimiter is a {name}"
    if layout.has_title:
        yield f"the header is on line {layout.header.line}, and what stands above it is left out"

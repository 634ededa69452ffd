"""Reading CSV, TSV and other delimited text. Every cell is read as text, so that no guess of a type loses anything.

The header is the row that names an expected column. That settles the delimiter too, whatever title rows stand
above it and whatever commas the numbers hold. Other ways of quoting are rewritten as the CSV that pyarrow reads.
"""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain, dropwhile, islice
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from orchestrator.config.data import DELIMITERS, DataConfig
from orchestrator.data.files import reading
from orchestrator.data.tables.conventions import Conventions
from orchestrator.data.tables.header import (
    SAMPLE_ROWS,
    Row,
    check_header,
    find_header,
    given_names,
    has_names,
    naming_one_of,
    wrong_width,
)
from orchestrator.data.tables.sheet import Sheet, check_columns, named_columns, tidy
from orchestrator.data.text import MAX_ROW_BYTES, TextBlock
from orchestrator.errors import InputError

_HEAD_BYTES = 1 << 20  # the least that the layout is judged by
_MAX_CELL_LENGTH = 2**31 - 1

_QUOTED = r'"(?:[^"]++|"")*+"'
_ESCAPED = r'"(?:[^"\\\r\n]++|\\[^\r\n])*+"'  # \" for a quote, as Spark and R write it
_HAS_DOUBLED_QUOTES = re.compile(rb'(^|\t)"[^"\t]*""')
# A Markdown fence, a database's count of the rows, or DOS's end of file.
_ASIDE = re.compile(r"\s*(```\w*|\(\d+ rows?( affected)?\)|\x1a+)\s*")


@dataclass(frozen=True)
class Dialect:
    """How a file delimits and quotes its cells."""

    delimiter: str
    is_padded: bool = False
    """Whether spaces may stand before an opening quote. Between spaces as delimiters, a run of them is one."""
    has_quoting: bool = True

    @property
    def is_aligned(self) -> bool:
        return self.is_padded and self.delimiter == " "

    def end_of_whole_rows(self, content: bytes) -> int:
        """The offset after the last complete row, which no later block can continue."""
        match = None if self._is_standard(content) else self._rows.match(content)
        return match.end() if match else len(content)

    def standard(self, rows: bytes) -> bytes:
        """Rewrite rows as standard CSV, with the same cells on the same lines."""
        if self.is_aligned:
            return re.sub(rf"((?<![^ \r\n]){_QUOTED})|(?<![^ \r\n]) ++| ++(?![^\r\n])".encode(), rb"\1", rows)
        return rows if self._is_standard(rows) else self._odd_cells.sub(_requoted, rows)

    def leaves_a_quote_open(self, line: bytes) -> bool:
        """Whether a cell starts with a quote that does not close at the cell's end."""
        cells = line.split(self.delimiter.encode())
        return any(cell.startswith(b'"') and not re.fullmatch(f"{_QUOTED} *".encode(), cell) for cell in cells)

    def _is_standard(self, content: bytes) -> bool:
        """Whether all quotes enclose whole cells. This test is several times quicker than going cell by cell."""
        if not self.has_quoting or b'"' not in content:
            return True
        edge = rf"[^{re.escape(self.delimiter)}\r\n]"
        return re.fullmatch(rf'(?:[^"]*+(?<!{edge})(?:"[^"]*+")++(?!{edge}))*+[^"]*+'.encode(), content) is not None

    @cached_property
    def _rows(self) -> re.Pattern[bytes]:
        padding, rest, end = self._parts
        is_open = rf'{padding}"(?:[^"]++|"")*+\Z'
        cell = rf"(?!{is_open})(?:{padding}(?:{_QUOTED}(?= *+{end})|{_ESCAPED}{end})|{_QUOTED})?+{rest}"
        return re.compile(rf"(?:{cell}(?:{re.escape(self.delimiter)}{cell})*+(?:[\r\n]|\Z))*+".encode())

    @cached_property
    def _odd_cells(self) -> re.Pattern[bytes]:
        """Matches standard cells and then one that is not. A quote left open is for the caller to refuse."""
        padding, rest, end = self._parts
        standard = rf'(?:(?:{_QUOTED} *+|(?!{padding}"){rest})[{re.escape(self.delimiter)}\r\n])*+'
        whole = rf"{padding}(?:(?P<quoted>{_QUOTED}(?= *+{end}))|(?P<escaped>{_ESCAPED}{end}))"
        bare = rf'(?P<bare>(?:"(?:[^"\r\n]++|"")*+"|(?= ++")){rest})'
        return re.compile(rf"(?P<standard>{standard})(?:{whole}|{bare}|(?P<remainder>(?s:.*)))".encode())

    @property
    def _parts(self) -> tuple[str, str, str]:
        """Patterns for what may precede a quote, for the rest of a cell, and for its end."""
        within = rf"[^{re.escape(self.delimiter)}\r\n]"
        return " *+" if self.is_padded else "", f"{within}*+", f"(?!{within})"


def _requoted(match: re.Match[bytes]) -> bytes:
    if match["escaped"]:
        text = re.sub(rb'\\(["\\])', rb"\1", match["escaped"][1:-1])
    elif match["bare"]:  # as in "Great" film, whose quotes pyarrow would drop
        text = match["bare"]
    else:
        return match["standard"] + (match["quoted"] or match["remainder"])
    return b'%b"%b"' % (match["standard"], text.replace(b'"', b'""'))


@dataclass(frozen=True)
class Layout:
    """Where a file's header is, and how its rows divide into cells."""

    dialect: Dialect
    header: Row
    width: int
    has_title: bool
    is_given: bool = False
    """Whether the names are those of `data.columns`. The header then ends on the line before its own."""

    @property
    def names(self) -> list[str]:
        """A name for each cell of a row, even where only the header, or only the rows, end in a delimiter."""
        return (self.header.cells + [""] * self.width)[: self.width]


def read_delimited(
    path: str, blocks: Iterator[TextBlock], data: DataConfig, expected: Sequence[str], trained: Conventions | None
) -> Iterator[Sheet]:
    """A sheet for each block of the file at `path`, whose header has one of the `expected` names."""
    first = []
    for block in blocks:
        first.append(block)
        if sum(len(block.content) for block in first) >= _HEAD_BYTES:
            break
    head = reduce(TextBlock.joined, first, TextBlock(1, b""))
    layout = (_given_layout if data.columns else _find_layout)(path, head, data, expected, trained)
    below = list(islice(_rows(path, head.below(layout.header.last_line), layout.dialect), SAMPLE_ROWS))
    warnings = check_header(path, layout.header, below, data, expected)
    if layout.width == 1 and not naming_one_of(expected)(layout.header):  # only a name can show that spaces delimit
        aligned = _sample(path, head, Dialect(" ", is_padded=True))
        if len({len(row.cells) for row in aligned}) == 1:
            check_header(path, aligned[0], aligned[1:], data, expected)
    bodies = chain([block.below(layout.header.last_line) for block in first], blocks)
    return (
        replace(_sheet(path, body, layout), warnings=warnings) for body in _whole_rows(path, bodies, layout.dialect)
    )


def _given_layout(
    path: str, head: TextBlock, data: DataConfig, expected: Sequence[str], trained: Conventions | None
) -> Layout:
    """The layout in which the rows fit `data.columns`. A file that has those names as its header is read by that."""
    columns = data.columns or []
    known = DELIMITERS.get(data.delimiter) or (trained and trained.delimiter) or ""
    # Commas and spaces come last, since cells hold them too.
    delimiters = dict.fromkeys(known + ("\t;|, " if trained or data.delimiter == "auto" else ""))
    dialects = [Dialect(delimiter, is_padded=True) for delimiter in delimiters]
    samples = {dialect: _sample(path, head, dialect) for dialect in dialects}
    if not all(samples.values()):
        raise InputError(f"{path} is empty.")
    for dialect, sample in samples.items():
        # In text of any kind, spaces may part two of the names.
        if has_names(sample[0] if dialect.is_aligned else find_header(sample, naming_one_of(columns)), columns):
            return _find_layout(path, head, data, expected, trained)
        if names := given_names(sample, data, expected):
            # Only a line of one cell is a title. Any other may be a broken row, which is refused.
            first = next(row for row in sample if row.reach > 1 or len(row.cells) == len(names) or len(names) <= 2)
            layout = Layout(dialect, Row(first.line, first.line - 1, names), len(names), first != sample[0], True)
            return replace(layout, dialect=_refined_dialect(head, layout, trained or Conventions()))
    widths = {dialect: mode(len(row.cells) for row in sample) for dialect, sample in samples.items()}
    raise wrong_width(path, samples[next((one for one in dialects if widths[one] > 1), dialects[0])], data)


def _sample(path: str, head: TextBlock, dialect: Dialect) -> list[Row]:
    is_odd = dialect.is_aligned or b'\\"' in head.content  # the csv module would count a row's cells wrongly
    return list(
        islice(
            _rows(path, head._replace(content=dialect.standard(head.content)) if is_odd else head, dialect), SAMPLE_ROWS
        )
    )


def _find_layout(
    path: str, head: TextBlock, data: DataConfig, expected: Sequence[str], trained: Conventions | None
) -> Layout:
    """The layout under the `data` settings. Those describe the training files, so a later one may have another."""
    names_one = naming_one_of(expected)
    if trained is None:
        return _best_layout(path, head, data, names_one, Conventions())
    for settings in (data, data.model_copy(update={"delimiter": "auto", "header_line": "auto"})):
        with suppress(InputError):
            if names_one((layout := _best_layout(path, head, settings, names_one, trained)).header):
                return layout
    return _best_layout(path, head, data, names_one, trained)


def _best_layout(
    path: str, head: TextBlock, data: DataConfig, names_one: Callable[[Row], bool], trained: Conventions
) -> Layout:
    """Choose the layout whose header has an expected name; failing that, the one with the most columns."""

    def under(dialect: Dialect) -> Layout | None:
        return _try_layout(path, head, dialect, data.header_line, names_one)

    delimiters = ",;\t|" if data.delimiter == "auto" else DELIMITERS[data.delimiter]
    layouts = [layout for delimiter in delimiters if (layout := under(Dialect(delimiter, is_padded=delimiter != " ")))]
    if not layouts and data.header_line == "auto":
        raise InputError(f"{path} is empty.")
    if not layouts:
        raise InputError(f"{path}:{data.header_line}: no row starts here. Correct data.header_line.")
    # A header of one name fits every delimiter.
    layouts.sort(key=lambda layout: layout.dialect.delimiter != trained.delimiter)
    best = max(layouts, key=lambda layout: (names_one(layout.header), layout.header.reach))
    is_unsplit = data.delimiter == "auto" and best.header.reach == 1 and not names_one(best.header)
    if is_unsplit or delimiters == " ":
        spaced = under(Dialect(" ", is_padded=True))
        if spaced and names_one(spaced.header) and (aligned := _aligned_layout(path, head, spaced)):
            best = aligned if is_unsplit or aligned.names != best.names or b"  " in head.content else best
    check_columns(best.width, path)
    return replace(best, dialect=_refined_dialect(head, best, trained))


def _try_layout(
    path: str, head: TextBlock, dialect: Dialect, header_line: int | str, names_one: Callable[[Row], bool]
) -> Layout | None:
    has_escapes = b'\\"' in head.content  # at which the csv module would count a row's cells wrongly
    rows = _rows(path, head._replace(content=dialect.standard(head.content)) if has_escapes else head, dialect)
    if header_line != "auto":
        rows = dropwhile(lambda row: row.line != header_line, rows)
    elif not dialect.is_aligned:
        first_line = re.match(rb"[^\r\n]*", head.content)  # counted first, as a list of its cells may not fit in memory
        check_columns(head.content.count(dialect.delimiter.encode(), 0, first_line.end() if first_line else 0), path)
    if not (sample := list(islice(rows, SAMPLE_ROWS))):
        return None
    header = find_header(sample, names_one) if header_line == "auto" else sample[0]
    widths = [len(row.cells) for row in sample if row.line > header.line]
    return Layout(dialect, header, max(header.reach, mode(widths or [0])), has_title=header is not sample[0])


def _aligned_layout(path: str, head: TextBlock, layout: Layout) -> Layout | None:
    """The layout of space-aligned columns, or None. Any text has spaces, so all the first rows must split alike."""
    names = layout.header.cells[: layout.header.reach]
    names = names[1:] if names[0] == "#" else names
    rows = islice(_rows(path, head.below(layout.header.last_line), layout.dialect), SAMPLE_ROWS)
    if {row.reach for row in rows} != {len(names)}:
        return None
    return replace(layout, header=layout.header._replace(cells=names), width=len(names))


def _refined_dialect(head: TextBlock, layout: Layout, trained: Conventions) -> Dialect:
    delimiter = layout.dialect.delimiter
    if delimiter == " ":
        return layout.dialect
    header = head.below(layout.header.line - 1).content.splitlines()[0]
    dialect = Dialect(delimiter, is_padded=f"{delimiter} ".encode() in re.sub(rb'"[^"]*"', b'""', header))
    if delimiter != "\t" or (b'"' in header and not layout.is_given) or (layout.width == 1 and trained.has_quoting):
        return dialect
    # Most programs write TSV without quoting. Then every line is a row, and some text opens with a stray quote.
    lines = list(filter(bytes.strip, head.below(layout.header.last_line).content.splitlines()))
    is_a_row_a_line = all(line.count(b"\t") == layout.width - 1 and not line.startswith(b"\t") for line in lines)
    has_stray_quotes = any(dialect.leaves_a_quote_open(line) for line in lines if b'"' in line)
    is_as_in_training = not trained.has_quoting and not any(map(_HAS_DOUBLED_QUOTES.search, lines))
    return replace(dialect, has_quoting=not (is_a_row_a_line and (has_stray_quotes or is_as_in_training)))


def _rows(path: str, block: TextBlock, dialect: Dialect, *, strict: bool = False) -> Iterator[Row]:
    """The rows that hold anything, with their line numbers, which pyarrow does not keep."""
    csv.field_size_limit(_MAX_CELL_LENGTH)
    reader = csv.reader(
        io.TextIOWrapper(io.BytesIO(block.content), encoding="utf-8", newline=""),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.is_padded,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
        strict=strict,
    )
    line = block.line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(line, block.line + reader.line_num - 1, cells)
            line = block.line + reader.line_num
    except csv.Error:
        raise _unclosed_quote(path, line) from None


def _whole_rows(path: str, blocks: Iterator[TextBlock], dialect: Dialect) -> Iterator[TextBlock]:
    """Cut the blocks again, so that none ends inside quotes."""
    rest = None
    for following in blocks:
        block = rest.joined(following) if rest else following
        end = dialect.end_of_whole_rows(block.content)
        rest = block.after(end) if end < len(block.content) else None
        if end:
            yield TextBlock(block.line, block.content[:end])
        if rest and len(rest.content) > MAX_ROW_BYTES:
            raise _unclosed_quote(path, rest.line)
    if rest:  # only now is it certain that a backslash or a space was what made a quote seem open
        standard = dialect.standard(rest.content)
        if replace(dialect, is_padded=False).end_of_whole_rows(standard) < len(standard):
            raise _unclosed_quote(path, rest.line)
        yield rest


def _unclosed_quote(path: str, line: int) -> InputError:
    return InputError(
        f'{path}:{line}: a quote opens a cell and does not close it. Close it. Inside quotes, write " as "".'
    )


def _sheet(path: str, written: TextBlock, layout: Layout) -> Sheet:
    body, delimiter = TextBlock(written.line, layout.dialect.standard(written.content)), layout.dialect.delimiter

    def rows(*, strict: bool = False) -> Iterator[Row]:
        found = _rows(path, body, replace(layout.dialect, is_padded=False), strict=strict)
        return (row for row in found if len(row.cells) == layout.width or not _is_no_row(row.cells, delimiter))

    with reading(path):
        try:
            cells = _parse(body.content, layout)
        except pa.ArrowInvalid:
            _check_widths(path, rows(), layout)
            raise
    if _has_cells_that_span_lines(body.content, cells):
        # pyarrow lets a quote that is left open swallow the rows up to the next quote.
        _check_widths(path, rows(strict=True), layout)

    table = _without_blanks(cells, layout.names)
    is_heading, notes = _are_headings(table), list(_notes(layout))
    kept = np.flatnonzero(~is_heading)
    if is_heading.any():
        table = table.take(kept)
        notes.append("rows that repeat the header, or only rule it off, are left out")
    columns, index, index_notes = named_columns(table, f"{path}:{layout.header.line}")
    return Sheet(
        path,
        columns,
        len(kept),
        place=lambda row: f"{path}:{next(islice(rows(), int(kept[row]), None)).line}",
        notes=[*notes, *index_notes],
        point_is_usual=delimiter == "," or layout.dialect.is_aligned,
        index=index,
        text_bytes=len(written.content),
        delimiter=delimiter,
        has_quoting=layout.dialect.has_quoting,
    )


def _parse(body: bytes, layout: Layout) -> list[pa.ChunkedArray]:
    delimiter = layout.dialect.delimiter
    numbers = [str(number) for number in range(layout.width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        # pyarrow cannot read a row that is longer than its block.
        read_options=pyarrow.csv.ReadOptions(column_names=numbers, block_size=len(body) + 1, use_threads=False),
        parse_options=pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if layout.dialect.has_quoting else False,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "skip" if _is_no_row(row.text.split(delimiter), delimiter) else "error",
        ),
        convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
    )
    return list(table.columns)


def _is_no_row(cells: list[str], delimiter: str) -> bool:
    """Whether a line with the wrong number of cells is blank or an aside, and so may be skipped."""
    return not "".join(cells).replace('""', "").strip() or _ASIDE.fullmatch(delimiter.join(cells)) is not None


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
                f"a cell that holds {layout.dialect.delimiter!r}. If the table was misread, set data.delimiter "
                "or data.header_line."
            ) from None


def _without_blanks(cells: list[pa.ChunkedArray], names: list[str]) -> pa.Table:
    """Drop the empty rows, and the empty unnamed columns, that spreadsheets leave round a table."""
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in cells]
    used = [i for i, name in enumerate(names) if name.strip() or pc.any(filled[i]).as_py()]
    return pa.table(cells, names=names).select(used).filter(reduce(pc.or_, filled))


def _are_headings(table: pa.Table) -> NDArray[np.bool]:
    """Which rows repeat the header, as where files were joined, or are a line of dashes under it."""
    names = [tidy(name).lower() for name in table.column_names]
    # Under one name, or under numbers, such a row may well be data.
    repeats = rules = np.full(len(table), len(names) > 1 and any(map(str.isalpha, "".join(names))))
    for name, column in zip(names, table.columns, strict=True):
        if not (repeats | rules).any():
            break
        cells = pc.utf8_trim(column, ' \t\N{BYTE ORDER MARK}"')
        repeats = repeats & pc.equal(pc.utf8_lower(cells), name).to_numpy()
        rules = rules & pc.match_substring_regex(cells, "^:?---+:?$").to_numpy()
    return np.asarray(repeats | rules)


def _notes(layout: Layout) -> Iterator[str]:
    if layout.dialect.delimiter != ",":
        name = next(name for name, character in DELIMITERS.items() if character == layout.dialect.delimiter)
        yield f"the delimiter is a {name}"
    if not layout.dialect.has_quoting:
        yield "quotes are part of the text"
    if layout.has_title:
        start = "the first row" if layout.is_given else "the header"
        yield f"{start} is on line {layout.header.line}, and what stands above it is left out"

"""The documents in text files and tables, as pieces small enough to tokenize."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from orchestrator.config.data import DataConfig
from orchestrator.data.files import COLUMNAR, JSON, WORKBOOKS
from orchestrator.data.tables import Conventions, Table, read_pieces
from orchestrator.data.tables.sheet import matching
from orchestrator.data.text import decode, plain_encoding
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath

TABLE_EXTENSIONS = (*JSON, *COLUMNAR, *WORKBOOKS, ".csv", ".tsv")
_TEXT_KEY = "task.options.text"

# These decide where text is cut, and so in rare cases the tokens: they can never change.
_PIECE_LENGTH = 1 << 16
_LEAD_LENGTH = 64
_LAST_WORD_ENDS = (re.compile(r".*[^\W_](?= )", re.DOTALL), re.compile(r".*[^\W_](?=[\n,.\uff0c。、])", re.DOTALL))


@dataclass(slots=True)
class Piece:
    """A part of a document, short enough to tokenize."""

    text: str
    error: Callable[[int, str], InputError]
    """Makes an error from an index into `text` and a problem, with that character's file and line."""
    before: str = ""
    """The end of the piece before it. Empty where a document starts."""


@dataclass(frozen=True)
class Documents:
    """The documents in some files. A text file is one document, and so is a table's row."""

    files: list[StoragePath]
    location: str
    data: DataConfig
    column: str
    trained: Conventions | None = None
    """For all but a run's training files."""

    def conventions(self) -> Conventions:
        """How the first file is written."""
        if (file := self.files[0]).extension in TABLE_EXTENSIONS:
            return next((table.conventions() for table in self.tables(file)), Conventions())
        return Conventions(misreads_utf8=plain_encoding(file, self.data.encoding) == "utf-8")

    def tables(self, file: StoragePath) -> Iterator[Table]:
        return read_pieces([file], self.location, self.data, [self.column], self.trained)

    def pieces(self) -> Iterator[Piece]:
        """Yield the pieces of every document. An empty document gives one empty piece."""
        for file in self.files:
            if file.extension in TABLE_EXTENSIONS:
                for table in self.tables(file):
                    yield from _rows(table, self.column)
            else:
                line = 1
                for before, text in _cut(_blocks(file, self._encoding_of(file))):
                    yield Piece(text, partial(_line_error, file.path, line, text), before)
                    line += text.count("\n")

    def _encoding_of(self, file: StoragePath) -> str:
        """`data.encoding` describes the training files. A later one may plainly have another."""
        plain = self.trained and plain_encoding(file, self.data.encoding)
        is_garbled_alike = plain == "utf-8" and self.trained and self.trained.misreads_utf8
        return plain if plain and not is_garbled_alike else self.data.encoding


def in_batches(pieces: Iterable[Piece], length: int, overhead: int) -> Iterator[list[Piece]]:
    """Group pieces into lists of about `length` characters. Each piece counts for `overhead` more than it has."""
    batch, total = [], 0
    for piece in pieces:
        batch.append(piece)
        if (total := total + len(piece.text) + overhead) >= length:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _blocks(file: StoragePath, encoding: str) -> Iterator[str]:
    """Yield a text file in blocks of exactly `_PIECE_LENGTH` characters, and then the rest."""
    advice = "Save it as UTF-8, or set data.encoding, such as to cp1252 or utf-16. Token files must end in .bin."
    rest, is_first = "", True
    for text, is_last in decode(file, encoding, _PIECE_LENGTH, advice, translate_newlines=True, needs_bom=True):
        rest += text
        while len(rest) >= _PIECE_LENGTH or (rest and is_last):
            block, rest = rest[:_PIECE_LENGTH], rest[_PIECE_LENGTH:]
            if is_first and block.count("\0") > len(block) // 8:  # UTF-16 and token ids can pass for UTF-8
                raise InputError(f"{file.path} is full of zero bytes, so it is not {encoding.upper()} text. {advice}")
            is_first = False
            yield block


def _rows(table: Table, column: str) -> Iterator[Piece]:
    if not matching(column, table.names):
        has = ", ".join(map(repr, table.names[:8]))
        problem = f"{table.paths[0]} has no column {column!r}. It has {has}."
        raise InputError(f"{problem} Name one in {_TEXT_KEY}.", key=_TEXT_KEY)
    name = table.find(column, _TEXT_KEY)
    for row, value in enumerate(table.values(name)):
        error = partial(_row_error, table, name, row)
        if not isinstance(value, str | None):
            raise error(0, f"{repr(value)[:40]} is not text. Name a column of text in {_TEXT_KEY}.")
        whole = value or ""
        for before, text in _cut(whole[at : at + _PIECE_LENGTH] for at in range(0, len(whole), _PIECE_LENGTH)):
            yield Piece(text, error, before)


def _cut(blocks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Move each cut back to the end of a word, which tokens do not span. Yield each text after its lead-in."""
    before = text = ""
    for block in blocks:
        if text:
            end = next((word.end() for pattern in _LAST_WORD_ENDS if (word := pattern.match(text))), len(text))
            yield before, text[:end]
            before, text = text[:end][-_LEAD_LENGTH:], text[end:]
        text += block
    yield before, text


def _line_error(path: str, first_line: int, text: str, at: int, problem: str) -> InputError:
    line = first_line + text.count("\n", 0, at)
    return InputError(f"{path}:{line}: {problem}")


def _row_error(table: Table, name: str, row: int, _: int, problem: str) -> InputError:
    return table.error(name, row, problem)

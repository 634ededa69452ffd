"""Text to ids and back: by character, by byte, or with a Hugging Face tokenizer.

The documents in text files and tables, as pieces small enough to tokenize.
"""

import codecs
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.data import DataConfig
from orchestrator.data.files import JSON, PARQUET, reading
from orchestrator.data.tables import Table, read_pieces
from orchestrator.data.tables.sheet import matching
from orchestrator.errors import InputError
from orchestrator.installation import require
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.language_model.spec import BYTES, CHARACTERS
from orchestrator.tasks.language_model.state import Vocabulary
from orchestrator.tasks.pretrained import as_files, fetching, import_transformers

TABLES = (*JSON, *PARQUET, ".csv", ".tsv")
_KEY = "task.options.text"

# These decide where text is cut, and so in rare cases the tokens: they can never change.
_PIECE_LENGTH = 1 << 16
_LEAD_LENGTH = 64
_LAST_WORD_ENDS = (re.compile(r".*[^\W_](?= )", re.DOTALL), re.compile(r".*[^\W_](?=[\n,.\uff0c。、])", re.DOTALL))

_BAD_BYTES = "\ud800"  # which no decoder gives

Ids = NDArray[np.integer[Any]]

KEY = "task.options.tokenizer"
END_OF_TEXT = "<|endoftext|>"
_BYTES_END = 256
BYTE_VOCABULARY = Vocabulary(tokenizer=BYTES, size=_BYTES_END + 1, end_of_text=_BYTES_END)


codecs.register_error("orchestrator.mark", lambda error: (_BAD_BYTES, error.end))


@dataclass(slots=True)
class Piece:
    text: str
    error: Callable[[int, str], InputError]
    """Puts the place of a character of `text` before a problem."""
    before: str = ""
    """The end of the piece before it. Empty where a document starts."""


@dataclass(frozen=True)
class Texts:
    """A text file is one document, and so is a table's row."""

    files: list[StoragePath]
    location: str
    data: DataConfig
    column: str

    def pieces(self) -> Iterator[Piece]:
        """An empty document gives one empty piece."""
        for file in self.files:
            if file.extension in TABLES:
                for table in read_pieces([file], self.location, self.data, [self.column]):
                    yield from _rows(table, self.column)
            else:
                line = 1
                for before, text in _cut(_blocks(file, self.data.encoding)):
                    yield Piece(text, partial(_line_error, file, line, text), before)
                    line += text.count("\n")


def _rows(table: Table, column: str) -> Iterator[Piece]:
    if not matching(column, table.names):
        has = ", ".join(map(repr, table.names[:8]))
        raise InputError(f"{table.paths[0]} has no column {column!r}. It has {has}. Name one in {_KEY}.", key=_KEY)
    name = table.find(column, _KEY)
    for row, value in enumerate(table.values(name)):
        error = partial(_row_error, table, name, row)
        if not isinstance(value, str | None):
            raise error(0, f"{repr(value)[:40]} is not text. Name a column of text in {_KEY}.")
        whole = value or ""
        for before, text in _cut(whole[at : at + _PIECE_LENGTH] for at in range(0, len(whole), _PIECE_LENGTH)):
            yield Piece(text, error, before)


def _cut(blocks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Move each cut back to the end of a word, which tokens do not span. Give each text with what leads up to it."""
    before = text = ""
    for block in blocks:
        if text:
            end = next((word.end() for pattern in _LAST_WORD_ENDS if (word := pattern.match(text))), len(text))
            yield before, text[:end]
            before, text = text[:end][-_LEAD_LENGTH:], text[end:]
        text += block
    yield before, text


def _blocks(file: StoragePath, encoding: str) -> Iterator[str]:
    advice = "Save it as UTF-8, or set data.encoding, such as to cp1252 or utf-16. Token files must end in .bin."
    with reading(file.path), file.filesystem.open_input_stream(file.path, file.codec) as stream:
        reader, line = io.TextIOWrapper(stream, encoding, "orchestrator.mark"), 1
        block = (reader.read(1).removeprefix("\N{BYTE ORDER MARK}") or reader.read(1)) + reader.read(_PIECE_LENGTH - 1)
        if block.count("\0") > len(block) // 8:  # UTF-16 and token ids can pass for UTF-8
            raise InputError(f"{file} is full of zero bytes, so it is not {encoding.upper()} text. {advice}")
        while block:
            if (at := block.find(_BAD_BYTES)) >= 0:
                raise _line_error(file, line, block, at, f"this is not {encoding.upper()} text. {advice}")
            yield block
            block, line = reader.read(_PIECE_LENGTH), line + block.count("\n")


def _line_error(file: StoragePath, first_line: int, text: str, at: int, problem: str) -> InputError:
    line = first_line + text.count("\n", 0, at)
    return InputError(f"{file}:{line}: {problem}")


def _row_error(table: Table, name: str, row: int, _: int, problem: str) -> InputError:
    return table.error(name, row, problem)


class Tokenizer(Protocol):
    def encode(self, pieces: Sequence[Piece]) -> list[Ids]: ...

    def decode(self, ids: list[int]) -> str: ...


def tokenizer_of(vocabulary: Vocabulary, purpose: str) -> Tokenizer:
    if vocabulary.tokenizer is None:
        raise InputError(f"{purpose} needs a tokenizer, and a model with task.options.vocabulary_size has none.")
    if vocabulary.tokenizer == CHARACTERS:
        return _Characters(vocabulary.characters)
    if vocabulary.tokenizer == BYTES:
        return _Bytes()
    return _Pretrained((vocabulary.files or fetch_vocabulary(vocabulary.tokenizer).files)["tokenizer.json"])


def fetch_vocabulary(name: str) -> Vocabulary:
    transformers = import_transformers(f"The tokenizer {name}", KEY)
    with fetching(name, KEY):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    files, ids = as_files(tokenizer), set(tokenizer.get_vocab().values())
    # For a model's folder without a tokenizer, transformers makes one of special tokens alone.
    if "tokenizer.json" not in files or ids <= set(tokenizer.all_special_ids):
        raise InputError(f"{KEY}: {name} has no tokenizer.json, nor files that convert to one.", key=KEY)
    return Vocabulary(tokenizer=name, size=max(ids) + 1, end_of_text=tokenizer.eos_token_id, files=files)


def code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class _Characters:
    def __init__(self, characters: str) -> None:
        self._characters = characters
        self._ids = np.full(sys.maxunicode + 1, -1, np.int32)
        self._ids[code_points(characters)] = np.arange(len(characters))

    def encode(self, pieces: Sequence[Piece]) -> list[Ids]:
        return [self._encode(piece) for piece in pieces]

    def _encode(self, piece: Piece) -> Ids:
        ids = self._ids[code_points(piece.text)]
        if ids[at := int(ids.argmin())] < 0:
            raise piece.error(
                at,
                f"{piece.text[at]!r} (U+{ord(piece.text[at]):04X}) is not among the {len(self._characters):,} "
                "characters that the model was trained on. Replace it, or train a model with the byte tokenizer.",
            )
        return ids

    def decode(self, ids: list[int]) -> str:
        return "".join(self._characters[token] for token in ids)


class _Bytes:
    _MARK = 0xFF  # UTF-8 never uses this byte

    def encode(self, pieces: Sequence[Piece]) -> list[Ids]:
        return [self._encode(piece.text) for piece in pieces]

    def _encode(self, text: str) -> Ids:
        marked = text.encode(errors="replace").replace(END_OF_TEXT.encode(), bytes([self._MARK]))
        ids = np.frombuffer(marked, np.uint8).astype(np.uint16)
        ids[ids == self._MARK] = _BYTES_END
        return ids

    def decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token != _BYTES_END).decode(errors="replace")


class _Pretrained:
    def __init__(self, definition: str) -> None:
        require("This run's tokenizer", "tokenizers", key=KEY)
        import tokenizers

        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_truncation()
        self._backend.no_padding()

    def encode(self, pieces: Sequence[Piece]) -> list[Ids]:
        try:
            encoded = self._ids([piece.before + piece.text for piece in pieces])
        except Exception as error:  # the library has no narrower class
            if len(pieces) > 1:
                return [self.encode([piece])[0] for piece in pieces]
            raise pieces[0].error(0, f"the tokenizer cannot encode the text that starts here ({error}).") from None
        return [np.array(self._own(piece, ids), np.uint32) for piece, ids in zip(pieces, encoded, strict=True)]

    def _own(self, piece: Piece, ids: list[int]) -> list[int]:
        """Many tokenizers mark the start of a text, so a later piece is encoded behind the end of the one before."""
        if not piece.before:
            return ids
        (lead,) = self._ids([piece.before])
        return ids[len(lead) :] if ids[: len(lead)] == lead else self._ids([piece.text])[0]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

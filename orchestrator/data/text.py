"""Decoding a text file of any size, piece by piece. An encoding is never guessed: it is set, or plain to see."""

import codecs
import io
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from orchestrator.data.compression import open_data
from orchestrator.data.files import reading
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath

MAX_ROW_BYTES = 1 << 27  # without a limit, one stray quote would pull the rest of a file into memory

_HEAD_BYTES = 1 << 23
_UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_TABLE_ADVICE = "Save it as UTF-8, or set data.encoding: Excel writes cp1252, and some programs write utf-16."

# A bad byte ends the text with a lone surrogate. An exception would lose the text before it, whose lines are needed.
_BAD_BYTE, _MARK_BAD_BYTE = "\ud800", "orchestrator.mark"
codecs.register_error(_MARK_BAD_BYTE, lambda error: (_BAD_BYTE, len(error.object)))


def decode(
    file: StoragePath, encoding: str, size: int, advice: str, *, translate_newlines: bool, needs_bom: bool
) -> Iterator[tuple[str, bool]]:
    """Yield the text of each `size` bytes of a file, and whether it is the last. A byte order mark is left out.

    A CRLF is never split. `advice` ends the message about a bad byte. Unless `needs_bom`, UTF-16 without a byte order
    mark is little-endian.
    """
    line, is_start = 1, True
    with reading(file.path), open_data(file) as stream:
        following = stream.read(size)
        encoding = marked_encoding(following, encoding)
        of_bytes = codecs.getincrementaldecoder(encoding)(_MARK_BAD_BYTE)
        decoder = io.IncrementalNewlineDecoder(of_bytes, translate_newlines)
        if not needs_bom and codecs.lookup(encoding).name == "utf-16" and not following.startswith(_UTF16_BOMS):
            decoder.decode(codecs.BOM_UTF16_LE)
        while raw := following:
            following = stream.read(size)
            text = decoder.decode(raw, final=not following)
            if is_start and text:
                text, is_start = text.removeprefix("\N{BYTE ORDER MARK}"), False
            good, bad, _ = text.partition(_BAD_BYTE)
            line += _line_ends(good.encode(errors="replace"))
            if bad:
                raise InputError(f"{file.path}:{line}: this is not {encoding.upper()} text. {advice}")
            yield text, not following


def marked_encoding(head: bytes, encoding: str) -> str:
    """UTF-16 for a file that starts with its byte order mark, or else `encoding`."""
    is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    return "utf-16" if head.startswith(_UTF16_BOMS) and not is_wide else encoding


def plain_encoding(file: StoragePath, encoding: str) -> str | None:
    """The encoding that a file's start shows, if it is not `encoding`: UTF-16 by its byte order mark, or UTF-8.

    Text in another encoding is next to never valid UTF-8, unless it is all ASCII.
    """
    name = codecs.lookup(encoding).name
    is_utf8, is_wide = name.startswith("utf-8"), name.startswith(("utf-16", "utf-32"))
    with reading(file.path), open_data(file) as stream:
        head = stream.read(len(codecs.BOM_UTF16) if is_utf8 else _HEAD_BYTES)
    if head.startswith(_UTF16_BOMS):
        return None if is_wide else "utf-16"
    # Between its cells and lines, a table in UTF-16 has zero bytes.
    if is_utf8 or b"\0" in head or (head.isascii() and not is_wide):
        return None
    return None if _BAD_BYTE in codecs.getincrementaldecoder("utf-8")(_MARK_BAD_BYTE).decode(head) else "utf-8"


class TextBlock(NamedTuple):
    """Whole lines of a file, in UTF-8."""

    line: int
    """The number of its first line, from 1."""
    content: bytes

    def after(self, size: int) -> "TextBlock":
        """The block without its first `size` bytes."""
        return TextBlock(self.line + _line_ends(self.content[:size]), self.content[size:])

    def below(self, line: int) -> "TextBlock":
        lines = io.TextIOWrapper(io.BytesIO(self.content), encoding="utf-8", newline="")
        return self.after(sum(len(above.encode()) for above in islice(lines, max(line + 1 - self.line, 0))))

    def joined(self, following: "TextBlock") -> "TextBlock":
        return TextBlock(self.line, self.content + following.content)


def read_blocks(file: StoragePath, encoding: str, size: int) -> Iterator[TextBlock]:
    """Read a table's file as the lines that end in each `size` bytes, with their line endings as written."""
    rest = TextBlock(1, b"")
    for text, is_last in decode(file, encoding, size, _TABLE_ADVICE, translate_newlines=False, needs_bom=False):
        block = TextBlock(rest.line, rest.content + text.encode())
        if (zero := block.content.find(b"\0")) >= 0:
            problem = f"this has a zero byte, so it is not {encoding.upper()} text"
            raise InputError(f"{file.path}:{block.after(zero).line}: {problem}. {_TABLE_ADVICE}")
        end = len(block.content) if is_last else max(block.content.rfind(b"\n"), block.content.rfind(b"\r")) + 1
        if end:
            yield TextBlock(block.line, block.content[:end])
        rest = block.after(end)
        if len(rest.content) > MAX_ROW_BYTES:
            problem = f"this line is longer than {MAX_ROW_BYTES >> 20} MB"
            raise InputError(f"{file.path}:{rest.line}: {problem}. Write a row a line.")


def _line_ends(content: bytes) -> int:
    lone_returns = content.count(b"\r") - content.count(b"\r\n") if b"\r" in content else 0
    return content.count(b"\n") + lone_returns

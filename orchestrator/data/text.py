"""A text file of any size, as blocks of whole lines in UTF-8."""

import codecs
import io
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from orchestrator.data.files import reading
from orchestrator.data.tables import sheet
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath

LONGEST_ROW = 1 << 27  # in bytes; without a limit, one stray quote would pull the rest of a file into memory

_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_ADVICE = 'Save it as UTF-8, or set data.encoding: Excel writes cp1252, or utf-16 for "Unicode Text".'


class Block(NamedTuple):
    line: int
    """The number of its first line, from 1."""
    content: bytes

    def after(self, size: int) -> "Block":
        """What is left without the first `size` bytes, which are whole lines."""
        return Block(self.line + _line_ends(self.content[:size]), self.content[size:])

    def below(self, line: int) -> "Block":
        lines = io.TextIOWrapper(io.BytesIO(self.content), encoding="utf-8", newline="")
        return self.after(sum(len(above.encode()) for above in islice(lines, max(line + 1 - self.line, 0))))

    def joined(self, following: "Block") -> "Block":
        return Block(self.line, self.content + following.content)


def read_blocks(file: StoragePath, encoding: str) -> Iterator[Block]:
    decoder, rest = codecs.getincrementaldecoder(encoding)(), Block(1, b"")
    for number, (raw, is_last) in enumerate(_raw_blocks(file)):
        if not number and codecs.lookup(encoding).name == "utf-16" and not raw.startswith(_MARKS):
            raw = codecs.BOM_UTF16_LE + raw  # as `bytes.decode` takes it; a decoder would refuse it
        try:
            text = decoder.decode(raw, is_last)
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            line = rest.line + _line_ends(rest.content + before)
            raise InputError(f"{file}:{line}: this is not {encoding.upper()} text. {_ADVICE}") from None
        if "\0" in text:
            line = rest.line + _line_ends(rest.content + text.partition("\0")[0].encode())
            raise InputError(f"{file}:{line}: this has a zero byte, so it is not {encoding.upper()} text. {_ADVICE}")
        if rest == (1, b""):
            text = text.removeprefix("\N{BYTE ORDER MARK}")
        block = Block(rest.line, rest.content + text.encode())
        # A last \r may be the first half of \r\n.
        end = len(block.content) if is_last else max(block.content.rfind(b"\n"), block.content.rfind(b"\r", 0, -1)) + 1
        if end:
            yield Block(block.line, block.content[:end])
        rest = block.after(end)
        if len(rest.content) > LONGEST_ROW:
            raise InputError(
                f"{file}:{rest.line}: this line is longer than {LONGEST_ROW >> 20} MB. Write a row a line."
            )


def _raw_blocks(file: StoragePath) -> Iterator[tuple[bytes, bool]]:
    """Each stretch of bytes, and whether it is the last."""
    with reading(file.path), file.filesystem.open_input_stream(file.path, file.codec) as stream:
        following = stream.read(sheet.SHEET_BYTES)
        while raw := following:
            following = stream.read(sheet.SHEET_BYTES)
            yield raw, not following


def _line_ends(content: bytes) -> int:
    lone_returns = content.count(b"\r") - content.count(b"\r\n") if b"\r" in content else 0
    return content.count(b"\n") + lone_returns

"""Raw text for pre-training: documents of any length, joined and cut into windows."""

import hashlib
import re
from collections.abc import Sequence

from orchestrator.config.data import DataConfig
from orchestrator.data.files import stored_size
from orchestrator.data.tables.reader import estimate_text_bytes
from orchestrator.data.text import decode
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.huggingface.data import TableSource
from orchestrator.tasks.huggingface.encoding import EncodedRow, Encoder
from orchestrator.tasks.huggingface.forms import KNOWN_FORMS, has_columns
from orchestrator.tasks.huggingface.messages import parsed
from orchestrator.tasks.huggingface.rows import RowStats, RowWriter
from orchestrator.tasks.language_model.documents import TABLE_EXTENSIONS, Documents, in_batches

_TEXT_FILES = (".txt", ".text", ".md")
_HEAD_BYTES, _HEADER_LINES = 1 << 16, 10
_BATCH_LENGTH = 1 << 18  # characters; a tokenizer needs about 100 bytes for each
_SAMPLE_BYTES = 1 << 21


def are_text_files(files: Sequence[StoragePath]) -> bool:
    return all(file.extension in _TEXT_FILES for file in files)


def starts_like_a_table(file: StoragePath, data: DataConfig, named: Sequence[str]) -> bool:
    """Whether a text file has a header with the `named` columns, or those of a known form.

    Below a title, one name is not enough, since prose may have that word.
    """
    is_described = data.header_line != "auto" or bool(data.columns)
    if is_described or file.extension == ".md":
        return is_described
    advice = "Save it as UTF-8, or set data.encoding, such as to cp1252 or utf-16."
    head, _ = next(
        decode(file, data.encoding, _HEAD_BYTES, advice, translate_newlines=True, needs_bom=False), ("", True)
    )
    lines = list(filter(str.strip, head.splitlines()))[:_HEADER_LINES]
    if lines and isinstance(parsed(lines[0]), dict):
        raise InputError(f"{file.path} looks like JSON Lines. Rename it to .jsonl, or set task.options.concatenate.")
    rows = [[cell.strip(' "') for cell in re.split(r"[,;\t|]", line)] for line in lines]
    headers = [*(form.names for form in KNOWN_FORMS), *filter(None, [named])]
    return any(
        has_columns(cells, header)
        for number, cells in enumerate(rows)
        for header in headers
        if len(header) > 1 or not number
    )


class DocumentSource(TableSource):
    """The documents at one location: each text file, and each row of a table. Its rows are windows of their tokens."""

    def write(self, writer: RowWriter, encoder: Encoder, *, is_sample: bool) -> bool:
        summary, size, digest = writer.summary, encoder.settings.max_length, hashlib.blake2b(digest_size=16)
        documents = Documents(self.files, self.location, self._data, encoder.columns.inputs[0], self._trained)
        tokens: list[int] = []
        end, is_whole = [encoder.tokenizer.eos_token_id], True
        for pieces in in_batches(documents.pieces(), _BATCH_LENGTH, overhead=1):
            if is_sample and summary.text_bytes >= _SAMPLE_BYTES:
                is_whole = False
                break
            encoded = encoder.continuations([(piece.before, piece.text) for piece in pieces])
            for piece, own in zip(pieces, encoded, strict=True):
                if own and not piece.before:
                    tokens += _closing(tokens, end) + encoder.opening
                tokens += own
                summary.documents += not piece.before
                summary.text_bytes += len(text := piece.text.encode())
                digest.update(text if piece.before else b"\0" + text)
            # The last token stays, by which the next document sees whether this one has been ended.
            done = max(len(tokens) - 1, 0) // size * size
            _add_windows(writer, tokens[:done], size)
            del tokens[:done]
        _add_windows(writer, tokens + _closing(tokens, end), size)
        if not summary.rows:
            raise InputError(f"{self.location} has no text.")
        summary.checksum = digest.hexdigest()
        return is_whole

    def _estimate_rows(self, sampled: RowStats) -> int:
        if self.files[0].extension in TABLE_EXTENSIONS:
            return round(sampled.rows * super()._estimate_rows(sampled) / sampled.documents)
        first, sizes = self.files[0], list(map(stored_size, self.files))
        text_bytes = sum(sizes) * (estimate_text_bytes(first, self._data.encoding) / sizes[0] if sizes[0] else 1)
        return round(sampled.rows * text_bytes / sampled.text_bytes)


def _closing(tokens: list[int], end: list[int]) -> list[int]:
    return end if tokens and tokens[-1:] != end else []


def _add_windows(writer: RowWriter, tokens: list[int], size: int) -> None:
    for start in range(0, len(tokens) - 1, size):  # a last token alone has nothing to be predicted from
        window = tokens[start : start + size]
        writer.add(EncodedRow(window, [0] + [1] * (len(window) - 1)))

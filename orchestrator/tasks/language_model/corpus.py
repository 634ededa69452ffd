"""The files at a location as one stream of tokens, and the splits within it.

The length of a corpus in tokens, from the start of a few of its files.

Tokenizing a corpus once, on all cores, into the cache.
"""

import hashlib
import json
import math
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.data import DataConfig
from orchestrator.data.cache import CacheEntry, Progress, fingerprint
from orchestrator.data.files import PARQUET, find_files, stored_size
from orchestrator.data.tables import read_pieces
from orchestrator.data.tables.reader import estimate_rows, estimate_text_bytes
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.language_model.state import Vocabulary
from orchestrator.tasks.language_model.token_files import Shard, Shards, Stream, narrowest_width, open_token_files
from orchestrator.tasks.language_model.tokenizers import TABLES, Ids, Piece, Texts, Tokenizer, code_points, tokenizer_of

_LAYOUT_VERSION, _DELIMITED_LAYOUT_VERSION = 1, 2  # apart, since tokenizing a corpus again may take hours
_BATCH_LENGTH = 1 << 17  # characters; a Hugging Face tokenizer needs about 100 bytes for each

_FILES = 4
_CHARACTERS = 1 << 21  # over all sampled files

_IN_FOLDERS = (".txt", ".jsonl", ".ndjson", *PARQUET, ".bin")


def tokens_entry(texts: Texts, vocabulary: Vocabulary) -> CacheEntry:
    # Not by the name of a Hugging Face tokenizer: a folder may be moved, or its contents replaced.
    identity = vocabulary.files.get("tokenizer.json") or [vocabulary.tokenizer, vocabulary.characters]
    return _entry(texts, "tokens", [identity, vocabulary.end_of_text])


def tokenized(texts: Texts, vocabulary: Vocabulary) -> Stream:
    folder = tokens_entry(texts, vocabulary).built(partial(_write_tokens, texts, vocabulary))
    facts = json.loads((folder / "facts.json").read_text())
    shard = Shard(str(folder / "tokens.bin"), 0, narrowest_width(vocabulary.size), facts["tokens"])
    if Path(shard.path).stat().st_size != shard.length * shard.width:
        raise InputError(f"{shard.path} is damaged. Delete its folder, and it will be made again.")
    source = f"{facts['documents']:,} document(s), tokenized into the cache"
    skipped = [f"{facts['empty']:,} row(s) or file(s) in {texts.location} have no text, and are left out."]
    read = Shards([shard], vocabulary.size).read
    return Stream(shard.length, read, source, facts["checksum"], skipped if facts["empty"] else [])


def characters_in(texts: Texts) -> str:
    def write(folder: Path) -> None:
        (folder / "characters.json").write_text(json.dumps(characters_of(_reported(texts, "Reading"))))

    return str(json.loads((_entry(texts, "characters", None).built(write) / "characters.json").read_text()))


def characters_of(pieces: Iterable[Piece]) -> str:
    is_used = np.zeros(sys.maxunicode + 1, bool)
    for batch in _batches(separated(pieces, None)):
        is_used[code_points("".join(piece.text for piece in batch))] = True
    return "".join(map(chr, np.flatnonzero(is_used)))


def separated(pieces: Iterable[Piece], end_of_text: int | None) -> Iterator[Piece]:
    """Drop empty documents. Without an end-of-text token, start each of the others on a new line."""
    last = None
    for piece in pieces:
        if piece.text:
            if end_of_text is None and last and not piece.before and not last.text.endswith("\n"):
                yield Piece("\n", last.error, last.text[-1])
            yield (last := piece)


def encoded(pieces: Iterable[Piece], vocabulary: Vocabulary) -> Iterator[Ids]:
    """The ids in order, with the end-of-text token between documents."""
    encode = partial(_encode_batch, tokenizer_of(vocabulary, "Reading text"), vocabulary)
    for number, ids in enumerate(_in_parallel(encode, _batches(separated(pieces, vocabulary.end_of_text)))):
        yield ids[1:] if number == 0 and vocabulary.end_of_text is not None else ids


def _encode_batch(tokenizer: Tokenizer, vocabulary: Vocabulary, batch: list[Piece]) -> Ids:
    parts: list[Any] = []
    for piece, ids in zip(batch, tokenizer.encode(batch), strict=True):
        parts += [ids] if piece.before or vocabulary.end_of_text is None else [[vocabulary.end_of_text], ids]
    joined: Ids = np.concatenate(parts, dtype=f"<u{narrowest_width(vocabulary.size)}", casting="unsafe")
    return joined


def _in_parallel(encode: Callable[[list[Piece]], Ids], batches: Iterable[list[Piece]]) -> Iterator[Ids]:
    """Threads will do, as the tokenizers release the interpreter. `Executor.map` would read the whole corpus first."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    waiting: deque[Future[Ids]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for batch in batches:
            waiting.append(pool.submit(encode, batch))
            if len(waiting) > 2 * cores:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, length = [], 0
    for piece in pieces:
        batch.append(piece)
        if (length := length + len(piece.text) + 16) >= _BATCH_LENGTH:  # the shortest row takes memory too
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


def _write_tokens(texts: Texts, vocabulary: Vocabulary, folder: Path) -> None:
    counts, digest = Counter(tokens=0, documents=0, empty=0), hashlib.blake2b(digest_size=16)

    def counted() -> Iterator[Piece]:
        for piece in _reported(texts, "Tokenizing"):
            counts["documents" if piece.text else "empty"] += not piece.before
            yield piece

    with (folder / "tokens.bin").open("wb") as file:
        for ids in encoded(counted(), vocabulary):
            file.write(ids.data)
            digest.update(ids.data)
            counts["tokens"] += len(ids)
    (folder / "facts.json").write_text(json.dumps({**counts, "checksum": digest.hexdigest()}))


def _reported(texts: Texts, doing: str) -> Iterator[Piece]:
    progress = Progress(f"{doing} {texts.location}", "characters")
    for piece in texts.pieces():
        progress.advance(len(piece.text))
        yield piece


def _entry(texts: Texts, kind: str, tokenizer: Any) -> CacheEntry:
    data = texts.data
    settings = [texts.column, data.encoding, data.delimiter, data.header_line]
    is_delimited = any(file.extension in (".csv", ".tsv") for file in texts.files)
    version = _DELIMITED_LAYOUT_VERSION if is_delimited else _LAYOUT_VERSION
    return CacheEntry(data, kind, [version, fingerprint(texts.files), settings, tokenizer])


class Sample:
    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        self._sizes = {file.path: stored_size(file) for file in texts.files}
        # By size, so that a few small files do not speak for the big ones.
        files = sorted(texts.files, key=lambda file: -self._sizes[file.path])
        chosen = files[:: -(-len(files) // _FILES)]
        self._heads = [(file, *self._head(file, _CHARACTERS // len(chosen))) for file in chosen]

    def pieces(self) -> Iterator[Piece]:
        return (piece for _, pieces, _ in self._heads for piece in pieces)

    def stream(self, vocabulary: Vocabulary) -> Stream:
        if len(self._heads) == len(self._sizes) and all(is_whole for _, _, is_whole in self._heads):
            return Stream.imagined(sum(map(len, encoded(self.pieces(), vocabulary))), "counted exactly")
        tokens = sum(
            sum(map(len, encoded(pieces, vocabulary))) * (1 if is_whole else self._times_longer(file, pieces))
            for file, pieces, is_whole in self._heads
        )
        scale = sum(self._sizes.values()) / max(sum(self._sizes[file.path] for file, _, _ in self._heads), 1)
        return Stream.imagined(round(tokens * scale), "estimated from a sample; run tokenizes it all first")

    def _head(self, file: StoragePath, length: int) -> tuple[list[Piece], bool]:
        """The first pieces, and whether they are all."""
        pieces: list[Piece] = []
        for piece in replace(self._texts, files=[file]).pieces():
            if length <= 0:
                return pieces, False
            pieces.append(piece)
            length -= len(piece.text) + 1
        return pieces, True

    def _times_longer(self, file: StoragePath, pieces: list[Piece]) -> float:
        texts, encoding = self._texts, self._texts.data.encoding
        if file.extension in TABLES:
            first = next(read_pieces([file], texts.location, texts.data, [texts.column]))
            return estimate_rows(file, first, encoding) / sum(not piece.before for piece in pieces)
        return estimate_text_bytes(file, encoding) / sum(len(piece.text.encode()) for piece in pieces)


class Corpus:
    def __init__(self, location: str, data: DataConfig, column: str, estimate: bool = False) -> None:
        self.files, self._passed_over = find_files(location, _IN_FOLDERS)
        self._texts, self._estimate = Texts(self.files, location, data, column), estimate
        kinds = {file.extension == ".bin": file for file in self.files}
        if len(kinds) > 1:
            raise InputError(
                f"{location} holds both token files ({kinds[True]}) and text ({kinds[False]}), which may be the "
                "same corpus twice. Choose one kind with a glob, such as *.bin."
            )
        self.is_text = False in kinds

    def characters(self) -> str:
        return characters_of(self._sample.pieces()) if self._estimate else characters_in(self._texts)

    def stream(self, vocabulary: Vocabulary) -> Stream:
        if not self.is_text:
            stream = open_token_files(self.files, vocabulary.size)
        elif self._estimate and not tokens_entry(self._texts, vocabulary).exists:
            stream = self._sample.stream(vocabulary)
        else:
            stream = tokenized(self._texts, vocabulary)
        source = f"{len(self.files):,} file(s): {stream.source}"
        if self._passed_over:
            source += f"; {len(self._passed_over):,} other file(s) are not read, such as {self._passed_over[0]}"
        return replace(stream, source=source)

    @cached_property
    def _sample(self) -> Sample:
        return Sample(self._texts)


def source_of(split: str, data: DataConfig) -> str:
    """The split whose files hold this one."""
    return "train" if isinstance(getattr(data, split), float) else split


def span_of(split: str, data: DataConfig, length: int) -> range:
    """Shares come off the end. Test is last, so that it keeps its tokens when the validation share changes."""
    stop = length
    if source_of(split, data) == "train":
        for name in ("test", "validation"):
            if isinstance(share := getattr(data, name), float):
                start = max(stop - math.ceil(Fraction(repr(share)) * length), 0)
                if name == split:
                    return range(start, stop)
                stop = start
    return range(stop)

"""The files at a location as one stream of tokens: tokenized once into the cache, or for a plan only sampled."""

import hashlib
import json
import math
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
from orchestrator.config.schema import Config
from orchestrator.data.cache import CacheEntry, fingerprint
from orchestrator.data.files import COLUMNAR, find_files, stored_size
from orchestrator.data.mixture import sources_of
from orchestrator.data.progress import Progress
from orchestrator.data.splits import key_of
from orchestrator.data.tables import Conventions
from orchestrator.data.tables.reader import estimate_rows, estimate_text_bytes
from orchestrator.errors import InputError
from orchestrator.formatting import counted
from orchestrator.machine import core_count
from orchestrator.maths.batching import ceil_divide
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.language_model.documents import TABLE_EXTENSIONS, Documents, Piece, in_batches
from orchestrator.tasks.language_model.state import Vocabulary
from orchestrator.tasks.language_model.token_files import Shard, Shards, TokenStream, narrowest_width, open_token_files
from orchestrator.tasks.language_model.tokenizers import Ids, Tokenizer, code_points, tokenizer_of

IN_FOLDERS = (".txt", ".jsonl", ".ndjson", *COLUMNAR, ".bin")
_LAYOUT_VERSION, _DELIMITED_LAYOUT_VERSION = 1, 2  # apart, since tokenizing a corpus again may take hours
_BATCH_LENGTH = 1 << 17  # characters; a Hugging Face tokenizer needs about 100 bytes for each
_SAMPLED_FILES = 4
_SAMPLED_CHARACTERS = 1 << 21  # over all sampled files


class Corpus:
    """The text or token files at a location. With `estimate`, text that is not in the cache is only sampled.

    `trained` says how a run's training files are written, and is for its other files.
    """

    def __init__(
        self, location: str, data: DataConfig, column: str, estimate: bool = False, trained: Conventions | None = None
    ) -> None:
        self.files, self._passed_over = find_files(location, IN_FOLDERS)
        self._documents, self._estimate = Documents(self.files, location, data, column, trained), estimate
        kinds = {file.extension == ".bin": file for file in self.files}
        if len(kinds) > 1:
            raise InputError(
                f"{location} holds both token files ({kinds[True].path}) and text ({kinds[False].path}), which may "
                "be the same corpus twice. Choose one kind with a glob, such as *.bin."
            )
        self.is_text = False in kinds

    def conventions(self) -> Conventions:
        return self._documents.conventions() if self.is_text else Conventions()

    def characters(self) -> str:
        return _characters_of(self._sample.pieces()) if self._estimate else _cached_characters(self._documents)

    def stream(self, vocabulary: Vocabulary, usual_width: int | None = None) -> TokenStream:
        if not self.is_text:
            stream = open_token_files(self.files, vocabulary.size, usual_width)
        elif self._estimate and not _tokens_entry(self._documents, vocabulary).exists:
            stream = self._sample.stream(vocabulary)
        else:
            stream = _tokenized(self._documents, vocabulary)
        source = f"{counted(len(self.files), 'file')}: {stream.source}"
        if self._passed_over:
            source += f"; {len(self._passed_over):,} other file(s) are not read, such as {self._passed_over[0].path}"
        return replace(stream, source=source)

    @cached_property
    def _sample(self) -> "_CorpusSample":
        return _CorpusSample(self._documents)


def data_files(config: Config, location: str) -> list[StoragePath]:
    """The files that hosts compare."""
    return Corpus(location, config.data, config.task.options.get("text", "text")).files


def source_of(split: str, data: DataConfig) -> str:
    """The split whose files hold this one."""
    return "train" if isinstance(getattr(data, split), float) else split


def sources_in(split: str, data: DataConfig) -> dict[str | None, str]:
    """The key in `locations_of` of each stream that holds a part of this split, by its name in a mixture."""
    if (owner := source_of(split, data)) == "train" and (sources := sources_of(data)):
        return {name: key_of(name) for name in sources}
    return {None: owner}


def span_of(split: str, data: DataConfig, length: int) -> range:
    """The positions of a split in the stream that holds it. Held-out fractions come off the end."""
    stop = length
    if source_of(split, data) == "train":
        for name in ("test", "validation"):  # test is last, so it keeps its tokens when the other fraction changes
            if isinstance(fraction := getattr(data, name), float):
                start = max(stop - math.ceil(Fraction(repr(fraction)) * length), 0)
                if name == split:
                    return range(start, stop)
                stop = start
    return range(stop)


class _CorpusSample:
    """The start of a few files, from which a corpus's length in tokens is estimated."""

    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._sizes = {file.path: stored_size(file) for file in documents.files}
        # By size, so that a few small files do not speak for the big ones.
        files = sorted(documents.files, key=lambda file: -self._sizes[file.path])
        chosen = files[:: ceil_divide(len(files), _SAMPLED_FILES)]
        self._heads = [(file, *self._head(file, _SAMPLED_CHARACTERS // len(chosen))) for file in chosen]

    def pieces(self) -> Iterator[Piece]:
        return (piece for _, pieces, _ in self._heads for piece in pieces)

    def stream(self, vocabulary: Vocabulary) -> TokenStream:
        if len(self._heads) == len(self._sizes) and all(is_whole for _, _, is_whole in self._heads):
            return TokenStream.placeholder(sum(map(len, _encoded(self.pieces(), vocabulary))), "counted exactly")
        tokens = sum(
            sum(map(len, _encoded(pieces, vocabulary))) * (1 if is_whole else self._times_longer(file, pieces))
            for file, pieces, is_whole in self._heads
        )
        scale = sum(self._sizes.values()) / max(sum(self._sizes[file.path] for file, _, _ in self._heads), 1)
        return TokenStream.placeholder(round(tokens * scale), "estimated from a sample; run tokenizes it all first")

    def _head(self, file: StoragePath, length: int) -> tuple[list[Piece], bool]:
        """A file's first pieces, of about `length` characters in all, and whether they are the whole file."""
        pieces: list[Piece] = []
        for piece in replace(self._documents, files=[file]).pieces():
            if length <= 0:
                return pieces, False
            pieces.append(piece)
            length -= len(piece.text) + 1
        return pieces, True

    def _times_longer(self, file: StoragePath, pieces: list[Piece]) -> float:
        """About how many times longer a file is than these first pieces of it."""
        documents, encoding = self._documents, self._documents.data.encoding
        if file.extension in TABLE_EXTENSIONS:
            first = next(documents.tables(file))
            return estimate_rows(file, first, encoding) / sum(not piece.before for piece in pieces)
        return estimate_text_bytes(file, encoding) / sum(len(piece.text.encode()) for piece in pieces)


def _tokenized(documents: Documents, vocabulary: Vocabulary) -> TokenStream:
    folder = _tokens_entry(documents, vocabulary).ensure_built(partial(_write_tokens, documents, vocabulary))
    facts = json.loads((folder / "facts.json").read_text())
    shard = Shard(str(folder / "tokens.bin"), 0, narrowest_width(vocabulary.size), facts["tokens"])
    if Path(shard.path).stat().st_size != shard.length * shard.width:
        raise InputError(f"{shard.path} is damaged. Delete its folder, and it will be made again.")
    source = f"{counted(facts['documents'], 'document')}, tokenized into the cache"
    skipped = [f"{facts['empty']:,} row(s) or file(s) in {documents.location} have no text, and are left out."]
    read = Shards([shard], vocabulary.size).read
    return TokenStream(shard.length, read, source, facts["checksum"], skipped if facts["empty"] else [])


def _write_tokens(documents: Documents, vocabulary: Vocabulary, folder: Path) -> None:
    counts, digest = Counter(tokens=0, documents=0, empty=0), hashlib.blake2b(digest_size=16)

    def counted() -> Iterator[Piece]:
        for piece in _with_progress(documents, "Tokenizing"):
            counts["documents" if piece.text else "empty"] += not piece.before
            yield piece

    with (folder / "tokens.bin").open("wb") as file:
        for ids in _encoded(counted(), vocabulary):
            file.write(ids.data)
            digest.update(ids.data)
            counts["tokens"] += len(ids)
    (folder / "facts.json").write_text(json.dumps({**counts, "checksum": digest.hexdigest()}))


def _cached_characters(documents: Documents) -> str:
    def write(folder: Path) -> None:
        (folder / "characters.json").write_text(json.dumps(_characters_of(_with_progress(documents, "Reading"))))

    return str(json.loads((_entry(documents, "characters", None).ensure_built(write) / "characters.json").read_text()))


def _characters_of(pieces: Iterable[Piece]) -> str:
    is_used = np.zeros(sys.maxunicode + 1, bool)
    for batch in _batches(_separated(pieces, None)):
        is_used[code_points("".join(piece.text for piece in batch))] = True
    return "".join(map(chr, np.flatnonzero(is_used)))


def _tokens_entry(documents: Documents, vocabulary: Vocabulary) -> CacheEntry:
    # Not by the name of a Hugging Face tokenizer: a folder may be moved, or its contents replaced.
    identity = vocabulary.files.get("tokenizer.json") or [vocabulary.tokenizer, vocabulary.characters]
    return _entry(documents, "tokens", [identity, vocabulary.end_of_text])


def _entry(documents: Documents, kind: str, tokenizer: Any) -> CacheEntry:
    data = documents.data
    settings: list[object] = [documents.column, data.encoding, data.delimiter, data.header_line]
    settings += [data.columns, data.sheet] if data.columns or data.sheet else []
    settings += [documents.trained.model_dump()] if documents.trained else []
    is_delimited = any(file.extension in (".csv", ".tsv") for file in documents.files)
    version = _DELIMITED_LAYOUT_VERSION if is_delimited else _LAYOUT_VERSION
    return CacheEntry(data, kind, [version, fingerprint(documents.files), settings, tokenizer])


def _with_progress(documents: Documents, doing: str) -> Iterator[Piece]:
    progress = Progress(f"{doing} {documents.location}", "characters")
    for piece in documents.pieces():
        progress.advance(len(piece.text))
        yield piece


def _encoded(pieces: Iterable[Piece], vocabulary: Vocabulary) -> Iterator[Ids]:
    """The ids in order, with the end-of-text token between documents."""
    encode = partial(_encode_batch, tokenizer_of(vocabulary, "Reading text"), vocabulary)
    for number, ids in enumerate(_in_parallel(encode, _batches(_separated(pieces, vocabulary.end_of_text)))):
        yield ids[1:] if number == 0 and vocabulary.end_of_text is not None else ids


def _separated(pieces: Iterable[Piece], end_of_text: int | None) -> Iterator[Piece]:
    """Drop empty documents. Without an end-of-text token, start each of the others on a new line."""
    last = None
    for piece in pieces:
        if piece.text:
            if end_of_text is None and last and not piece.before and not last.text.endswith("\n"):
                yield Piece("\n", last.error, last.text[-1])
            yield (last := piece)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    return in_batches(pieces, _BATCH_LENGTH, overhead=16)  # the shortest row takes memory too


def _encode_batch(tokenizer: Tokenizer, vocabulary: Vocabulary, batch: list[Piece]) -> Ids:
    parts: list[Any] = []
    for piece, ids in zip(batch, tokenizer.encode(batch), strict=True):
        parts += [ids] if piece.before or vocabulary.end_of_text is None else [[vocabulary.end_of_text], ids]
    joined: Ids = np.concatenate(parts, dtype=f"<u{narrowest_width(vocabulary.size)}", casting="unsafe")
    return joined


def _in_parallel(encode: Callable[[list[Piece]], Ids], batches: Iterable[list[Piece]]) -> Iterator[Ids]:
    # Threads will do, as the tokenizers release the GIL. `Executor.map` would read the whole corpus first.
    cores = core_count()
    waiting: deque[Future[Ids]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for batch in batches:
            waiting.append(pool.submit(encode, batch))
            if len(waiting) > 2 * cores:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)

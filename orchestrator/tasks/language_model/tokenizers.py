"""Text to ids and back: by character, by byte, or with a Hugging Face tokenizer."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError
from orchestrator.installation import require
from orchestrator.tasks.language_model.documents import Piece
from orchestrator.tasks.language_model.spec import BYTES, CHARACTERS
from orchestrator.tasks.language_model.state import Vocabulary
from orchestrator.tasks.pretrained import as_files, fetching, import_transformers

Ids = NDArray[np.integer[Any]]

TOKENIZER_KEY = "task.options.tokenizer"
END_OF_TEXT = "<|endoftext|>"
_BYTES_END = 256
BYTE_VOCABULARY = Vocabulary(tokenizer=BYTES, size=_BYTES_END + 1, end_of_text=_BYTES_END)


class Tokenizer(Protocol):
    """Turns pieces of text into ids, and ids into text."""

    def encode(self, pieces: Sequence[Piece]) -> list[Ids]: ...

    def decode(self, ids: list[int]) -> str: ...


def tokenizer_of(vocabulary: Vocabulary, purpose: str) -> Tokenizer:
    """The vocabulary's tokenizer. `purpose` starts the message if it has none."""
    if vocabulary.tokenizer is None:
        raise InputError(f"{purpose} needs a tokenizer, and a model with task.options.vocabulary_size has none.")
    if vocabulary.tokenizer == CHARACTERS:
        return _Characters(vocabulary.characters)
    if vocabulary.tokenizer == BYTES:
        return _Bytes()
    return _Pretrained((vocabulary.files or fetch_vocabulary(vocabulary.tokenizer).files)["tokenizer.json"])


def fetch_vocabulary(name: str) -> Vocabulary:
    transformers = import_transformers(f"The tokenizer {name}", TOKENIZER_KEY)
    with fetching(name, TOKENIZER_KEY):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    files, ids = as_files(tokenizer), set(tokenizer.get_vocab().values())
    # For a model's folder without a tokenizer, transformers makes one of special tokens alone.
    if "tokenizer.json" not in files or ids <= set(tokenizer.all_special_ids):
        raise InputError(
            f"{TOKENIZER_KEY}: {name} has no tokenizer.json, nor files that convert to one.", key=TOKENIZER_KEY
        )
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
        require("This run's tokenizer", "tokenizers", key=TOKENIZER_KEY)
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
        return [np.array(self._without_lead(piece, ids), np.uint32) for piece, ids in zip(pieces, encoded, strict=True)]

    def _without_lead(self, piece: Piece, ids: list[int]) -> list[int]:
        """Drop the ids of `piece.before`, which is encoded too because many tokenizers mark the start of a text."""
        if not piece.before:
            return ids
        (lead,) = self._ids([piece.before])
        return ids[len(lead) :] if ids[: len(lead)] == lead else self._ids([piece.text])[0]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

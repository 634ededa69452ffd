"""What a run stores, so that its model can be built and used without the corpus."""

from typing import Any, Self

from pydantic import BaseModel

from orchestrator.data.tables import Conventions
from orchestrator.tasks.builtin import check_readable

FORMAT_VERSION = 1


class Shape(BaseModel, frozen=True):
    """The sizes of a GPT-2."""

    layers: int
    heads: int
    width: int
    context: int

    def parameter_count(self, vocabulary_size: int) -> int:
        block = 12 * self.width**2 + 13 * self.width
        return (vocabulary_size + self.context + 2) * self.width + self.layers * block


class Vocabulary(BaseModel, frozen=True):
    """The token ids, and all that is needed to make their tokenizer again."""

    tokenizer: str | None
    """The tokenizer's name, or None where there are only ids."""
    size: int
    end_of_text: int | None = None
    characters: str = ""
    """The character tokenizer's characters, in the order of their ids."""
    files: dict[str, str] = {}
    """A Hugging Face tokenizer's files. Empty where it was not fetched."""


class LanguageModelState(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    shape: Shape
    vocabulary: Vocabulary
    lengths: dict[str, int]
    checksums: dict[str, str]
    """Like `lengths`, of the tokens of each split that has files of its own."""
    conventions: Conventions | None = None
    """How the training files are written."""
    token_width: int | None = None
    """The bytes of one id, where those are token files."""
    description: list[str]
    warnings: list[str]

    @classmethod
    def stored(cls, values: dict[str, Any]) -> Self:
        check_readable(values, FORMAT_VERSION)
        return cls(**values)

"""What a run of the huggingface task stores about its base model and its data, so that it needs neither again."""

from typing import Any, Literal

from pydantic import BaseModel

from orchestrator.data.tables import Conventions
from orchestrator.errors import InputError
from orchestrator.tasks.builtin import check_readable
from orchestrator.tasks.pretrained import (
    Files,
    from_files,
    import_transformers,
)

FORMAT_VERSION = 1
MODEL_KEY = "task.options.model"
IGNORE_KEY = "task.options.ignore"
_NO_LIMIT = 10**9  # a tokenizer that knows of no limit gives 1e30


class TextColumns(BaseModel):
    """The objective, and the columns that it reads."""

    kind: Literal["classification", "text", "completion", "chat"]
    inputs: list[str]
    """What the model is given: one text or two, the prompt, or the messages."""
    target: str | None = None
    """The class, or the completion."""

    @property
    def names(self) -> list[str]:
        return [*self.inputs, self.target] if self.target else self.inputs


class EncoderSettings(BaseModel):
    """Everything that decides a row's tokens."""

    columns: TextColumns
    tokenizer: Files
    max_length: int
    chat_template: str | None = None
    ignore: list[str] | None = None
    """The fields and columns that may go unread. None in a run that reads no tools and checks no fields."""

    def load_tokenizer(self) -> Any:
        return from_files(transformers_module().AutoTokenizer, self.tokenizer)


class HuggingFaceState(BaseModel):
    """The task's part of task.json."""

    format_version: int = FORMAT_VERSION
    reading: EncoderSettings
    revision: str | None
    """The base model's commit on the hub. A folder has none."""
    config: Files
    generation: dict[str, Any]
    """The base model's generation_config.json."""
    classes: list[str]
    resets_head: bool
    """Whether the base model is a classifier of other classes."""
    uses_all_parameters: bool
    checksums: dict[str, str]
    """The checksum of the cells of each split that has files of its own."""
    conventions: Conventions | None = None
    """How the training files are written."""
    description: list[str]
    warnings: list[str]

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "HuggingFaceState":
        check_readable(stored, FORMAT_VERSION)
        return cls(**stored)


def model_error(problem: str) -> InputError:
    """An error in the setting `task.options.model`."""
    return InputError(f"{MODEL_KEY}: {problem}", key=MODEL_KEY)


def transformers_module() -> Any:
    return import_transformers("The huggingface task", key="task.name")


def context_length(config: Any, tokenizer: Any, *, classifies: bool) -> int:
    """The maximum number of tokens that the model can take."""
    positions = max(getattr(config.get_text_config(), "max_position_embeddings", None) or 0, 0)
    # An encoder may reserve some positions, as RoBERTa does, and only its tokenizer says so.
    limits = [positions, tokenizer.model_max_length] if classifies or not positions else [positions]
    return int(min(limit for limit in (*limits, _NO_LIMIT) if limit))

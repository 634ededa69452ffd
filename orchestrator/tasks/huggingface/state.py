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

FORMAT_VERSION = 2
MODEL_KEY = "task.options.model"
IGNORE_KEY = "task.options.ignore"
_NO_LIMIT = 10**9  # a tokenizer that knows of no limit gives 1e30

ObjectiveName = Literal["classification", "causal", "preference", "seq2seq"]


class TextColumns(BaseModel):
    """The form of the rows, and the columns that it reads."""

    kind: Literal["classification", "text", "documents", "tokens", "completion", "instruction", "chat", "preference"]
    inputs: list[str]
    """What the model is given: one text or two, tokens, a prompt, an instruction and its input, or messages."""
    target: str | None = None
    """The class, the completion, or the chosen answer."""
    rejected: str | None = None
    keys: tuple[str | None, str | None] = None, None
    """Where the source and the target are in one column of objects, as in WMT's `translation`, the key of each."""

    @property
    def names(self) -> list[str]:
        return [*self.inputs, *filter(None, (self.target, self.rejected))]


class EncoderSettings(BaseModel):
    """Everything that decides a row's tokens."""

    objective: ObjectiveName
    columns: TextColumns
    tokenizer: Files
    max_length: int
    chat_template: str | None = None
    """Only where the rows are read as chats."""
    ignore: list[str] | None = None
    """The fields and columns that may go unread. None in a run that reads no tools and checks no fields."""
    message_fields: dict[str, str] = {}
    """Our name for each key of a message that the files call otherwise."""
    roles: dict[str, str] = {}
    prefix: str = ""

    def load_tokenizer(self) -> Any:
        return from_files(transformers_module().AutoTokenizer, self.tokenizer)

    def for_form(self, form: "Form") -> "EncoderSettings":
        template = self.chat_template if form.is_chat else None
        return self.model_copy(update={"columns": form.columns, "chat_template": template})


class Form(BaseModel):
    """How the rows at one location are read."""

    columns: TextColumns
    is_chat: bool
    conventions: Conventions | None


class NewTokens(BaseModel):
    """The tokens that the base model has no trained embedding for."""

    ids: list[int]
    base_size: int
    """The number of embeddings in its files."""
    replaced: dict[int, int] = {}
    """The earlier end-of-text token, by the new one that takes its place."""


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
    forms: dict[str, Form] = {}
    """For a mixture, that of each location. `reading` then has the one that `predict` and `generate` go by."""
    new_tokens: NewTokens | None = None
    description: list[str]
    warnings: list[str]

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "HuggingFaceState":
        check_readable(stored, FORMAT_VERSION)
        return cls(**(_from_format_1(stored) if stored["format_version"] == 1 else stored))

    @property
    def main_form(self) -> Form:
        reading = self.reading
        return Form(columns=reading.columns, is_chat=bool(reading.chat_template), conventions=self.conventions)


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had two objectives, which its columns tell apart."""
    objective = "classification" if stored["reading"]["columns"]["kind"] == "classification" else "causal"
    return stored | {"format_version": 2, "reading": stored["reading"] | {"objective": objective}}


def model_error(problem: str) -> InputError:
    """An error in the setting `task.options.model`."""
    return InputError(f"{MODEL_KEY}: {problem}", key=MODEL_KEY)


def transformers_module() -> Any:
    return import_transformers("The huggingface task", key="task.name")


def context_length(config: Any, tokenizer: Any, objective: ObjectiveName) -> int:
    """The maximum number of tokens that the model can take."""
    positions = max(getattr(config.get_text_config(), "max_position_embeddings", None) or 0, 0)
    # An encoder may reserve some positions, as RoBERTa does, and only its tokenizer says so.
    asks_tokenizer = objective == "classification" or (objective != "seq2seq" and not positions)
    limits = [positions, tokenizer.model_max_length] if asks_tokenizer else [positions]
    return int(min(limit for limit in (*limits, _NO_LIMIT) if limit))

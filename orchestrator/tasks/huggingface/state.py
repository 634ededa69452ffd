"""What a run keeps of its base model and its data, so that it needs neither again.

The base model's files, from the hub or a folder.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from orchestrator.errors import InputError
from orchestrator.tasks.builtin import check_readable
from orchestrator.tasks.pretrained import Files, fetching, import_transformers

FORMAT_VERSION = 1

KEY = "task.options.model"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_NO_LIMIT = 10**9  # a tokenizer that knows of no limit gives 1e30


class Columns(BaseModel):
    kind: Literal["classification", "text", "completion", "chat"]
    inputs: list[str]
    """What the model is given: one text or two, the prompt, or the messages."""
    target: str | None = None
    """The class, or the completion."""

    @property
    def names(self) -> list[str]:
        return [*self.inputs, self.target] if self.target else self.inputs


class Reading(BaseModel):
    """All that decides a row's tokens."""

    columns: Columns
    tokenizer: Files
    max_length: int
    chat_template: str | None = None


class Fitted(BaseModel):
    format_version: int = FORMAT_VERSION
    reading: Reading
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
    """Of the cells of each split that has files of its own."""
    description: list[str]
    warnings: list[str]

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Fitted":
        check_readable(stored, FORMAT_VERSION)
        return cls(**stored)


def library() -> Any:
    return import_transformers("The huggingface task", key="task.name")


@dataclass(frozen=True)
class Base:
    name: str
    revision: str | None

    @classmethod
    def pinned(cls, name: str, revision: str | None) -> "Base":
        """The model at the commit that the revision stands for now."""
        library()
        if Path(name).is_dir() and revision:
            message = f"task.options.revision is for a model on the hub, and {name} is a folder. Remove it."
            raise InputError(message, key="task.options.revision")
        if (config := cls(name, revision)._file("config.json")) is None:
            raise InputError(
                f"{KEY}: cannot find the config.json of {name}. Give a name on the Hugging Face Hub, which must be "
                "within reach or in its cache, or a folder that save_pretrained or export wrote.",
                key=KEY,
            )
        return cls(name, None if Path(name).is_dir() else config.parent.name)

    def config(self) -> Any:
        config = self.load(library().AutoConfig)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{KEY}: {self.name} is quantized. Choose the model that it was made from.", key=KEY)
        return config

    def tokenizer(self) -> Any:
        tokenizer = self.load(library().AutoTokenizer)
        # Where the files are missing, transformers makes one that knows only its special tokens.
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
            raise InputError(
                f"{KEY}: {self.name} has no tokenizer. Save one there with tokenizer.save_pretrained.", key=KEY
            )
        return tokenizer

    def generation(self) -> dict[str, Any]:
        with fetching(self.name, KEY):
            path = self._file("generation_config.json")
            return dict(json.loads(path.read_bytes())) if path else {}

    def fetch_weights(self) -> None:
        """Fill the hub's cache, so that the workers find them there."""
        if (path := next(filter(None, map(self._file, _WEIGHTS)), None)) is None:
            raise InputError(f"{KEY}: cannot find the weights of {self.name}, such as {_WEIGHTS[0]}.", key=KEY)
        if path.suffix == ".json":
            for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
                if self._file(shard) is None:
                    raise InputError(f"{KEY}: cannot find {shard}, which is part of {self.name}.", key=KEY)

    def load(self, auto_class: Any, **options: Any) -> Any:
        with fetching(self.name, KEY):
            return auto_class.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)

    def _file(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        with fetching(self.name, KEY), suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        return None


def context_length(config: Any, tokenizer: Any, *, classifies: bool) -> int:
    """The most tokens that the model can take."""
    positions = max(getattr(config.get_text_config(), "max_position_embeddings", None) or 0, 0)
    # An encoder may reserve some positions, as RoBERTa does, and only its tokenizer says so.
    limits = [positions, tokenizer.model_max_length] if classifies or not positions else [positions]
    return int(min(limit for limit in (*limits, _NO_LIMIT) if limit))

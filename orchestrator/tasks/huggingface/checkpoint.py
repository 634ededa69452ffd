"""The base model's files, on the hub or in a folder: its config, its tokenizer and its weights."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, did_you_mean
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import MODEL_KEY, model_error, transformers_module
from orchestrator.tasks.pretrained import fetching

_CONFIG_KEY, _TOKENIZER_KEY = "task.options.config", "task.options.tokenizer"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class BaseCheckpoint:
    """The base model's files."""

    name: str
    revision: str | None
    is_architecture: bool = False
    """Whether the name is only a model type, such as llama, which has no files."""

    @classmethod
    def pinned(cls, options: HuggingFaceOptions) -> "BaseCheckpoint":
        """The model at the commit that its revision stands for now."""
        name, revision, types = options.model, options.revision, transformers_module().CONFIG_MAPPING
        if Path(name).is_dir() and revision:
            message = f"task.options.revision is for a model on the hub, and {name} is a folder. Remove it."
            raise InputError(message, key="task.options.revision")
        if not options.pretrained and name in types and not Path(name).is_dir():
            return cls(name, None, is_architecture=True)
        if (config := cls(name, revision)._file("config.json")) is None:
            raise model_error(
                f"cannot find the config.json of {name}. Give a name on the Hugging Face Hub, which must be "
                "within reach or in its cache, or a folder that save_pretrained or export wrote."
            )
        return cls(name, None if Path(name).is_dir() else config.parent.name)

    def config(self, changes: dict[str, Any]) -> Any:
        transformers = transformers_module()
        config = (
            transformers.CONFIG_MAPPING[self.name]() if self.is_architecture else self.load(transformers.AutoConfig)
        )
        if getattr(config, "quantization_config", None):
            raise model_error(f"{self.name} is quantized. Choose the model that it was made from.")
        if not changes:
            return config
        for name in changes:
            if not hasattr(config, name):
                hint = did_you_mean(name, config.to_dict())
                raise InputError(f"{_CONFIG_KEY}: a {config.model_type} has no setting {name}.{hint}", key=_CONFIG_KEY)
        # From what was written, so that what follows from a changed value, such as a head's size, is worked out again.
        written = config.get_config_dict(path)[0] if (path := self._file("config.json")) else {}
        changes = {config.attribute_map.get(name, name): value for name, value in changes.items()}
        try:
            return type(config).from_dict(written | changes)
        except Exception as error:  # each architecture checks its values in its own way
            raise InputError(f"{_CONFIG_KEY}: {' '.join(str(error).split())}", key=_CONFIG_KEY) from None

    def tokenizer(self, other: str | None) -> Any:
        """The model's own, or the `other` one that is named."""
        if self.is_architecture and not other:
            message = (
                f"{_TOKENIZER_KEY} is missing, since {self.name} is only an architecture. Name a model that has one."
            )
            raise InputError(message, key=_TOKENIZER_KEY)
        source, key = (BaseCheckpoint(other, None), _TOKENIZER_KEY) if other else (self, MODEL_KEY)
        tokenizer = source.load(transformers_module().AutoTokenizer, key)
        # Where the files are missing, transformers makes one that knows only its special tokens.
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
            advice = f"Save one there with tokenizer.save_pretrained, or name one in {_TOKENIZER_KEY}."
            raise InputError(f"{key}: {source.name} has no tokenizer. {advice}", key=key)
        return tokenizer

    def generation(self) -> dict[str, Any]:
        with fetching(self.name, MODEL_KEY):
            path = self._file("generation_config.json")
            return dict(json.loads(path.read_bytes())) if path else {}

    def fetch_weights(self) -> None:
        """Fill the hub's cache, so that the workers find them there."""
        if (path := next(filter(None, map(self._file, _WEIGHTS)), None)) is None:
            advice = "To start from random ones, set task.options.pretrained to false."
            raise model_error(f"cannot find the weights of {self.name}, such as {_WEIGHTS[0]}. {advice}")
        if path.suffix == ".json":
            for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
                if self._file(shard) is None:
                    raise model_error(f"cannot find {shard}, which is part of {self.name}.")

    def load(self, auto_class: Any, key: str = MODEL_KEY, **options: Any) -> Any:
        with fetching(self.name, key):
            return auto_class.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)

    def _file(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if self.is_architecture or Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        with fetching(self.name, MODEL_KEY), suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        return None

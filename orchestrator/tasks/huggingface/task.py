"""The `huggingface` task."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.config.data import DataConfig
from orchestrator.data.sampler import Indices
from orchestrator.data.splits import locations_of
from orchestrator.data.tables import Conventions
from orchestrator.maths.flops import transformer_flops
from orchestrator.storage.paths import StoragePath
from orchestrator.task import Loss
from orchestrator.tasks.blocks import default_blocks
from orchestrator.tasks.builtin import BuiltInTask, ChangedData, Inputs, Sampling, decaying_only_matrices
from orchestrator.tasks.data_changes import FileInventory
from orchestrator.tasks.huggingface import adapters, objectives
from orchestrator.tasks.huggingface.data import Example, RowStats, TableSource, TokenizedSplit
from orchestrator.tasks.huggingface.encoding import Encoder
from orchestrator.tasks.huggingface.generation import TextGenerator
from orchestrator.tasks.huggingface.model import (
    BaseCheckpoint,
    blank_model,
    count_parameters,
    export,
    export_tokenizer,
    head_of,
    pretrained_model,
)
from orchestrator.tasks.huggingface.objectives import Batch, causal_loss, class_logits, classification_loss
from orchestrator.tasks.huggingface.prepare import TextPreparation, check_tokens
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import HuggingFaceState, transformers_module
from orchestrator.tasks.metrics import CLASSIFICATION_METRICS
from orchestrator.tasks.pretrained import from_files

# GPT-2's summary_ settings are for a head that is never built here.
_RANDOM = re.compile(r"(?!summary_).*(drop|jitter|noise|capacity)")


class HuggingFaceTask(BuiltInTask):
    """Fine-tunes a pretrained model to classify text or to write it."""

    def __init__(
        self,
        data: DataConfig,
        options: dict[str, Any],
        seed: int,
        data_state: dict[str, Any] | None,
        *,
        origin: dict[str, Any] | None = None,
        estimate: bool = False,
    ) -> None:
        self._data, self._options, self._seed = data, HuggingFaceOptions(**options), seed
        self._splits: dict[str, TokenizedSplit] = {}
        if data_state is None:
            earlier = HuggingFaceState.read(origin) if origin else None
            self._state, self._splits = TextPreparation(data, self._options, earlier).run(seed, estimate=estimate)
        else:
            self._state = HuggingFaceState.read(data_state)
        self._inventories = (data_state or {}).get("files", {})
        self.data_state = self._state.model_dump(mode="json")
        self.uses_all_parameters = self._state.uses_all_parameters
        self._columns, self._classes = self._state.reading.columns, self._state.classes

    def model(self) -> Any:
        base, resets_head = BaseCheckpoint(self._options.model, self._state.revision), self._state.resets_head
        return pretrained_model(
            base,
            self._config(),
            self._options,
            classifies=bool(self._classes),
            resets_head=resets_head,
            frozen_dtype=self.frozen_dtype,
        )

    def blank_model(self, trains: bool = False) -> Any:
        classifies, dtype = bool(self._classes), self.frozen_dtype
        return blank_model(self._config(), self._options, classifies=classifies, frozen_dtype=dtype, trains=trains)

    def weightless_model(self) -> Any:
        return self.blank_model(trains=True)

    def sharding_blocks(self, model: Any) -> list[nn.Module]:
        """The layers, and the embedding of a causal model, which is as large as several."""
        return [*default_blocks(model), *([] if self._classes else [model.get_input_embeddings()])]

    def parameter_count(self) -> int:
        return count_parameters(self._config(), self._options, classifies=bool(self._classes))[1]

    def memory_advice(self) -> list[str]:
        options = self._options
        helps = {
            "task.options.activation_checkpointing: true": not options.activation_checkpointing,
            "task.options.method: lora": options.method == "full",
            "task.options.quantize: nf4": options.method == "lora" and not options.quantize,
            "a smaller task.options.max_length": True,
        }
        return [setting for setting, does in helps.items() if does]

    def dataset(self, split: str) -> TokenizedSplit | None:
        if getattr(self._data, split) is not None and split not in self._splits:
            owner = split if split in locations_of(self._data) else "train"
            location = getattr(self._data, owner)
            whole = self._read(location, None if owner == "train" else self._state.conventions)
            if whole.rows.summary.checksum != self._state.checksums[owner] and not self._was_misread(owner, location):
                raise ChangedData("rows", location, owner)
            self._splits |= whole.divide(self._data, self._seed) if owner == "train" else {split: whole}
        return self._splits.get(split)

    def dataset_at(self, path: str) -> TokenizedSplit:
        return self._read(path, self._state.conventions)

    def files_at(self, location: str) -> list[StoragePath]:
        return TableSource(location, self._data, ()).files

    def inputs_at(self, location: str) -> Iterator[Inputs]:
        source = TableSource(location, self._data, self._columns.inputs, self._state.conventions)
        schema = source.schema()
        for table in source.pieces():
            examples = [Example(row.tokens, row.marks) for row in self._encoder.prediction_inputs(table)]
            for row, example in enumerate(() if self._classes else examples):
                if len(example.tokens) >= self._generator.context:
                    raise table.error(self._columns.inputs[0], row, self._generator.too_long(len(example.tokens)))
            yield Inputs(examples, table.as_arrow(schema))

    def collate(self, examples: list[Example]) -> Batch:
        if not self._classes:
            return objectives.collate_causal(examples, padding=0)
        tokenizer = self._encoder.tokenizer
        has_types = "token_type_ids" in tokenizer.model_input_names
        return objectives.collate_classification(examples, tokenizer.pad_token_id, has_types=has_types)

    def example_lengths(self, dataset: TokenizedSplit) -> Indices:
        return dataset.lengths

    def has_dropout(self) -> bool:
        return _draws_at_random(self._config().to_dict()) or bool(self._options.lora and self._options.lora.dropout)

    def flops_per_example(self, model: nn.Module) -> float | None:
        train = self.dataset("train")
        return _flops_per_row(model, train.rows.summary) if train else None

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        return classification_loss(model, batch) if self._classes else causal_loss(model, batch)

    def optimizer(self, model: nn.Module, lr: float) -> list[dict[str, Any]]:
        return decaying_only_matrices(model)

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        if not self._classes:
            return {"perplexity": float((outputs["total"].double().sum() / outputs["count"].sum()).exp())}
        probabilities, labels = outputs["logits"].double().softmax(dim=1).numpy(), outputs["labels"].numpy()
        return {name: metric(probabilities, labels) for name, metric in CLASSIFICATION_METRICS.items()}

    def metric_names(self) -> list[str]:
        return list(CLASSIFICATION_METRICS) if self._classes else ["perplexity"]

    def describe(self) -> list[str]:
        return self._state.description

    def warnings(self) -> list[str]:
        return self._state.warnings

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        if not self._classes:
            return {"prediction": self._generator.complete(model, batch, self._options.max_new_tokens)}
        probabilities, numbers = class_logits(model, batch).softmax(dim=1).max(dim=1)
        return {"prediction": [self._classes[number] for number in numbers.tolist()], "probability": probabilities}

    def after_prompt(self) -> str:
        return "\n\n" if self._encoder.chat else ""

    def generate(self, model: nn.Module, prompt: str, sampling: Sampling) -> Iterator[str]:
        if self._classes:
            return super().generate(model, prompt, sampling)
        return self._generator.stream(model, prompt, sampling)

    def export(self, model: nn.Module, folder: Path) -> None:
        export(model, self._state.reading, self._generation(), folder)

    def export_adapter(self, model: Any, folder: Path, dtype: torch.dtype) -> None:
        if not self._options.lora:
            return super().export_adapter(model, folder, dtype)
        head = head_of(model) if self._classes else set()
        adapters.export_adapter(model, head, self._options.model, self._state.revision, folder, dtype)
        if self._classes:  # which has the classes' names
            model.config.save_pretrained(folder)
        return export_tokenizer(self._state.reading, self._generation(), folder)

    def merge_adapters(self, model: nn.Module, dtype: torch.dtype) -> None:
        adapters.merge(model, dtype)

    def _generation(self) -> dict[str, Any] | None:
        return None if self._classes else self._state.generation | {"eos_token_id": self._generator.stops}

    def _read(self, location: str, trained: Conventions | None) -> TokenizedSplit:
        source = TableSource(location, self._data, self._columns.names, trained)
        rows = source.rows(self._encoder)
        check_tokens(rows.summary, self._config())
        return source.split(rows, self._classes, self._columns.target)

    def _was_misread(self, split: str, location: str) -> bool:
        """Whether the files are the same, in a run whose checksum may be of chats with 3.0 where 3 is written."""
        inventory = FileInventory(**self._inventories.get(split, {}))
        is_early = self._state.reading.ignore is None and self._columns.kind == "chat"
        return (
            is_early and bool(inventory.checksums) and not inventory.has_other_bytes(location, self.files_at(location))
        )

    def _config(self) -> Any:
        """A new copy of the model's config, since a model changes its own."""
        return from_files(transformers_module().AutoConfig, self._state.config)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._state.reading)

    @cached_property
    def _generator(self) -> TextGenerator:
        return TextGenerator(self._encoder, self._config(), self._state.generation)


def _draws_at_random(config: Mapping[str, Any]) -> bool:
    """Whether a config has dropout under any name, or experts that jitter or take only so many tokens."""
    return any(
        _draws_at_random(value) if isinstance(value, dict) else bool(value and _RANDOM.match(str(name)))
        for name, value in config.items()
    )


def _flops_per_row(model: Any, rows: RowStats) -> float | None:
    """The FLOPs of training on an average row. None for a mixture of experts, which uses only some weights."""
    config = model.config.get_text_config()
    layers, width = getattr(config, "num_hidden_layers", None), getattr(config, "hidden_size", None)
    if not (layers and width) or any("experts" in name for name, _ in model.named_parameters()):
        return None
    head, weights, trained = model.get_output_embeddings(), 0.0, 0.0
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if isinstance(weight, nn.Parameter) and weight.ndim == 2 and not isinstance(module, nn.Embedding):
            met = weight.numel() * (rows.scored / rows.tokens if module is head else 1)  # a prompt gets no logits
            weights, trained = weights + met, trained + met * weight.requires_grad
    return transformer_flops(rows.tokens / rows.rows, weights, trained, layers, width)

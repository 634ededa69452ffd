"""The `huggingface` task."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.config.data import DataConfig
from orchestrator.data.mixture import Mixture
from orchestrator.data.sampler import Indices
from orchestrator.data.splits import key_of, locations_of, split_of
from orchestrator.errors import InputError
from orchestrator.maths.flops import transformer_flops
from orchestrator.storage.paths import StoragePath
from orchestrator.task import Loss
from orchestrator.tasks.baselines import TrivialModel, commonest_class
from orchestrator.tasks.blocks import default_blocks
from orchestrator.tasks.builtin import BuiltInTask, ChangedData, Inputs, Sampling, decaying_only_matrices
from orchestrator.tasks.data_changes import FileInventory
from orchestrator.tasks.huggingface import adapters
from orchestrator.tasks.huggingface.batches import Batch, Example
from orchestrator.tasks.huggingface.checkpoint import BaseCheckpoint
from orchestrator.tasks.huggingface.data import TableSource, files_in
from orchestrator.tasks.huggingface.encoding import Encoder
from orchestrator.tasks.huggingface.experts import router_coefficient
from orchestrator.tasks.huggingface.forms import has_columns
from orchestrator.tasks.huggingface.generation import TextGenerator
from orchestrator.tasks.huggingface.locations import open_source
from orchestrator.tasks.huggingface.model import ModelBuilder, reference_of
from orchestrator.tasks.huggingface.objectives import Causal, Classification, Objective, Preference, SequenceToSequence
from orchestrator.tasks.huggingface.prepare import TextPreparation
from orchestrator.tasks.huggingface.preview import shown_row
from orchestrator.tasks.huggingface.raw_text import are_text_files
from orchestrator.tasks.huggingface.rows import RowStats, TokenizedSplit, divide_training_rows, lengths_of, parts_of
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import Form, HuggingFaceState, transformers_module
from orchestrator.tasks.huggingface.vocabulary import check_tokens
from orchestrator.tasks.metrics import class_predictions
from orchestrator.tasks.pretrained import from_files, portable_generation_config

_DEFAULT_BETA = 0.1
_PEFT_TASKS = {"classification": "SEQ_CLS", "seq2seq": "SEQ_2_SEQ_LM"}
# GPT-2's summary_ settings are for a head that is never built here.
_RANDOM = re.compile(r"(?!summary_).*(drop|jitter|noise|capacity)")


class HuggingFaceTask(BuiltInTask):
    """Trains a model of transformers to classify text or to write it."""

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
        self._splits: dict[str, Any] = {}
        if data_state is None:
            earlier = HuggingFaceState.read(origin) if origin else None
            self._state, self._splits = TextPreparation(data, self._options, earlier).run(seed, estimate=estimate)
        else:
            self._state = HuggingFaceState.read(data_state)
        self._inventories = (data_state or {}).get("files", {})
        self.data_state = self._state.model_dump(mode="json")
        self.uses_all_parameters = self._state.uses_all_parameters
        self._objective_name, self._classes = self._state.reading.objective, self._state.classes

    def model(self) -> Any:
        base = BaseCheckpoint(self._options.model, self._state.revision)
        return self._builder().initial(base, resets_head=self._state.resets_head)

    def blank_model(self) -> Any:
        """The model for stored weights to be loaded into.

        It has transformers' own attention, which may not keep packed rows apart, so batches are padded from now.
        """
        self._options = self._options.model_copy(update={"packing": False})
        vars(self).pop("_objective", None)
        return self._builder().blank()

    def weightless_model(self) -> Any:
        return self._builder().blank(trains=True)

    def sharding_blocks(self, model: Any) -> list[nn.Module]:
        """The layers, and the embedding of a model that writes, which is as large as several."""
        embeddings = [] if self._classes else [one.get_input_embeddings() for one in (model, reference_of(model))]
        return [*default_blocks(model), *embeddings]

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self._builder().shapes().parameters())

    def check_can_start_from_other_weights(self) -> None:
        if self._objective_name == "preference":
            raise InputError(
                "task.init_from: DPO compares with the model in task.options.model, so that must be where it starts. "
                "Export the earlier run, and name that folder there.",
                key="task.init_from",
            )

    def memory_advice(self) -> list[str]:
        options = self._options
        helps = {
            "task.options.activation_checkpointing: true": not options.activation_checkpointing,
            "task.options.method: lora": options.method == "full",
            "task.options.quantize: nf4": options.method == "lora" and not options.quantize,
            "a smaller task.options.max_length": True,
        }
        return [setting for setting, does in helps.items() if does]

    def dataset(self, split: str) -> Any:
        if getattr(self._data, split) is not None and split not in self._splits:
            locations = locations_of(self._data)
            if split in locations and split != "train":
                self._splits[split] = self._reopen(split, locations[split])
            else:
                wholes = {key: self._reopen(key, at) for key, at in locations.items() if split_of(key) == "train"}
                self._splits |= divide_training_rows(wholes, self._data, self._seed)
        return self._splits.get(split)

    def dataset_at(self, path: str) -> TokenizedSplit:
        form = self._form_at(path, has_targets=True)
        return self._read(open_source(path, self._data, form, form.conventions), form)

    def files_at(self, location: str) -> list[StoragePath]:
        return files_in(location)[0]

    def inputs_at(self, location: str) -> Iterator[Inputs]:
        form = self._form_at(location, has_targets=False)
        names, encoder = form.columns.inputs or form.columns.names, self._encoder_of(form)
        source = TableSource(location, self._data, names, form.conventions)
        schema = source.schema()
        for table in source.pieces():
            examples = [Example(row.tokens, row.marks) for row in encoder.prediction_inputs(table)]
            for row, example in enumerate(() if self._classes else examples):
                if self._generator.room_after(len(example.tokens)) < 1:
                    raise table.error(names[0], row, self._generator.too_long(len(example.tokens)))
            yield Inputs(examples, table.as_arrow(schema))

    def collate(self, examples: list[Example]) -> Batch:
        return self._objective.collate(examples)

    def example_lengths(self, dataset: TokenizedSplit | Mixture) -> Indices:
        return lengths_of(dataset, self._data)

    def mean_tokens(self) -> float:
        """The tokens of the average training example. A window of raw text counts as full, though the last is not."""
        forms, mean = self._state.forms, 0.0
        for name, part, fraction in parts_of(self.dataset("train")):
            if forms.get(key_of(name), self._state.main_form).columns.kind == "documents":
                mean += fraction * part.rows.summary.longest
            else:
                mean += fraction * (sum(int(chunk.sum()) for chunk in part.lengths_in_chunks()) / len(part))
        return mean

    @property
    def packs(self) -> bool:
        return self._options.packing

    def has_dropout(self) -> bool:
        return _draws_at_random(self._config.to_dict()) or bool(self._options.lora and self._options.lora.dropout)

    def flops_per_example(self, model: nn.Module) -> float | None:
        if self._objective_name in ("preference", "seq2seq"):
            return None
        each = [
            (_flops_per_row(model, part.rows.summary), fraction)
            for _, part, fraction in parts_of(self.dataset("train"))
        ]
        return sum((flops or 0) * fraction for flops, fraction in each) or None

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        return self._objective.loss(model, batch)

    def optimizer(self, model: nn.Module, lr: float) -> list[dict[str, Any]]:
        return decaying_only_matrices(model)

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        return self._objective.metrics(outputs)

    def metric_names(self) -> list[str]:
        return list(self._objective.metric_names)

    def describe(self) -> list[str]:
        return self._state.description

    def warnings(self) -> list[str]:
        return self._state.warnings

    def show_rows(self, count: int) -> dict[str, str]:
        tokenizer, names = self._encoder.tokenizer, self._objective.sequence_names
        return {
            f"Row {number + 1}{name and ' of '}{name}": shown_row(part[number], tokenizer, names, self._classes)
            for name, part, _ in parts_of(self.dataset("train"))
            for number in range(min(count, len(part), part.rows.summary.rows))
        }

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        if not isinstance(self._objective, Classification):
            return {"prediction": self._generator.complete(model, batch, self._options.max_new_tokens)}
        logits = self._objective.logits(model, batch)
        return class_predictions(logits, self._classes, logits.dtype)

    def baseline(self) -> TrivialModel | None:
        train, validation = self.dataset("train"), self.dataset("validation")
        if not (self._classes and isinstance(train, TokenizedSplit) and isinstance(validation, TokenizedSplit)):
            return None
        return commonest_class(train.labels_in_chunks(), validation.labels_in_chunks(), len(self._classes))

    def after_prompt(self) -> str:
        return "\n\n" if self._encoder.chat or self._objective_name == "seq2seq" else ""

    def generate(self, model: nn.Module, prompt: str, sampling: Sampling) -> Iterator[str]:
        if self._classes:
            return super().generate(model, prompt, sampling)
        return self._generator.stream(model, prompt, sampling)

    def reply(self, model: nn.Module, prompt: str, sampling: Sampling, system: str) -> Iterator[str]:
        return self._generator.stream(model, prompt, sampling, system)

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        self._export_tokenizer(folder)

    def export_adapter(self, model: Any, folder: Path, dtype: torch.dtype) -> None:
        if not self._options.lora:
            return super().export_adapter(model, folder, dtype)
        task_type = _PEFT_TASKS.get(self._objective_name, "CAUSAL_LM")
        adapters.export_adapter(model, task_type, self._options.model, self._state.revision, folder, dtype)
        if self._classes:  # which has the classes' names
            model.config.save_pretrained(folder)
        return self._export_tokenizer(folder)

    def merge_adapters(self, model: nn.Module, dtype: torch.dtype) -> None:
        adapters.merge(model, dtype)

    def _export_tokenizer(self, folder: Path) -> None:
        tokenizer = self._state.reading.load_tokenizer()
        tokenizer.chat_template = self._state.reading.chat_template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
        if not self._classes:
            settings = portable_generation_config(self._generator.settings)
            (folder / "generation_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def _form_at(self, location: str, *, has_targets: bool) -> Form:
        """The form of the training rows or, after a mixture, that of the first source whose columns the files have."""
        main, forms = self._state.main_form, list(self._state.forms.values())
        if not forms:
            return main
        if are_text_files(self.files_at(location)) and (
            raw := [one for one in forms if one.columns.kind == "documents"]
        ):
            return raw[0]
        expected = [name for form in forms for name in form.columns.names]
        names = next(TableSource(location, self._data, expected).pieces()).names
        needed = ((form, form.columns.names if has_targets else form.columns.inputs) for form in (main, *forms))
        return next((form for form, columns in needed if has_columns(names, columns)), main)

    def _reopen(self, key: str, location: str) -> TokenizedSplit:
        form = self._state.forms.get(key, self._state.main_form)
        is_read_as_trained = key != "train" and key not in self._state.forms
        whole = self._read(
            open_source(location, self._data, form, form.conventions if is_read_as_trained else None), form
        )
        if whole.rows.summary.checksum != self._state.checksums[key] and not self._was_misread(key, location):
            raise ChangedData("rows", location, key)
        return whole

    def _read(self, source: TableSource, form: Form) -> TokenizedSplit:
        rows = source.rows(self._encoder_of(form))
        check_tokens(rows.summary, self._config)
        return source.split(rows, self._classes, form.columns.target)

    def _was_misread(self, split: str, location: str) -> bool:
        """Whether the files are the same, in a run whose checksum may be of chats with 3.0 where 3 is written."""
        inventory, reading = FileInventory(**self._inventories.get(split, {})), self._state.reading
        is_early = reading.ignore is None and reading.columns.kind == "chat"
        return (
            is_early and bool(inventory.checksums) and not inventory.has_other_bytes(location, self.files_at(location))
        )

    def _builder(self) -> ModelBuilder:
        return ModelBuilder(
            self._config, self._options, self._objective_name, self._state.new_tokens, self.frozen_dtype
        )

    def _encoder_of(self, form: Form) -> Encoder:
        return Encoder(self._state.reading.for_form(form), self._encoder.tokenizer)

    @cached_property
    def _objective(self) -> Objective:
        options = self._options
        if self._objective_name == "classification":
            tokenizer = self._encoder.tokenizer
            return Classification(tokenizer.pad_token_id, "token_type_ids" in tokenizer.model_input_names)
        if self._objective_name == "preference":
            return Preference(options.packing, options.beta or _DEFAULT_BETA)
        if self._objective_name == "seq2seq":
            return SequenceToSequence()
        return Causal(options.packing, router_coefficient(self._config, options.router_loss))

    @cached_property
    def _config(self) -> Any:
        return from_files(transformers_module().AutoConfig, self._state.config)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._state.reading)

    @cached_property
    def _generator(self) -> TextGenerator:
        return TextGenerator(self._encoder, self._config, self._state.generation)


def _draws_at_random(config: Mapping[str, Any]) -> bool:
    """Whether a config has dropout under any name, or experts that jitter or have a capacity limit."""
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

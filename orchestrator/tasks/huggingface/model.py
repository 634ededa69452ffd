"""Building the model for an objective: with the base's weights, random ones or none, and with its adapters."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.huggingface.adapters import REFERENCE, add_adapters, embeddings_of, save_merged
from orchestrator.tasks.huggingface.attention import use_quick_attention
from orchestrator.tasks.huggingface.checkpoint import BaseCheckpoint
from orchestrator.tasks.huggingface.chunked_loss import find_plain_head
from orchestrator.tasks.huggingface.float64 import enable_checkpointing
from orchestrator.tasks.huggingface.layout_checks import check_packed_rows_stay_apart, check_padding_is_ignored
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import NewTokens, ObjectiveName, model_error, transformers_module

# Known to use every parameter in every pass. Others may skip experts, layers or a pooler.
DENSE_MODEL_TYPES = (
    *("bert", "distilbert", "electra", "roberta", "xlm-roberta"),
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3"),
)


def auto_class(config: Any, objective: ObjectiveName) -> Any:
    """The transformers class that builds this model for the objective."""
    transformers, kind = transformers_module(), type(config)
    if objective == "classification":
        if kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            return transformers.AutoModelForSequenceClassification
        purpose = "classify text"
    elif objective == "seq2seq":
        if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForSeq2SeqLM
        purpose = "learn seq2seq, which takes an encoder and a decoder, as T5 has"
    else:
        is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if not (is_encoder or config.is_encoder_decoder) and kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        purpose = "predict the next token (for classification, set data.target)"
    raise model_error(f"a {config.model_type} model cannot {purpose}. Choose another.")


@dataclass(frozen=True)
class ModelBuilder:
    """Builds a run's model. Each one gets a copy of the config, since a model changes its own."""

    config: Any
    options: HuggingFaceOptions
    objective: ObjectiveName
    new_tokens: NewTokens | None = None
    frozen_dtype: torch.dtype | None = None

    def initial(self, base: BaseCheckpoint, *, resets_head: bool) -> Any:
        """The model as training starts."""
        model = self._pretrained(base, resets_head) if self.options.pretrained else self._from_config().eval()
        use_quick_attention(model, packs=self.options.packing)
        if self.options.packing:
            check_packed_rows_stay_apart(model, base.name)
        else:
            check_padding_is_ignored(model, base.name, self.objective)
        return self._adapted(model, has_values=True).train()

    def blank(self, *, trains: bool = False) -> Any:
        """The model with uninitialised weights, for stored ones to be loaded into."""
        from transformers.initialization import no_init_weights

        with no_init_weights():
            model = self._from_config()
        model.tie_weights()
        if trains:
            use_quick_attention(model, packs=self.options.packing)
        return self._adapted(model, has_values=False)

    def shapes(self) -> Any:
        """The model on the meta device, which takes no memory and shows a wrong option early."""
        with torch.device("meta"):
            return replace(self, options=self.options.model_copy(update={"quantize": None})).blank()

    @property
    def _dtype(self) -> torch.dtype:
        """Where none of the base's layers train, they are never held wider than they will be."""
        is_frozen = self.options.lora and self.objective != "classification"
        return self.frozen_dtype if self.frozen_dtype and is_frozen else torch.float32

    def _from_config(self) -> Any:
        model_class = auto_class(self.config, self.objective)
        return model_class.from_config(copy.deepcopy(self.config), dtype=self._dtype, trust_remote_code=False)

    def _pretrained(self, base: BaseCheckpoint, resets_head: bool) -> Any:
        config = copy.deepcopy(self.config)
        if self.new_tokens:
            config.get_text_config().vocab_size = self.new_tokens.base_size
        settings: dict[str, Any] = {"dtype": self._dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
        settings["use_kernels"] = False  # or a GPU would fetch them from the Hub, unpinned, in the middle of the run
        try:
            model, report = base.load(auto_class(config, self.objective), config=config, **settings)
        except SafetensorError as error:
            raise model_error(f"the weights of {base.name} are damaged: {error}.") from None
        head = head_of(model) if self.objective == "classification" else set()
        fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if absent := sorted(key for key in fresh if model.get_submodule(key.rpartition(".")[0]) not in head):
            raise model_error(
                f"{base.name} has no weights of the right shape for {abbreviated_list(absent, 3)}, which "
                "would start from random numbers. Choose a checkpoint that fits its config.json and this objective."
            )
        if resets_head:  # transformers would keep a layer for other classes, were there as many of them
            last = [module for module in model.modules() if module in head and isinstance(module, nn.Linear)][-1]
            nn.init.normal_(last.weight, std=getattr(config, "initializer_range", 0.02))
            if last.bias is not None:
                nn.init.zeros_(last.bias)
        if self.objective == "seq2seq":  # loading makes Marian's fixed positions trainable, and saving leaves them out
            with torch.device("meta"):
                fixed = [name for name, one in self._from_config().named_parameters() if not one.requires_grad]
            for name in fixed:
                model.get_parameter(name).requires_grad_(False)
        if self.new_tokens:
            _add_embeddings(model, self.new_tokens, self.config.get_text_config().vocab_size)
        return model

    def _adapted(self, model: Any, *, has_values: bool) -> Any:
        options, head = self.options, head_of(model)
        if self.objective in ("causal", "preference"):
            find_plain_head(model)
        if options.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                key = "task.options.activation_checkpointing"
                message = f"{key}: a {model.config.model_type} model does not have it. Set it to false."
                raise InputError(message, key=key)
            enable_checkpointing(model)
        in_full = embeddings_of(model) if self.new_tokens or options.new_tokens else set()
        in_full |= head if self.objective == "classification" or options.method == "head" else set()
        if options.lora:
            add_adapters(model, options, head, in_full, has_values)
        elif options.method == "head":
            model.requires_grad_(False)
            for module in in_full:
                module.requires_grad_()
        if self.objective == "preference":
            _remove_dropout(model)
            if any(one.requires_grad and ".lora_" not in name for name, one in model.named_parameters()):
                _add_reference(model)
        return model


def head_of(model: Any) -> set[nn.Module]:
    """The modules on top of the base model, and its pooler, which a checkpoint may lack."""
    body = model.base_model
    if body is model and model.config.is_encoder_decoder:  # as in T5
        return {model.get_output_embeddings()}
    pooler = getattr(body, "pooler", None)
    return set(model.modules()) - {model, *body.modules()} | set(pooler.modules() if pooler else ())


def reference_of(model: Any) -> Any:
    """DPO's reference, once its adapters are off: the frozen copy, or the model itself if only adapters train."""
    return getattr(model, REFERENCE, model)


def _add_reference(model: Any) -> None:
    """Give the model a frozen copy of itself, which is then counted, sharded and stored like other frozen weights."""
    setattr(model, REFERENCE, copy.deepcopy(model).requires_grad_(False))
    model.save_pretrained = partial(save_merged, model)


def _remove_dropout(model: nn.Module) -> None:
    """Set all dropout to 0. The policy would differ from its reference by chance, and be rewarded for that noise."""
    for module in model.modules():
        rates = [name for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
        for name in ["p"] if isinstance(module, nn.Dropout) else rates:
            setattr(module, name, 0.0)


@torch.no_grad()
def _add_embeddings(model: Any, new_tokens: NewTokens, size: int) -> None:
    """Start each new token at the mean of the others, so that the model's predictions hardly move (Hewitt 2021).

    From there a model takes hundreds of steps to learn to write it, so a new end of text starts as the earlier one.
    """
    model.resize_token_embeddings(size, mean_resizing=False)
    for parameter in {one for module in embeddings_of(model) for one in module.parameters(recurse=False)}:
        parameter[new_tokens.ids] = parameter[: min(new_tokens.ids)].mean(0)
        for new, earlier in new_tokens.replaced.items():
            parameter[new] = parameter[earlier]

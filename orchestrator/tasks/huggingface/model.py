"""Building the model: with the base's weights, without any, or as shapes alone."""

from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from orchestrator.config.huggingface import HuggingFaceOptions
from orchestrator.errors import InputError
from orchestrator.tasks.huggingface.attention import assume_right_padding
from orchestrator.tasks.huggingface.base import KEY, Base, library
from orchestrator.tasks.huggingface.float64 import enable_checkpointing
from orchestrator.tasks.huggingface.lora import add_adapters
from orchestrator.words import some_of

# Known to use every parameter in every pass. Others may skip experts, layers or a pooler.
DENSE_MODEL_TYPES = (
    *("bert", "distilbert", "electra", "roberta", "xlm-roberta"),
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3"),
)


def auto_class(config: Any, *, classifies: bool) -> Any:
    transformers = library()
    if classifies and type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForSequenceClassification
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if not (classifies or is_encoder or config.is_encoder_decoder) and (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return transformers.AutoModelForCausalLM
    purpose = "classify text" if classifies else "predict the next token (for classification, set data.target)"
    raise InputError(f"{KEY}: a {config.model_type} model cannot {purpose}. Choose another.", key=KEY)


def pretrained(base: Base, config: Any, options: HuggingFaceOptions, *, classifies: bool, resets_head: bool) -> Any:
    settings = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        model, report = base.load(auto_class(config, classifies=classifies), config=config, **settings)
    except SafetensorError as error:
        raise InputError(f"{KEY}: the weights of {base.name} are damaged: {error}.", key=KEY) from None
    head = _head(model) if classifies else set()
    fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if absent := sorted(key for key in fresh if model.get_submodule(key.rpartition(".")[0]) not in head):
        raise InputError(
            f"{KEY}: {base.name} has no weights of the right shape for {some_of(absent, 3)}, which would start from "
            "random numbers. Choose a checkpoint that fits its config.json and this objective.",
            key=KEY,
        )
    if resets_head:  # transformers would keep a layer for other classes, were there as many of them
        last = [module for module in model.modules() if module in head and isinstance(module, nn.Linear)][-1]
        nn.init.normal_(last.weight, std=getattr(config, "initializer_range", 0.02))
        if last.bias is not None:
            nn.init.zeros_(last.bias)
    assume_right_padding(model)
    _check_padding_is_ignored(model, base.name, classifies=classifies)
    return _adapted(model, options, classifies=classifies).train()


def blank(config: Any, options: HuggingFaceOptions, *, classifies: bool) -> Any:
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = auto_class(config, classifies=classifies).from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    model.tie_weights()
    return _adapted(model, options, classifies=classifies)


def count_parameters(config: Any, options: HuggingFaceOptions, *, classifies: bool) -> tuple[int, int]:
    """The trained ones and all. Shapes alone take no memory, and show a wrong option before any worker starts."""
    with torch.device("meta"):
        parameters = list(blank(config, options, classifies=classifies).parameters())
    return sum(p.numel() for p in parameters if p.requires_grad), sum(p.numel() for p in parameters)


def _adapted(model: Any, options: HuggingFaceOptions, *, classifies: bool) -> Any:
    head = _head(model)
    if options.lora:
        add_adapters(model, options.lora, head)
    elif options.method == "head":
        model.requires_grad_(False)
    if classifies or options.method == "head":
        for module in head:
            module.requires_grad_()
    if options.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            key = "task.options.activation_checkpointing"
            raise InputError(f"{key}: a {model.config.model_type} model does not have it. Set it to false.", key=key)
        enable_checkpointing(model)
    return model


def _head(model: Any) -> set[nn.Module]:
    """All that lies on top of the base model, and its pooler, which a checkpoint may lack."""
    body = model.base_model
    pooler = getattr(body, "pooler", None)
    return set(model.modules()) - {model, *body.modules()} | set(pooler.modules() if pooler else ())


def _check_padding_is_ignored(model: Any, name: str, *, classifies: bool) -> None:
    """Some architectures mix padding into a row, so that its loss would depend on its neighbours."""
    config = model.config.get_text_config()
    padding = (config.pad_token_id if classifies else None) or 0
    row = [token for token in range(5, 12) if token not in (padding, getattr(config, "eos_token_id", None))]
    if config.is_encoder_decoder:  # these classify from the end-of-text token
        row.append(config.eos_token_id)

    def logits(extra: int) -> Any:
        tokens, mask = torch.tensor([row + [padding] * extra]), torch.tensor([[1] * len(row) + [0] * extra])
        found = model(input_ids=tokens, attention_mask=mask).logits
        return found if classifies else found[:, : len(row)]

    with torch.no_grad():
        alone, padded = logits(0), logits(1)
    if (alone - padded).abs().max() > 1e-3 * alone.abs().max() + 1e-5:
        raise InputError(f"{KEY}: padding changes what {name} computes for a row. Choose another model.", key=KEY)

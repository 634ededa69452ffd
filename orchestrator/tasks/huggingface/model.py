"""Building the model: with the base's weights, without any, or as shapes alone.

Attention for batches that are padded on the right, which never makes the host wait.

transformers reads the padding mask on the host in every forward pass, and passes over the flash kernel if it finds
padding. But under a causal mask no real token sees the padding to its right, so that mask can be left out.

Keeping a float64 model in float64.

Many models cast their norms, rotary angles and softmaxes to float32, meaning to go up from 16 bits. In float64 that
would turn a difference in the last bit between two worker counts into one in the eighth digit.

Low-rank adapters, put into the model itself so that its other keys stay as they are.

A folder that transformers loads without peft or orchestrator.
"""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import abbreviated_list
from orchestrator.installation import require
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions, LoraOptions
from orchestrator.tasks.huggingface.state import KEY, Base, Reading, library
from orchestrator.tasks.pretrained import from_files

_NAME = "sdpa_right_padded"

_KEY = "task.options.lora.modules"

# Known to use every parameter in every pass. Others may skip experts, layers or a pooler.
DENSE_MODEL_TYPES = (
    *("bert", "distilbert", "electra", "roberta", "xlm-roberta"),
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3"),
)


def assume_right_padding(model: Any) -> None:
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return
    transformers = library()
    transformers.AttentionInterface.register(_NAME, transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    model.set_attn_implementation(_NAME)


def _mask(**arguments: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    if arguments.get("allow_is_causal_skip"):  # which transformers allows only for a purely causal mask
        arguments["attention_mask"] = None
    return sdpa_mask(**arguments | {"allow_is_bidirectional_skip": False})


class _NoFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument


def keeping_float64(model: Any) -> AbstractContextManager[Any]:
    if next(model.parameters()).dtype != torch.float64:
        return nullcontext()
    model.set_experts_implementation("eager")  # the grouped kernel has no float64
    if model.is_activation_checkpointing:  # the backward pass runs the layers again, outside this context
        enable_checkpointing(model, context_fn=lambda: (nullcontext(), _NoFloat32()))
    return _NoFloat32()


def enable_checkpointing(model: Any, **options: Any) -> None:
    model.activation_checkpointing_enable({"use_reentrant": False, **options})
    # Only reentrant checkpoints need this, and it would send the backward pass through frozen layers.
    model.disable_input_require_grads()


def add_adapters(model: Any, options: LoraOptions, head: set[nn.Module]) -> None:
    """Freeze all but the new adapters."""
    require("LoRA", "peft", key="task.options.method")
    import peft

    config = peft.LoraConfig(
        r=options.rank,
        lora_alpha=options.alpha,
        lora_dropout=options.dropout,
        target_modules=_targets(model, options.modules, head),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer, and says so
        try:
            peft.inject_adapter_in_model(config, model)
        except ValueError as error:
            raise InputError(f"{_KEY}: {error} Name the layers to adapt.", key=_KEY) from None


def merged_weights(model: Any) -> dict[str, Tensor]:
    """The state of the plain model that computes the same. The model is left as it is."""
    state = {key.replace(".base_layer.", "."): value for key, value in model.state_dict().items()}
    with torch.no_grad():
        for name, module in model.named_modules():
            for adapter in getattr(module, "lora_A", ()):
                state[f"{name}.weight"] = state[f"{name}.weight"] + module.get_delta_weight(adapter)
                del state[f"{name}.lora_A.{adapter}.weight"], state[f"{name}.lora_B.{adapter}.weight"]
    return state


def _targets(model: Any, wanted: list[str], head: set[nn.Module]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    names = [n for n, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D) and module not in head]
    for end in wanted:
        if not any(_ends_in(name, end) for name in names):
            ends = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise InputError(
                f"{_KEY}: no linear layer below the head is called {end}.{did_you_mean(end, ends)} "
                f"The model has {', '.join(ends)}. Name none to adapt them all.",
                key=_KEY,
            )
    return [name for name in names if not wanted or any(_ends_in(name, end) for end in wanted)]


def _ends_in(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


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
            f"{KEY}: {base.name} has no weights of the right shape for {abbreviated_list(absent, 3)}, which would start from "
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


def export(model: Any, reading: Reading, generation: dict[str, Any] | None, folder: Path) -> None:
    model.save_pretrained(folder, state_dict=merged_weights(model))
    tokenizer = from_files(library().AutoTokenizer, reading.tokenizer)
    tokenizer.chat_template = reading.chat_template or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    if generation is not None:
        # With this key, transformers would go by config.json, which does not know the template's stop tokens.
        settings = {name: value for name, value in generation.items() if name != "_from_model_config"}
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

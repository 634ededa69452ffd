"""The pretrained model: fetching its files, building it with or without weights and adapters, and exporting it."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from torch.overrides import TorchFunctionMode

from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.huggingface.adapters import add_adapters
from orchestrator.tasks.huggingface.chunked_loss import find_plain_head
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import MODEL_KEY, EncoderSettings, model_error, transformers_module
from orchestrator.tasks.pretrained import fetching, portable_generation_config, uses_sdpa

# Known to use every parameter in every pass. Others may skip experts, layers or a pooler.
DENSE_MODEL_TYPES = (
    *("bert", "distilbert", "electra", "roberta", "xlm-roberta"),
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3"),
)

_RIGHT_PADDED = "sdpa_right_padded"  # pickled models hold this name
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class BaseCheckpoint:
    """The base model's files, on the hub or in a folder."""

    name: str
    revision: str | None

    @classmethod
    def pinned(cls, name: str, revision: str | None) -> "BaseCheckpoint":
        """The model at the commit that the revision stands for now."""
        transformers_module()
        if Path(name).is_dir() and revision:
            message = f"task.options.revision is for a model on the hub, and {name} is a folder. Remove it."
            raise InputError(message, key="task.options.revision")
        if (config := cls(name, revision)._file("config.json")) is None:
            raise model_error(
                f"cannot find the config.json of {name}. Give a name on the Hugging Face Hub, which must be "
                "within reach or in its cache, or a folder that save_pretrained or export wrote."
            )
        return cls(name, None if Path(name).is_dir() else config.parent.name)

    def config(self) -> Any:
        config = self.load(transformers_module().AutoConfig)
        if getattr(config, "quantization_config", None):
            raise model_error(f"{self.name} is quantized. Choose the model that it was made from.")
        return config

    def tokenizer(self) -> Any:
        tokenizer = self.load(transformers_module().AutoTokenizer)
        # Where the files are missing, transformers makes one that knows only its special tokens.
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
            raise model_error(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
        return tokenizer

    def generation(self) -> dict[str, Any]:
        with fetching(self.name, MODEL_KEY):
            path = self._file("generation_config.json")
            return dict(json.loads(path.read_bytes())) if path else {}

    def fetch_weights(self) -> None:
        """Fill the hub's cache, so that the workers find them there."""
        if (path := next(filter(None, map(self._file, _WEIGHTS)), None)) is None:
            raise model_error(f"cannot find the weights of {self.name}, such as {_WEIGHTS[0]}.")
        if path.suffix == ".json":
            for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
                if self._file(shard) is None:
                    raise model_error(f"cannot find {shard}, which is part of {self.name}.")

    def load(self, auto_class: Any, **options: Any) -> Any:
        with fetching(self.name, MODEL_KEY):
            return auto_class.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)

    def _file(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        with fetching(self.name, MODEL_KEY), suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        return None


def auto_class(config: Any, *, classifies: bool) -> Any:
    """The transformers class that builds this model for the objective."""
    transformers = transformers_module()
    if classifies and type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForSequenceClassification
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_decoder = not (is_encoder or config.is_encoder_decoder)
    if not classifies and is_decoder and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    purpose = "classify text" if classifies else "predict the next token (for classification, set data.target)"
    raise model_error(f"a {config.model_type} model cannot {purpose}. Choose another.")


def pretrained_model(
    base: BaseCheckpoint,
    config: Any,
    options: HuggingFaceOptions,
    *,
    classifies: bool,
    resets_head: bool,
    frozen_dtype: torch.dtype | None = None,
) -> Any:
    """The model with the base's weights, ready to train."""
    settings = {
        "dtype": _loaded_as(options, classifies, frozen_dtype),
        "ignore_mismatched_sizes": True,
        "output_loading_info": True,
    }
    settings["use_kernels"] = False  # or a GPU would fetch them from the Hub, unpinned, in the middle of the run
    try:
        model, report = base.load(auto_class(config, classifies=classifies), config=config, **settings)
    except SafetensorError as error:
        raise model_error(f"the weights of {base.name} are damaged: {error}.") from None
    head = head_of(model) if classifies else set()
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
    _assume_right_padding(model)
    _check_padding_is_ignored(model, base.name, classifies=classifies)
    return _adapted(model, options, classifies=classifies, has_values=True).train()


def _loaded_as(options: HuggingFaceOptions, classifies: bool, frozen_dtype: torch.dtype | None) -> torch.dtype:
    """Where none of the base's weights train, they are never held wider than they will be."""
    return frozen_dtype if frozen_dtype and options.lora and not classifies else torch.float32


def blank_model(
    config: Any,
    options: HuggingFaceOptions,
    *,
    classifies: bool,
    frozen_dtype: torch.dtype | None = None,
    trains: bool = False,
) -> Any:
    """The model with uninitialised weights, for stored ones to be loaded into."""
    from transformers.initialization import no_init_weights

    model_class = auto_class(config, classifies=classifies)
    with no_init_weights():
        model = model_class.from_config(
            config, dtype=_loaded_as(options, classifies, frozen_dtype), trust_remote_code=False
        )
    model.tie_weights()
    if trains:
        _assume_right_padding(model)
    return _adapted(model, options, classifies=classifies)


def count_parameters(config: Any, options: HuggingFaceOptions, *, classifies: bool) -> tuple[int, int]:
    """Count the trainable and all parameters. Shapes alone take no memory, and show a wrong option early."""
    with torch.device("meta"):
        model = blank_model(config, options.model_copy(update={"quantize": None}), classifies=classifies)
    parameters = list(model.parameters())
    return sum(p.numel() for p in parameters if p.requires_grad), sum(p.numel() for p in parameters)


def export(model: Any, reading: EncoderSettings, generation: dict[str, Any] | None, folder: Path) -> None:
    """Write a folder that transformers loads without peft or orchestrator."""
    model.save_pretrained(folder)
    export_tokenizer(reading, generation, folder)


def export_tokenizer(reading: EncoderSettings, generation: dict[str, Any] | None, folder: Path) -> None:
    tokenizer = reading.load_tokenizer()
    tokenizer.chat_template = reading.chat_template or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    if generation is not None:
        settings = json.dumps(portable_generation_config(generation), indent=2)
        (folder / "generation_config.json").write_text(settings, encoding="utf-8")


def keeping_float64(model: Any) -> AbstractContextManager[Any]:
    """A context in which a float64 model stays in float64.

    Many models cast their norms, rotary angles and softmaxes to float32, meaning to go up from 16 bits. In float64
    that would turn a difference in the last bit between two worker counts into one in the eighth digit.
    """
    if next(one for one in model.parameters() if one.is_floating_point() and one.itemsize > 2).dtype != torch.float64:
        return nullcontext()
    model.set_experts_implementation("eager")  # the grouped kernel has no float64
    if model.is_activation_checkpointing:  # the backward pass runs the layers again, outside this context
        _enable_checkpointing(model, context_fn=lambda: (nullcontext(), _NoFloat32()))
    return _NoFloat32()


class _NoFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument


def _adapted(model: Any, options: HuggingFaceOptions, *, classifies: bool, has_values: bool = False) -> Any:
    head = head_of(model)
    if not classifies:
        find_plain_head(model)
    if options.lora:
        add_adapters(model, options, head, has_values)
    elif options.method == "head":
        model.requires_grad_(False)
    if classifies or options.method == "head":
        for module in head:
            module.requires_grad_()
    if options.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            key = "task.options.activation_checkpointing"
            raise InputError(f"{key}: a {model.config.model_type} model does not have it. Set it to false.", key=key)
        _enable_checkpointing(model)
    return model


def head_of(model: Any) -> set[nn.Module]:
    """The modules on top of the base model, and its pooler, which a checkpoint may lack."""
    body = model.base_model
    pooler = getattr(body, "pooler", None)
    return set(model.modules()) - {model, *body.modules()} | set(pooler.modules() if pooler else ())


def _enable_checkpointing(model: Any, **options: Any) -> None:
    model.activation_checkpointing_enable({"use_reentrant": False, **options})
    # Only reentrant checkpoints need this, and it would send the backward pass through frozen layers.
    model.disable_input_require_grads()


def _assume_right_padding(model: Any) -> None:
    """Switch to attention that assumes padding on the right, and so never makes the host wait.

    transformers reads the padding mask on the host in every forward pass, and skips the flash kernel if it finds
    padding. But under a causal mask no real token sees the padding to its right, so that mask can be left out.
    """
    if not uses_sdpa(model.config) or not model.is_backend_compatible():
        return
    transformers = transformers_module()
    transformers.AttentionInterface.register(_RIGHT_PADDED, transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register(_RIGHT_PADDED, _right_padded_mask)
    model.set_attn_implementation(_RIGHT_PADDED)


def _right_padded_mask(**arguments: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    if arguments.get("allow_is_causal_skip"):  # which transformers allows only for a purely causal mask
        arguments["attention_mask"] = None
    return sdpa_mask(**arguments | {"allow_is_bidirectional_skip": False})


def _check_padding_is_ignored(model: Any, name: str, *, classifies: bool) -> None:
    """Refuse an architecture that mixes padding into a row, whose loss would then depend on its neighbours."""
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
    rounding = 1e-3 if model.dtype.itemsize > 2 else 5e-2
    if (alone - padded).abs().max() > rounding * alone.abs().max() + 1e-5:
        raise model_error(f"padding changes what {name} computes for a row. Choose another model.")

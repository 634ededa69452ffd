"""LoRA adapters: adding them to a model, merging them into it, and exporting them for peft."""

import copy
import dataclasses
import warnings
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from orchestrator.errors import InputError, did_you_mean
from orchestrator.installation import is_installed, require
from orchestrator.tasks.casting import cast_parameters
from orchestrator.tasks.huggingface.quantization import NF4Linear, import_kernels
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions

_MODULES_KEY = "task.options.lora.modules"
_ADAPTER = "default"


def add_adapters(model: Any, options: HuggingFaceOptions, head: set[nn.Module], has_values: bool) -> None:
    """Put LoRA adapters into the model itself, so that its other keys stay as they are, and freeze the rest."""
    require("LoRA", "peft", key="task.options.method")
    if is_installed("bitsandbytes"):  # before peft does
        import_kernels()
    import peft

    lora, layers = options.lora, _linear_layers(model, head)
    assert lora is not None
    targets, has_narrow_base = _targets(layers, lora.modules), model.dtype.itemsize == 2
    for name in layers if options.quantize else ():
        model.set_submodule(name, NF4Linear(model.get_submodule(name), has_values))
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer, and says so
        try:
            peft.inject_adapter_in_model(config, model)
        except ValueError as error:
            raise InputError(f"{_MODULES_KEY}: {error} Name the layers to adapt.", key=_MODULES_KEY) from None
    for parameter in model.parameters():
        if parameter.requires_grad:  # peft has given it the type of its frozen layer
            parameter.data = parameter.data.float()
    for layer in model.modules() if has_narrow_base else ():
        if hasattr(layer, "lora_A"):  # or each input is widened and narrowed again, and that copy is kept for backward
            layer.cast_input_dtype_enabled = False
    model.save_pretrained = partial(_save_merged, model)


def _linear_layers(model: Any, head: set[nn.Module]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    return [n for n, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D) and module not in head]


def _targets(names: list[str], wanted: list[str]) -> list[str]:
    for end in wanted:
        if not any(_ends_in(name, end) for name in names):
            ends = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise InputError(
                f"{_MODULES_KEY}: no linear layer below the head is called {end}.{did_you_mean(end, ends)} "
                f"The model has {', '.join(ends)}. Name none to adapt them all.",
                key=_MODULES_KEY,
            )
    return [name for name in names if not wanted or any(_ends_in(name, end) for end in wanted)]


def _ends_in(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


@torch.no_grad()
def merge(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace each adapted or quantized layer by a plain one. A sum is rounded to `dtype` only once."""
    for name, child in list(model.named_children()):
        layer: Any = getattr(child, "base_layer", child)
        if layer is child and not isinstance(layer, NF4Linear):
            merge(child, dtype)
            continue
        weight = layer.dequantized() if isinstance(layer, NF4Linear) else layer.weight
        if layer is not child:
            weight = weight + child.get_delta_weight(_ADAPTER)  # type: ignore[operator]
        if isinstance(layer, NF4Linear):
            layer, weight = _plain_layer(layer), weight.T if layer.is_transposed else weight
        layer.weight = nn.Parameter(weight.to(dtype).contiguous(), requires_grad=False)
        setattr(model, name, layer)
    for name in ("save_pretrained", "peft_config"):
        vars(model).pop(name, None)


def _plain_layer(quantized: NF4Linear) -> Any:
    from transformers.pytorch_utils import Conv1D

    inputs, outputs = quantized.in_features, quantized.out_features
    with torch.device("meta"):
        layer = Conv1D(outputs, inputs) if quantized.is_transposed else nn.Linear(inputs, outputs)
    layer.bias = quantized.bias
    return layer


def _save_merged(model: Any, *arguments: Any, **options: Any) -> Any:
    """`save_pretrained` for a model with adapters, under whose own keys `from_pretrained` would find no weights."""
    same_memory: dict[int, Any] = {id(one): one for one in model.buffers()}
    same_memory |= {id(one): nn.Parameter(one.detach(), requires_grad=False) for one in model.parameters()}
    merged = copy.deepcopy(model, same_memory)
    dtype = next(one.dtype for name, one in model.named_parameters() if ".lora_" in name)
    merge(merged, dtype)
    return cast_parameters(merged, dtype).save_pretrained(*arguments, **options)


def export_adapter(
    model: Any, head: set[nn.Module], base: str, revision: str | None, folder: Path, dtype: torch.dtype
) -> None:
    """Write what `PeftModel.save_pretrained` would. `head` has the modules that train beside the adapters."""
    state = {key: value for key, value in model.state_dict().items() if ".lora_" in key}
    whole = {name: one for name, one in model.named_modules() if one in head and list(one.parameters(recurse=False))}
    state |= dict(chain(*(one.state_dict(prefix=f"{name}.").items() for name, one in whole.items())))
    tensors = {f"base_model.model.{key.replace(f'.{_ADAPTER}.', '.')}": one.to(dtype) for key, one in state.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    adapted = {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
    config = dataclasses.replace(
        model.peft_config[_ADAPTER],
        base_model_name_or_path=base,
        revision=revision,
        task_type="SEQ_CLS" if whole else "CAUSAL_LM",
        target_modules=_shortest_names(model, list(adapted)),
        modules_to_save=sorted(whole) or None,
        fan_in_fan_out=any(
            one.fan_in_fan_out or getattr(one.base_layer, "is_transposed", False) for one in adapted.values()
        ),
        inference_mode=True,
    )
    config.save_pretrained(folder)


def _shortest_names(model: Any, adapted: list[str]) -> list[str]:
    """The layers' last names where those mean no others, since servers such as vLLM expect them."""
    ends = sorted({name.rpartition(".")[2] for name in adapted})
    meant = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in ends]
    return ends if meant == adapted else adapted

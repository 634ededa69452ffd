"""LoRA adapters: adding them to a model, merging them into it, and exporting them for peft."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import nn

from orchestrator.errors import InputError, did_you_mean
from orchestrator.installation import is_installed, require
from orchestrator.tasks.casting import cast_parameters
from orchestrator.tasks.huggingface.experts import expert_parameters
from orchestrator.tasks.huggingface.quantization import NF4Linear, import_kernels
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions, LoraOptions

REFERENCE = "reference"
"""The attribute that holds DPO's frozen copy of a model, where it needs one."""

_MODULES_KEY, _IN_FULL_KEY, _EXPERTS_KEY = (
    f"task.options.lora.{name}" for name in ("modules", "modules_to_save", "experts")
)
_ADAPTER, _IN_FULL = "default", "_orchestrator_modules_to_save"
_FUSED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


def add_adapters(
    model: Any, options: HuggingFaceOptions, head: set[nn.Module], in_full: set[nn.Module], has_values: bool
) -> None:
    """Put LoRA adapters into the model itself, so that its other keys stay, and freeze all but `in_full`."""
    require("LoRA", "peft", key="task.options.method")
    if is_installed("bitsandbytes"):  # before peft does
        import_kernels()
    import peft

    lora, has_narrow_base = options.lora, model.dtype.itemsize == 2
    assert lora is not None
    in_full = in_full | _modules_to_save(model, lora.modules_to_save)
    layers = _linear_layers(model, head | in_full)
    targets, experts = _targets(layers, expert_parameters(model), lora)
    for name in layers if options.quantize else ():
        if not name.endswith("DenseReluDense.wo"):  # T5 casts this layer's input to the type of its weight
            model.set_submodule(name, NF4Linear(model.get_submodule(name), has_values))
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets,
        target_parameters=experts or None,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer, and says so
        try:
            peft.inject_adapter_in_model(config, model)
        except ValueError as error:
            raise InputError(f"{_MODULES_KEY}: {error} Name the layers to adapt.", key=_MODULES_KEY) from None
    for module in in_full:
        module.requires_grad_()
    for parameter in model.parameters():
        if parameter.requires_grad:  # peft has given it the type of its frozen layer
            parameter.data = parameter.data.float()
    for layer in model.modules() if has_narrow_base else ():
        if _is_adapted(layer):  # or each input is widened and narrowed again, and that copy is kept for backward
            layer.cast_input_dtype_enabled = False
    vars(model)[_IN_FULL] = [name for name, module in model.named_modules() if module in in_full]
    model.save_pretrained = partial(save_merged, model)


def _is_adapted(layer: Any) -> bool:
    return hasattr(layer, "lora_A")


def adapts_experts(module: Any) -> bool:
    """Whether it is the wrapper in which peft adapts one parameter of a layer's experts."""
    return hasattr(module, "parameter_name")


def _drop_reference(model: nn.Module) -> None:
    if hasattr(model, REFERENCE):
        delattr(model, REFERENCE)


def embeddings_of(model: Any) -> set[nn.Module]:
    """The modules that have a row for each token."""
    ends = {model.get_input_embeddings(), model.get_output_embeddings()} - {None}
    return _with_tied(model, ends)


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Switch the adapters off by their scaling. peft's own switch would also change which parameters train."""
    scalings = [(layer.scaling, layer.scaling[_ADAPTER]) for layer in cast(Any, model).modules() if _is_adapted(layer)]
    for scaling, _ in scalings:
        scaling[_ADAPTER] = 0.0
    try:
        yield
    finally:
        for scaling, usual in scalings:
            scaling[_ADAPTER] = usual


def _modules_to_save(model: Any, wanted: list[str]) -> set[nn.Module]:
    modules = {name: module for name, module in model.named_modules() if next(module.parameters(), None) is not None}
    for end in wanted:
        if not any(_ends_in(name, end) for name in modules):
            ends = [name.rpartition(".")[2] for name, module in modules.items() if module in embeddings_of(model)]
            hint = did_you_mean(end, {name.rpartition(".")[2] for name in modules})
            message = f"{_IN_FULL_KEY}: the model has no {end}.{hint} Its embeddings are {', '.join(ends)}."
            raise InputError(message, key=_IN_FULL_KEY)
    named = [module for name, module in modules.items() if any(_ends_in(name, end) for end in wanted)]
    return _with_tied(model, {part for module in named for part in module.modules()})


def _with_tied(model: nn.Module, modules: set[nn.Module]) -> set[nn.Module]:
    held = {parameter for module in modules for parameter in module.parameters(recurse=False)}
    return {module for module in model.modules() if held.intersection(module.parameters(recurse=False))}


def _linear_layers(model: Any, head: set[nn.Module]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    layers = ((name, one) for name, one in model.named_modules() if isinstance(one, nn.Linear | Conv1D))
    # Llama 4's router is an nn.Linear that returns several tensors.
    return [name for name, layer in layers if layer not in head and not type(layer).__name__.endswith("Router")]


def _targets(layers: list[str], experts: list[str], lora: LoraOptions) -> tuple[list[str], list[str]]:
    """The linear layers and the experts' parameters to adapt. A name means experts only if no linear layer has it."""
    if lora.experts and not experts:
        raise InputError(f"{_EXPERTS_KEY}: the model has no experts. Set it to false.", key=_EXPERTS_KEY)
    chosen = set(experts if lora.experts else ()) | set(() if lora.modules else layers)
    for end in lora.modules:
        found = [name for name in layers if _ends_in(name, end)]
        if not (found := found or [name for name in experts if _ends_in(name, _FUSED.get(end, end))]):
            ends = list(dict.fromkeys(name.rpartition(".")[2] for name in (*layers, *experts)))
            raise InputError(
                f"{_MODULES_KEY}: no linear layer below the head is called {end}.{did_you_mean(end, ends)} "
                f"The model has {', '.join(ends)}. Name none to adapt them all. Embeddings go in {_IN_FULL_KEY}.",
                key=_MODULES_KEY,
            )
        chosen.update(found)
    if lora.dropout and chosen.intersection(experts):
        key = "task.options.lora.dropout"
        raise InputError(f"{key}: the adapters of experts cannot have dropout. Set it to 0.", key=key)
    return [name for name in layers if name in chosen], [name for name in experts if name in chosen]


def _ends_in(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


@torch.no_grad()
def merge(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace each adapted or quantized layer by a plain one. A sum is rounded to `dtype` only once."""
    _drop_reference(model)
    for name, child in list(model.named_children()):
        if adapts_experts(child):
            setattr(model, name, _merged_experts(child, dtype))
            continue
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


def _merged_experts(wrapper: Any, dtype: torch.dtype) -> Any:
    """The experts' module with its adapters merged in. peft wraps it once for each of its parameters."""
    experts = wrapper.get_base_layer()
    while wrapper is not experts:
        name, weight = wrapper.parameter_name, wrapper.get_param()
        wide = nn.Parameter(weight.to(torch.promote_types(weight.dtype, torch.float32)), requires_grad=False)
        setattr(experts, name, wide)  # whose type the product takes
        setattr(experts, name, nn.Parameter((wide + wrapper.get_delta_weight(_ADAPTER)).to(dtype), requires_grad=False))
        wrapper = wrapper.base_layer
    return experts


def _plain_layer(quantized: NF4Linear) -> Any:
    from transformers.pytorch_utils import Conv1D

    inputs, outputs = quantized.in_features, quantized.out_features
    with torch.device("meta"):
        layer = Conv1D(outputs, inputs) if quantized.is_transposed else nn.Linear(inputs, outputs)
    layer.bias = quantized.bias
    return layer


def save_merged(model: Any, *arguments: Any, **options: Any) -> Any:
    """`save_pretrained` for a model with adapters or a reference, whose keys `from_pretrained` does not know."""
    same_memory: dict[int, Any] = {id(one): one for one in model.buffers()}
    same_memory |= {id(one): nn.Parameter(one.detach(), requires_grad=False) for one in model.parameters()}
    merged = copy.deepcopy(model, same_memory)
    dtype = max((one.dtype for one in model.parameters() if one.is_floating_point()), key=lambda kind: kind.itemsize)
    merge(merged, dtype)
    return cast_parameters(merged, dtype).save_pretrained(*arguments, **options)


def export_adapter(
    model: Any, task_type: str, base: str, revision: str | None, folder: Path, dtype: torch.dtype
) -> None:
    """Write what `PeftModel.save_pretrained` would."""
    _drop_reference(model)
    state = {key: value for key, value in model.state_dict().items() if ".lora_" in key}
    in_full = {name: model.get_submodule(name) for name in vars(model)[_IN_FULL]}
    whole = {name: one for name, one in in_full.items() if list(one.parameters(recurse=False))}
    state |= dict(chain(*(one.state_dict(prefix=f"{name}.").items() for name, one in whole.items())))
    tensors = {
        f"base_model.model.{key.replace(f'.{_ADAPTER}.', '.')}": one.to(dtype, copy=True) for key, one in state.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    adapted = {name: layer for name, layer in model.named_modules() if _is_adapted(layer) and not adapts_experts(layer)}
    config = dataclasses.replace(
        model.peft_config[_ADAPTER],
        base_model_name_or_path=base,
        revision=revision,
        task_type=task_type,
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
    # Beside experts, peft would take gate_proj and up_proj for their fused parameter.
    return ends if meant == adapted and not expert_parameters(model) else adapted

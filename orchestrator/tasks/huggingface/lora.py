"""Low-rank adapters, put into the model itself so that its other keys stay as they are."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.config.huggingface import LoraOptions
from orchestrator.errors import InputError, did_you_mean
from orchestrator.extras import require

_KEY = "task.options.lora.modules"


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

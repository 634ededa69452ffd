"""Mixtures of experts: finding the experts' weights, and the loss that balances the routers' load."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.errors import InputError

ROUTER_KEY = "task.options.router_loss"


def expert_parameters(model: Any) -> list[str]:
    """The names of the parameters that hold one matrix for each expert of a layer."""
    return [name for name, parameter in model.named_parameters() if parameter.ndim == 3 and "experts" in name]


def has_router_loss(config: Any) -> bool:
    """Whether the architecture is one that transformers balances by the loss below."""
    return all(hasattr(config.get_text_config(), name) for name in ("router_aux_loss_coef", "num_experts_per_tok"))


def router_coefficient(config: Any, given: float | str | None) -> float:
    if given and not has_router_loss(config):
        raise InputError(f"{ROUTER_KEY}: a {config.model_type} model has no such loss. Remove it.", key=ROUTER_KEY)
    return float(config.get_text_config().router_aux_loss_coef if given == "auto" else given or 0)


def balance_by_row(router_logits: Sequence[Tensor], top_k: int, membership: Tensor) -> Tensor:
    """Each row's load-balancing loss (Fedus et al. 2021), which is `top_k` where all experts get the same.

    transformers takes it over a whole micro-batch, and so gives another for each size of that.
    """
    with torch.autocast(membership.device.type, enabled=False):
        dtype, experts = torch.promote_types(router_logits[0].dtype, torch.float32), router_logits[0].shape[-1]
        probabilities = chosen = torch.zeros(membership.shape[1], experts, dtype=dtype, device=membership.device)
        for logits in router_logits:
            of_layer = logits.reshape(-1, experts).softmax(1, dtype=dtype)
            probabilities = probabilities + of_layer
            chosen = chosen + torch.zeros_like(chosen).scatter(1, of_layer.topk(top_k).indices, 1.0)
        averaging = membership.to(dtype) / (len(router_logits) * membership.sum(1, keepdim=True))
        return experts * ((averaging @ probabilities) * (averaging @ chosen)).sum(1)

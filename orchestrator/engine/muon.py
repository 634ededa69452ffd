"""`optimizer.name: muon`, which is torch's Muon for the hidden layers' matrices, and AdamW for the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from orchestrator.errors import InputError

Groups = list[dict[str, Any]]

_OF_BOTH, _OF_ADAMW = ("lr", "weight_decay"), ("betas",)


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The layers' weights of two dimensions, but for embeddings, the output layer, and any that is tied to those."""
    matrices = [
        (layer, parameter)
        for layer in model.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if parameter.ndim == 2 and "weight" in name
    ]
    head = getattr(model, "get_output_embeddings", lambda: None)() or (matrices[-1][0] if matrices else None)
    others = {one for layer, one in matrices if layer is head or isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    return {one for _, one in matrices if one not in others}


def muon_with_adamw(
    model: nn.Module,
    given: Sequence[Any],
    options: Mapping[str, Any],
    build: Callable[[type[Optimizer], Groups, dict[str, Any]], Optimizer],
) -> list[Optimizer]:
    """Build Muon and AdamW, and split the `given` parameters or groups between them."""
    hidden, groups = hidden_matrices(model), given if isinstance(given[0], dict) else [{"params": given}]
    of_muon: Groups = []
    of_adamw: Groups = []
    for group in groups:
        members = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        parameters = [member[-1] if isinstance(member, tuple) else member for member in members]
        for part, is_hidden in ((of_muon, True), (of_adamw, False)):
            if own := [parameter for parameter in parameters if (parameter in hidden) == is_hidden]:
                part.append(group | {"params": own})
    if not of_muon:
        message = "optimizer.name: muon is for the matrices of hidden layers, and none trains here. Choose adamw."
        raise InputError(message, key="optimizer.name")
    # With its updates scaled to the size of AdamW's, one learning rate and weight decay suit both.
    own_options: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"} | {
        key: one for key, one in options.items() if key not in _OF_ADAMW
    }
    shared = {key: one for key, one in options.items() if key in _OF_BOTH + _OF_ADAMW}
    return [torch.optim.Muon(of_muon, **own_options), *([build(AdamW, of_adamw, shared)] if of_adamw else [])]

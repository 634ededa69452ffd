"""Summed cross-entropy. transformers' own losses are means, and in float32 whatever the model."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from orchestrator.task import Loss
from orchestrator.tasks.huggingface.batches import IGNORED, Batch
from orchestrator.tasks.huggingface.float64 import keeping_float64


def class_logits(model: Any, batch: Batch) -> Tensor:
    return _logits(model, {name: tensor for name, tensor in batch.items() if name != "labels"})


def classification_loss(model: Any, batch: Batch) -> Loss:
    logits, labels = class_logits(model, batch), batch["labels"]
    outputs = {} if model.training else {"logits": logits, "labels": labels}
    return Loss(cross_entropy(logits, labels, reduction="sum"), len(labels), outputs)


def causal_loss(model: Any, batch: Batch) -> Loss:
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    positions, labels = batch["positions"], batch["labels"].flatten()
    if _takes(model, "logits_to_keep"):  # logits are the largest activation, and a prompt needs none
        logits = _logits(model, inputs | {"logits_to_keep": positions})
    else:
        logits = _logits(model, inputs).take_along_dim(positions[..., None], dim=1)
    total = cross_entropy(logits.flatten(0, 1), labels, ignore_index=IGNORED, reduction="sum")
    count = (labels != IGNORED).sum()
    return Loss(total, count, {} if model.training else {"total": total, "count": count})


def _logits(model: Any, inputs: Batch) -> Tensor:
    with keeping_float64(model):
        logits: Tensor = model(**inputs, **({"use_cache": False} if _takes(model, "use_cache") else {})).logits
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(type(model).forward).parameters

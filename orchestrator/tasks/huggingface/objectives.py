"""The objectives, classification and causal language modelling: how each collates a batch, and its loss.

Batches are padded on the right. Losses are summed here: transformers' own are means, and always in float32.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from orchestrator.task import Loss
from orchestrator.tasks.huggingface.chunked_loss import IGNORED, chunk_size, chunked_cross_entropy, summed_cross_entropy
from orchestrator.tasks.huggingface.data import Example
from orchestrator.tasks.huggingface.model import keeping_float64

Batch = dict[str, Tensor]


def collate_classification(examples: Sequence[Example], padding: int, *, has_types: bool) -> Batch:
    batch = _inputs(examples, padding) | {"labels": torch.tensor([example.label for example in examples])}
    return batch | {"token_type_ids": _padded([example.marks for example in examples], 0)} if has_types else batch


def class_logits(model: Any, batch: Batch) -> Tensor:
    return _logits(model, {name: tensor for name, tensor in batch.items() if name != "labels"})


def classification_loss(model: Any, batch: Batch) -> Loss:
    logits, labels = class_logits(model, batch), batch["labels"]
    outputs = {} if model.training else {"logits": logits, "labels": labels}
    return Loss(cross_entropy(logits, labels, reduction="sum"), len(labels), outputs)


def collate_causal(examples: Sequence[Example], padding: int) -> Batch:
    """Collate a batch in which `labels` are the scored tokens, and `positions` those that they are predicted from.

    They are found here, since finding them on the device would make the host wait.
    """
    scored = [np.flatnonzero(example.marks) for example in examples]
    labels = [np.asarray(example.tokens)[indices] for example, indices in zip(examples, scored, strict=True)]
    positions = _padded([indices - 1 for indices in scored], 0)
    return _inputs(examples, padding) | {"positions": positions, "labels": _padded(labels, IGNORED)}


def causal_loss(model: Any, batch: Batch) -> Loss:
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    positions, labels = batch["positions"], batch["labels"].flatten()
    # Logits are the largest activation, and a prompt needs none.
    if (size := chunk_size(model)) and len(labels) > size:
        with keeping_float64(model):
            hidden = model.base_model(**inputs, use_cache=False)[0]
        scored = hidden.gather(1, positions[..., None].expand(-1, -1, hidden.shape[-1]))
        total = chunked_cross_entropy(model, scored.flatten(0, 1), labels, size)
    elif _takes(model, "logits_to_keep"):
        total = summed_cross_entropy(_logits(model, inputs | {"logits_to_keep": positions}).flatten(0, 1), labels)
    else:
        logits = _logits(model, inputs).take_along_dim(positions[..., None], dim=1)
        total = summed_cross_entropy(logits.flatten(0, 1), labels)
    count = (labels != IGNORED).sum()
    return Loss(total, count, {} if model.training else {"total": total, "count": count})


def _inputs(examples: Sequence[Example], padding: int) -> Batch:
    # The mask comes from the lengths, since the padding token may also be a real one.
    return {
        "input_ids": _padded([example.tokens for example in examples], padding),
        "attention_mask": _padded([np.ones(len(example.tokens)) for example in examples], 0),
    }


def _padded(rows: Sequence[Any], padding: int) -> Tensor:
    block = np.full((len(rows), max(1, *map(len, rows))), padding, np.int64)
    for line, row in zip(block, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(block)


def _logits(model: Any, inputs: Batch) -> Tensor:
    with keeping_float64(model):
        logits: Tensor = model(**inputs, **({"use_cache": False} if _takes(model, "use_cache") else {})).logits
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(type(model).forward).parameters

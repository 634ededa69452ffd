"""Micro-batches of token rows, padded on the right or packed into one, and a causal model's loss on each token."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.tasks.huggingface.attention import RowLengths, packed_inputs
from orchestrator.tasks.huggingface.chunked_loss import IGNORED, chunk_size, chunked_cross_entropy, token_cross_entropy
from orchestrator.tasks.huggingface.float64 import keeping_float64

Batch = dict[str, Any]


class Example(NamedTuple):
    """One item of a dataset."""

    tokens: Any
    marks: Any
    """For each token: whether it is scored or, in classification, its token type."""
    label: int = 0
    """Its class index."""
    boundary: int = 0
    """Where its second sequence starts, if it has two: a source and a target, or a chosen and a rejected row."""

    def sequences(self) -> list["Example"]:
        spans = [slice(self.boundary), slice(self.boundary, None)] if self.boundary else [slice(None)]
        return [Example(self.tokens[span], self.marks[span]) for span in spans]


def padded(rows: Sequence[Any], padding: int) -> Tensor:
    block = np.full((len(rows), max(1, *map(len, rows))), padding, np.int64)
    for line, row in zip(block, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(block)


def padded_inputs(examples: Sequence[Example], padding: int) -> Batch:
    # The mask comes from the lengths, since the padding token may also be a real one.
    return {
        "input_ids": padded([example.tokens for example in examples], padding),
        "attention_mask": padded([np.ones(len(example.tokens)) for example in examples], 0),
    }


def causal_batch(examples: Sequence[Example], *, packs: bool) -> Batch:
    """A batch in which `labels` are the scored tokens, and `positions` those that they are predicted from.

    They are found here, since finding them on the device would make the host wait. No row's first token is scored, so
    none is predicted from the row before it.
    """
    lengths = [len(example.tokens) for example in examples]
    if packs:
        tokens, marks, *_ = zip(*examples, strict=True)
        examples = [Example(np.concatenate(tokens), np.concatenate(marks))]
    scored = [np.flatnonzero(example.marks) for example in examples]
    labels = [np.asarray(example.tokens)[indices] for example, indices in zip(examples, scored, strict=True)]
    batch = {"positions": padded([indices - 1 for indices in scored], 0), "labels": padded(labels, IGNORED)}
    if not packs:
        return batch | padded_inputs(examples, 0)
    return batch | {
        "input_ids": padded([examples[0].tokens], 0),
        "position_ids": padded([np.concatenate([np.arange(length) for length in lengths])], 0),
        "lengths": RowLengths(lengths),
        "bounds": torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)),
    }


def rows_of(batch: Batch) -> list[Tensor]:
    """Each row's own tokens, in a padded batch."""
    lengths = batch["attention_mask"].sum(1).tolist()
    return [tokens[:length] for tokens, length in zip(batch["input_ids"], lengths, strict=True)]


def membership(batch: Batch) -> Tensor:
    """For each row and each place of the flattened `input_ids`, whether a token of that row stands there."""
    places = torch.arange(batch["input_ids"].numel(), device=batch["input_ids"].device)
    if "bounds" in batch:
        starts, ends = batch["bounds"][:-1], batch["bounds"][1:]
    else:
        starts = places[:: batch["input_ids"].shape[1]]
        ends = starts + batch["attention_mask"].sum(1)
    return (starts[:, None] <= places) & (places < ends[:, None])  # type: ignore[no-any-return]


def sum_by_row(batch: Batch, values: Tensor) -> Tensor:
    """Add up values that are laid out as `labels`."""
    return (membership(batch)[:, batch["positions"][0]] * values if "bounds" in batch else values).sum(1)


def causal_inputs(model: Any, batch: Batch) -> Batch:
    if "bounds" not in batch:
        return {name: batch[name] for name in ("input_ids", "attention_mask")}
    layout = packed_inputs(model, batch["position_ids"], batch["lengths"], batch["bounds"])
    return {"input_ids": batch["input_ids"], **layout}


def token_losses(model: Any, batch: Batch, **options: Any) -> tuple[Tensor, Any]:
    """The cross-entropy of each of `labels`, or 0 where there is none, and the model's other outputs."""
    inputs, positions, labels = causal_inputs(model, batch) | options, batch["positions"], batch["labels"].flatten()
    # Logits are the largest activation, and a prompt needs none.
    if (size := chunk_size(model)) and len(labels) > size:
        with keeping_float64(model):
            outputs = model.base_model(**inputs, use_cache=False)
        scored = outputs[0].gather(1, positions[..., None].expand(-1, -1, outputs[0].shape[-1]))
        return chunked_cross_entropy(model, scored.flatten(0, 1), labels, size).view_as(positions), outputs
    if _takes(model, "logits_to_keep"):
        logits = (outputs := forward(model, inputs | {"logits_to_keep": positions})).logits
    else:
        logits = (outputs := forward(model, inputs)).logits.take_along_dim(positions[..., None], dim=1)
    return token_cross_entropy(logits.flatten(0, 1), labels).view_as(positions), outputs


def forward(model: Any, inputs: Batch) -> Any:
    with keeping_float64(model):
        return model(**inputs, **({"use_cache": False} if _takes(model, "use_cache") else {}))


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(type(model).forward).parameters

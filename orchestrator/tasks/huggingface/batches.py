"""Padding a micro-batch to its longest row, on the right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.tasks.huggingface.rows import Example

Batch = dict[str, Tensor]
IGNORED = -100


def for_classification(examples: Sequence[Example], padding: int, *, has_types: bool) -> Batch:
    batch = _inputs(examples, padding) | {"labels": torch.tensor([example.label for example in examples])}
    return batch | {"token_type_ids": _padded([example.marks for example in examples], 0)} if has_types else batch


def for_causal(examples: Sequence[Example], padding: int) -> Batch:
    """`positions` are those from which a scored token is predicted, and `labels` are those tokens.

    They are found here, as on the device that would make the host wait.
    """
    scored = [np.flatnonzero(example.marks) for example in examples]
    labels = [np.asarray(example.tokens)[places] for example, places in zip(examples, scored, strict=True)]
    positions = _padded([places - 1 for places in scored], 0)
    return _inputs(examples, padding) | {"positions": positions, "labels": _padded(labels, IGNORED)}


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

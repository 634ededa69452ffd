"""Refusing an architecture in which a row's result depends on the padding or the rows beside it."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.tasks.huggingface.batches import Example, causal_batch, causal_inputs, forward
from orchestrator.tasks.huggingface.experts import expert_parameters
from orchestrator.tasks.huggingface.state import ObjectiveName, model_error

PACKING_KEY = "task.options.packing"


@torch.no_grad()
def check_padding_is_ignored(model: Any, name: str, objective: ObjectiveName) -> None:
    config = model.config.get_text_config()
    padding = (config.pad_token_id if objective == "classification" else None) or 0
    row = [token for token in range(5, 12) if token not in (padding, getattr(config, "eos_token_id", None))]
    if config.is_encoder_decoder and objective == "classification":  # these classify from the end-of-text token
        row.append(config.eos_token_id)
    decoded = {"decoder_input_ids": torch.tensor([row])} if objective == "seq2seq" else {}

    def logits(extra: int) -> Any:
        tokens, mask = torch.tensor([row + [padding] * extra]), torch.tensor([[1] * len(row) + [0] * extra])
        found = model(input_ids=tokens, attention_mask=mask, **decoded).logits
        return found if objective == "classification" else found[:, : len(row)]

    if not _agree(model, logits(0), logits(1)):
        raise model_error(f"padding changes what {name} computes for a row. Choose another model.")


@torch.no_grad()
def check_packed_rows_stay_apart(model: Any, name: str) -> None:
    def logits(*rows: range) -> Any:
        batch = causal_batch([Example(row, [0] * len(row)) for row in rows], packs=True)
        return forward(model, causal_inputs(model, batch)).logits[0, -len(rows[-1]) :]

    with suppress(Exception):  # a model may fail in any way on positions that it does not expect
        alone, packed = logits(row := range(5, 8)), logits(range(8, 15), row)
        # With small random weights, a leak can pass for rounding. Only experts round a row by the tokens before it.
        is_sealed = expert_parameters(model) or torch.equal(packed, logits(range(9, 16), row))
        has_convolutions = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
        if is_sealed and not has_convolutions and _agree(model, alone, packed):
            return
    raise InputError(
        f"{PACKING_KEY}: {name} does not keep packed rows apart, as no model with convolutions or a recurrent state "
        "does. Set it to false. training.group_by_length saves most of the padding.",
        key=PACKING_KEY,
    )


def _agree(model: Any, alone: Tensor, among_others: Tensor) -> bool:
    rounding = 1e-3 if model.dtype.itemsize > 2 else 5e-2
    return not (alone - among_others).abs().max() > rounding * alone.abs().max() + 1e-5

"""The cross-entropy of a causal model, for a few hundred tokens at a time, so that all logits never exist at once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

IGNORED = -100

_HAS_PLAIN_HEAD = "_orchestrator_has_plain_head"
_MIN_TOKENS, _MIN_LOGITS = 512, 1 << 24  # of a chunk. Smaller products would leave a GPU idle


def chunk_size(model: Any) -> int | None:
    """The tokens in a chunk, or None for a model whose logits only its own `forward` can make."""
    if not vars(model).get(_HAS_PLAIN_HEAD):
        return None
    return max(_MIN_TOKENS, _MIN_LOGITS // int(model.config.get_text_config().vocab_size))


def token_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return cross_entropy(wide, labels, ignore_index=IGNORED, reduction="none")


def chunked_cross_entropy(model: Any, hidden: Tensor, labels: Tensor, size: int) -> Tensor:
    """The cross-entropy of each label, taken `size` tokens at a time.

    `hidden` has a row for each label. A chunk's logits are made again in the backward pass, but for the last's.
    """

    def of_chunk(rows: Tensor, its_labels: Tensor) -> Tensor:
        return token_cross_entropy(_logits(model, rows), its_labels)

    *first, last = zip(hidden.split(size), labels.split(size), strict=True)
    again = partial(checkpoint, of_chunk, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([*(again(*chunk) for chunk in first), of_chunk(*last)])


def _logits(model: Any, hidden: Tensor) -> Tensor:
    """The output layer, and what Granite, Cohere and Gemma do to its result."""
    config, logits = model.config.get_text_config(), model.get_output_embeddings()(hidden)
    if (divisor := getattr(config, "logits_scaling", None)) not in (None, 1):
        logits = logits / divisor
    if (factor := getattr(config, "logit_scale", None)) not in (None, 1):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits  # type: ignore[no-any-return]


def find_plain_head(model: Any) -> None:
    """Note whether `_logits` of the body's output is what the model gives. No weight is read."""
    with suppress(Exception), torch.no_grad():  # a model may put its parts together in any other way
        config = model.config.get_text_config()
        hidden = torch.linspace(-90, 90, 2 * config.hidden_size, device="cpu").view(1, 2, -1)
        output, body, head = _BodyOutput([hidden]), model.base_model, model.get_output_embeddings()
        with _returning(body, lambda *_, **__: output), _returning(head, lambda rows: rows.flip(-1) + 1):
            found = model(input_ids=torch.zeros(1, 2, dtype=torch.long, device="cpu"), use_cache=False).logits
            vars(model)[_HAS_PLAIN_HEAD] = body is not model and torch.equal(found, _logits(model, hidden))


class _BodyOutput(list[Tensor]):
    """Has the last hidden state, by place or by name, and None for all else."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


@contextmanager
def _returning(module: Any, forward: Any) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]

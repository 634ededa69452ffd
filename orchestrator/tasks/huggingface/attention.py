"""Attention for batches that are padded on the right, which never makes the host wait.

transformers reads the padding mask on the host in every forward pass, and passes over the flash kernel if it finds
padding. But under a causal mask no real token sees the padding to its right, so that mask can be left out.
"""

from typing import Any

from orchestrator.tasks.huggingface.base import library

_NAME = "sdpa_right_padded"


def assume_right_padding(model: Any) -> None:
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return
    transformers = library()
    transformers.AttentionInterface.register(_NAME, transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    model.set_attn_implementation(_NAME)


def _mask(**arguments: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    if arguments.get("allow_is_causal_skip"):  # which transformers allows only for a purely causal mask
        arguments["attention_mask"] = None
    return sdpa_mask(**arguments | {"allow_is_bidirectional_skip": False})

"""Attention for the two layouts of a micro-batch: rows that are padded on the right, and packed rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.tasks.huggingface.state import transformers_module
from orchestrator.tasks.pretrained import uses_sdpa

_RIGHT_PADDED, _PACKED = "sdpa_right_padded", "sdpa_packed"  # pickled models hold these names
_ATTENDS_BY_ROW = "_orchestrator_attends_by_row"


class RowLengths:
    """The lengths of packed rows, on the host. It is no container, so that `torch.compile` does not go by them."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.all, self.longest = list(lengths), max(lengths)


def use_quick_attention(model: Any, *, packs: bool) -> None:
    """Switch to attention that knows the layout, and so needs no mask and never makes the host wait.

    transformers reads the padding mask on the host in every forward pass, and skips the flash kernel if it finds
    padding. But under a causal mask no real token sees the padding to its right, so that mask can be left out. For
    packed rows it makes a mask over all pairs of tokens, whose cost is the square of the whole micro-batch.
    """
    if not uses_sdpa(model.config) or not model.is_backend_compatible():
        return
    transformers = transformers_module()
    sdpa = transformers.AttentionInterface()["sdpa"]
    name = _PACKED if packs else _RIGHT_PADDED
    # The rows' number and lengths change with each micro-batch, and would each time be compiled again.
    attend = partial(torch.compiler.disable(_attend_by_row), sdpa) if packs else sdpa
    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(name, _RowMask if packs else _right_padded_mask)
    model.set_attn_implementation(name)
    vars(model)[_ATTENDS_BY_ROW] = packs


def packed_inputs(model: Any, position_ids: Tensor, lengths: RowLengths, bounds: Tensor) -> dict[str, Any]:
    """What keeps a model's attention inside each row. Without a mask, transformers goes by the positions."""
    if not vars(model).get(_ATTENDS_BY_ROW):
        return {"position_ids": position_ids}
    mask = torch.ones_like(position_ids)
    return {"position_ids": position_ids, "attention_mask": mask, "row_lengths": lengths, "row_bounds": bounds}


def _right_padded_mask(**arguments: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    if arguments.get("allow_is_causal_skip"):  # which transformers allows only for a purely causal mask
        arguments["attention_mask"] = None
    return sdpa_mask(**arguments | {"allow_is_bidirectional_skip": False})


class _RowMask:
    """Stands for a model's mask over packed rows. A sliding window is the same in each, so one row's serves all."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._made: dict[int, Tensor | None] = {}

    def of(self, length: int) -> Tensor | None:
        """None where plain causal attention does."""
        if length not in self._made:
            sizes = {"q_length": length, "kv_length": length, "attention_mask": None}
            self._made[length] = _right_padded_mask(**self._arguments | sizes)
        return self._made[length]


def _attend_by_row(
    sdpa: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _RowMask,
    *,
    row_lengths: RowLengths,
    row_bounds: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size] and gives [1, tokens, heads, size], as transformers' own attention does."""
    mask = attention_mask.of(row_lengths.longest)
    is_plain = mask is None and not any(options.get(name) for name in ("dropout", "softcap"))
    if query.is_cuda and is_plain and (flashed := _flash(query, key, value, row_lengths, row_bounds, options)):
        return flashed
    outputs = []
    # Split along the first dimension of [tokens, heads, size], so that the backward pass joins whole blocks.
    split = (one[0].transpose(0, 1).split(row_lengths.all) for one in (query, key, value))
    for length, *parts in zip(row_lengths.all, *split, strict=True):
        own_mask = None if mask is None else mask[..., :length, :length]
        outputs.append(sdpa(module, *(part.transpose(0, 1)[None] for part in parts), own_mask, **options)[0])
    return torch.cat(outputs, dim=1), None


def _flash(
    query: Tensor, key: Tensor, value: Tensor, lengths: RowLengths, bounds: Tensor, options: dict[str, Any]
) -> tuple[Tensor, None] | None:
    """All rows in one call of FlashAttention, or None where the card or the type rules that out."""
    from torch.backends.cuda import SDPAParams, can_use_flash_attention
    from torch.nn.attention.varlen import varlen_attn

    if query.dtype != torch.float64 and torch.is_autocast_enabled("cuda"):
        query, key, value = (one.to(torch.get_autocast_dtype("cuda")) for one in (query, key, value))
    if query.itemsize > 2 or query.shape[-1] % 8 or not torch.backends.cuda.is_flash_attention_available():
        return None
    if not can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, True, True)):
        return None
    query, key, value = (one[0].transpose(0, 1) for one in (query, key, value))
    if (groups := query.shape[1] // key.shape[1]) > 1:  # which torch 2.11 does not do itself
        key, value = (one[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2) for one in (key, value))
    longest, causal = lengths.longest, (-1, 0)
    output = varlen_attn(
        query, key, value, bounds, bounds, longest, longest, scale=options.get("scaling"), window_size=causal
    )
    assert isinstance(output, Tensor)
    return output[None], None

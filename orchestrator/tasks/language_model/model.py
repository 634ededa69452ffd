"""GPT-2, with the names and layouts of transformers' GPT2LMHeadModel, so that weights pass both ways as they are."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.errors import InputError
from orchestrator.tasks.language_model.state import Shape

NO_TARGET = -100

_DEVIATION = 0.02
_ALIGNMENT = 64
_IMPOSSIBLE = -60_000.0  # a logit whose probability is exactly 0, and which float16 can hold


class KVCache:
    """One layer's keys and values for the tokens so far."""

    def __init__(self, context: int) -> None:
        self.length, self._context = 0, context

    def extended(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if not self.length:
            self._both = keys.new_empty(2, *keys.shape[:2], self._context, keys.shape[3])
        start, self.length = self.length, self.length + keys.shape[2]
        self._both[..., start : self.length, :] = torch.stack([keys, values])
        return self._both[0, ..., : self.length, :], self._both[1, ..., : self.length, :]


class Projection(nn.Module):
    """A linear layer whose weight is [in, out], the transpose of `nn.Linear`'s."""

    def __init__(self, inputs: int, outputs: int, deviation: float = _DEVIATION) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs).normal_(std=deviation))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight.T, self.bias)


class Attention(nn.Module):
    def __init__(self, shape: Shape, dropout: float, output_deviation: float) -> None:
        super().__init__()
        self.heads, self.dropout = shape.heads, dropout
        self.c_attn = Projection(shape.width, 3 * shape.width)
        self.c_proj = Projection(shape.width, shape.width, output_deviation)
        self.register_load_state_dict_pre_hook(_refuse_transposed)  # type: ignore[no-untyped-call]

    def forward(self, hidden: Tensor, cache: KVCache | None) -> Tensor:
        parts = self.c_attn(hidden).chunk(3, dim=-1)
        queries, keys, values = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        is_start = cache is None or not cache.length  # after it comes one token at a time, which sees all
        if cache is not None:
            keys, values = cache.extended(keys, values)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, dropout_p=self.dropout if self.training else 0.0, is_causal=is_start
        )
        output: Tensor = self.c_proj(mixed.transpose(1, 2).flatten(2))
        return output


class FeedForward(nn.Module):
    def __init__(self, width: int, output_deviation: float) -> None:
        super().__init__()
        self.c_fc = Projection(width, 4 * width)
        self.c_proj = Projection(4 * width, width, output_deviation)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.c_proj(functional.gelu(self.c_fc(hidden), approximate="tanh"))
        return output


class Block(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        # The residual stream sums two outputs a layer, and its variance should not grow with the depth.
        deviation = _DEVIATION / math.sqrt(2 * shape.layers)
        self.ln_1, self.attn = nn.LayerNorm(shape.width), Attention(shape, dropout, deviation)
        self.ln_2, self.mlp = nn.LayerNorm(shape.width), FeedForward(shape.width, deviation)
        self.drop = nn.Dropout(dropout)

    def forward(self, hidden: Tensor, cache: KVCache | None) -> Tensor:
        hidden = hidden + self.drop(self.attn(self.ln_1(hidden), cache))
        output: Tensor = hidden + self.drop(self.mlp(self.ln_2(hidden)))
        return output


class Transformer(nn.Module):
    def __init__(self, shape: Shape, vocabulary_size: int, dropout: float) -> None:
        super().__init__()
        self.wte, self.wpe = _embedding(vocabulary_size, shape.width), _embedding(shape.context, shape.width)
        self.drop = nn.Dropout(dropout)
        self.h = nn.ModuleList(Block(shape, dropout) for _ in range(shape.layers))
        self.ln_f = nn.LayerNorm(shape.width)

    def forward(self, tokens: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        start = caches[0].length if caches else 0
        if (stop := start + tokens.shape[1]) > self.wpe.num_embeddings:
            raise ValueError(f"{stop:,} tokens do not fit the model's context of {self.wpe.num_embeddings:,}.")
        hidden = self.drop(self.wte(tokens) + self.wpe.weight[start:stop])
        for number, block in enumerate(self.h):
            hidden = block(hidden, caches[number] if caches else None)
        output: Tensor = self.ln_f(hidden)
        return output


class GPT2(nn.Module):
    """The transformer, and an output layer that is tied to its token embedding."""

    def __init__(self, shape: Shape, vocabulary_size: int, dropout: float) -> None:
        super().__init__()
        self.shape = shape
        self.transformer = Transformer(shape, vocabulary_size, dropout)
        self.lm_head = nn.Linear(shape.width, vocabulary_size, bias=False, device="meta")
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, tokens: Tensor) -> Tensor:
        """From ids of shape [batch, length] to logits of shape [batch, length, vocabulary]."""
        logits: Tensor = self.lm_head(self.transformer(tokens))
        return logits

    def summed_loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        # Tensor cores need aligned rows, which 50,257 logits are not. Padding here leaves the weights their shape.
        weight = self.lm_head.weight
        padding = -len(weight) % _ALIGNMENT
        bias = functional.pad(weight.new_zeros(len(weight)), (0, padding), value=_IMPOSSIBLE)
        hidden = self.transformer(tokens).flatten(0, 1)
        logits = functional.linear(hidden, functional.pad(weight, (0, 0, 0, padding)), bias)
        # Cast right at the loss, where torch.compile can fuse it and keep only the 16-bit logits.
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.cross_entropy(logits, targets.flatten(), ignore_index=NO_TARGET, reduction="sum")


def _embedding(rows: int, width: int) -> nn.Embedding:
    table: nn.Embedding = nn.Embedding.from_pretrained(torch.empty(rows, width).normal_(std=_DEVIATION), freeze=False)
    return table


def _refuse_transposed(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
    """Refuse the weights of a GPT-2 made of `nn.Linear`, of which only the square matrices fit."""
    if f"{prefix}c_proj.weight" in state and f"{prefix}c_attn.weight" not in state:
        raise InputError(
            f"task.init_from: {prefix}c_proj.weight fits but {prefix}c_attn.weight does not, so the matrices seem to "
            "be [out, in], as nanoGPT saves them. Transpose every c_attn, c_proj and c_fc weight.",
            key="task.init_from",
        )

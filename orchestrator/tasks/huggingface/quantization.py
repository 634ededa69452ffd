"""QLoRA's frozen layers: weights in 4-bit NormalFloat (Dettmers et al. 2023), with bitsandbytes' kernels.

bitsandbytes' own layer keeps its scales outside its parameters, where they can be neither loaded nor sharded.
"""

import logging
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator import compat
from orchestrator.installation import require
from orchestrator.maths.batching import ceil_divide

BLOCK = 64
"""The weights that share a scale."""


@cache
def import_kernels() -> Any:
    """Import bitsandbytes' functions, with the `kernels` package hidden.

    On some CPUs the import would fetch code from the Hub, for inference alone, and warn where it cannot.
    """
    require("QLoRA", "bitsandbytes", key="task.options.quantize")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hub_kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        with torch.device("cpu"):  # for its tables, since the first model may be built on the meta device
            from bitsandbytes import functional as kernels
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": hub_kernels} if hub_kernels else {})
    return kernels


class NF4Linear(nn.Linear):
    """A frozen linear layer whose `weight` has two 4-bit numbers in each byte. To peft it is an `nn.Linear`."""

    def __init__(self, layer: Any, has_values: bool) -> None:
        """`layer` is an `nn.Linear`, or GPT-2's `Conv1D`, whose weight is the transpose."""
        nn.Module.__init__(self)
        import_kernels()
        self.is_transposed = not isinstance(layer, nn.Linear)
        weight = (layer.weight.T if self.is_transposed else layer.weight).detach()
        self.out_features, self.in_features = weight.shape
        if has_values:
            on_device = weight.contiguous().to("cuda" if torch.cuda.is_initialized() else "cpu")  # 100 times quicker
            codes, state = import_kernels().quantize_4bit(on_device, blocksize=BLOCK, quant_type="nf4")
            codes, scales = codes.flatten().cpu(), state.absmax.cpu()
        else:
            codes = weight.new_empty(ceil_divide(weight.numel(), 2), dtype=torch.uint8)
            scales = weight.new_empty(ceil_divide(weight.numel(), BLOCK), dtype=torch.float32)
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales.view(torch.int32), requires_grad=False)  # as integers, which nothing casts
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_autocast_enabled(kind := inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(kind))
        outputs: Tensor = _Product.apply(inputs, self.weight, self.scales, (self.out_features, self.in_features))  # type: ignore[no-untyped-call]
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)

    def dequantized(self) -> Tensor:
        """The weight in float32, laid out as `nn.Linear`'s."""
        return _dequantize(self.weight, self.scales, (self.out_features, self.in_features), torch.float32)


class _Product(torch.autograd.Function):
    """Dequantizes again for the backward pass, so that only the 4-bit weight is kept for it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, codes: Tensor, scales: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.shape = shape
        return functional.linear(inputs, _dequantize(codes, scales, shape, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (codes, scales), (gradient,) = ctx.saved_tensors, gradients
        return gradient @ _dequantize(codes, scales, ctx.shape, gradient.dtype), None, None, None


def _dequantize(codes: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if dtype == torch.float64:
        with compat.without_function_modes():  # of which one takes every float32 for float64
            return _dequantize(codes, scales, shape, torch.float32).double()
    kernels = import_kernels()
    state = kernels.QuantState(scales.view(torch.float32), shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    weight: Tensor = kernels.dequantize_4bit(codes[:, None], state)
    return weight

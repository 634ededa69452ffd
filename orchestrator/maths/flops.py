"""The FLOPs that training a transformer needs, and the peak FLOPs of GPUs."""

import re

# Dense 16-bit TFLOPS with float32 sums, as NVIDIA rates them. The first name that matches counts.
_PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H100|G?H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A40": 150,
    "A10": 125,
    "A10G": 70,
    "V100-PCIE": 112,
    "V100": 125,
    "T4": 65,
    "RTX 4090(?! Laptop)": 165,
}


def peak_flops(device_name: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if re.search(rf"\b(?:{name})\b", device_name)), None)


def transformer_flops(tokens: float, weights: float, trained_weights: float, layers: int, width: int) -> float:
    """The FLOPs to train on one sequence, given the number of weights in matrix products.

    Each weight multiplies and adds once forward, once backward, and once more for its own gradient. Attention's two
    products are counted whole, as is usual, though a causal mask lets a kernel skip half.
    """
    return tokens * (4 * weights + 2 * trained_weights + 12 * layers * width * tokens)

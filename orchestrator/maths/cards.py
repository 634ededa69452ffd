"""The memory of GPUs, by Ray's names for them."""

import re

# GiB as nvidia-smi shows them. The first name that matches counts, and one that comes in two sizes has the larger.
_GIB = {
    "B300": 268.6,
    "G?B200": 179.1,
    "H200": 140.4,
    "H20": 95.6,
    "H100": 79.6,
    "A100-?40GB?": 40,
    "A100": 80,
    "RTX-?PRO-?6000": 95.6,
    "L40S?|A40|(RTX-?)?A6000": 45,
    "V100-?16GB?": 16,
    "V100|(RTX-?)?5090": 32,
    "(RTX-?)?[34]090": 24,
    "A10G?|L4": 22.5,
    "T4": 15,
}
_RESERVED = 1.5 * 2**30  # for CUDA's context, NCCL and the kernels' workspaces


def memory_of(name: str) -> int | None:
    found = (gib for pattern, gib in _GIB.items() if re.search(rf"\b(?:{pattern})\b", name, re.IGNORECASE))
    return None if (gib := next(found, None)) is None else int(gib * 2**30)


def usable(total_bytes: int) -> int:
    """What is left of a GPU's memory for tensors."""
    return int(total_bytes - min(_RESERVED, total_bytes / 10))

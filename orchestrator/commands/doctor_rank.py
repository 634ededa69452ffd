"""One rank of `doctor`'s all-reduce check, run as a script."""

import sys

import torch
import torch.distributed as dist

_ELEMENTS = 1 << 22  # enough for NCCL to use the paths that gradients take


def add_up(backend: str, rank: int, size: int, store: str) -> None:
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    pattern = (torch.arange(_ELEMENTS, device=device) % 251).float()
    dist.init_process_group(
        backend, f"file://{store}", rank=rank, world_size=size, device_id=device if backend == "nccl" else None
    )
    total = pattern * (rank + 1)
    dist.all_reduce(total)
    is_right = torch.equal(total, pattern * (size * (size + 1) // 2))
    dist.destroy_process_group()
    if not is_right:
        sys.exit("The sum is wrong.")


if __name__ == "__main__":
    try:
        add_up(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    except Exception as error:  # its traceback would push the cause out of the lines that are shown
        sys.exit(f"{type(error).__name__}: {error}")

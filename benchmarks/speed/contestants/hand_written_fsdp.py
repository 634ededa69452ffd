"""An FSDP2 loop for torchrun, as torch's tutorial has it: each block and then the root, and fused AdamW on DTensors."""

import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.speed.clock import count_steps
from benchmarks.speed.contestants.hand_tuned import epochs
from benchmarks.speed.workloads.workload import Objective, load


def main():
    workload, device = load(sys.argv[1]), torch.device("cpu")
    if workload.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if workload.device == "cuda" else "gloo")
    rank, workers, model = dist.get_rank(), dist.get_world_size(), Objective(workload).to(device)
    accumulation, mesh = workload.accumulation(workers), init_device_mesh(device.type, (workers,))
    for unit in [*model.model.transformer.h, model]:
        fully_shard(unit, mesh=mesh)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, workload.adamw["lr"], **workload.adamw["options"], fused=True)
    autocast = torch.autocast("cuda", torch.bfloat16) if device.type == "cuda" else nullcontext()
    count_steps()

    for number, batch in enumerate(workload.tuned_batches(epochs(workload, rank, workers, False), device), 1):
        with autocast:
            loss = model(batch)
        (loss / accumulation).backward()
        if number % accumulation == 0:
            torch.nn.utils.clip_grad_norm_(parameters, workload.clip_grad_norm, foreach=True)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main()

"""The model, data and measurement that both contestants share, and our task. Run under torchrun, it is the DDP loop."""

import json
import re
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import TensorDataset

from orchestrator import GlobalBatchTask, Loss

STEPS, LENGTH, WIDTH, LR = 5, 32, 64, 1e-3


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Embedding(999, WIDTH), nn.TransformerEncoder(layer, 2)) for _ in "ab"
        )

    def forward(self, *views):
        return [normalize(tower(view).mean(1)) for tower, view in zip(self.towers, views, strict=True)]


def pairs(size):
    return torch.randint(999, (2, size, LENGTH), generator=torch.Generator().manual_seed(0))


def summed_loss(a, b, all_a, all_b, first):
    labels = torch.arange(len(a)) + first
    return sum(cross_entropy(10 * q @ keys.T, labels, reduction="sum") for q, keys in ((a, all_b), (b, all_a)))


class Meter:
    """Writes a step's median seconds, and how far the process's peak memory has risen above what it had at first."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")  # which starts the peak afresh
        self.ends, self.before = [], self.peak()

    def peak(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    def end_step(self, model, file):
        self.ends.append(time.perf_counter())
        if len(self.ends) == STEPS and dist.get_rank() == 0:
            seconds = statistics.median(after - before for before, after in pairwise(self.ends))
            norm = torch.nn.utils.get_total_norm([p for name, p in model.named_parameters() if "linear" in name]).item()
            Path(file).write_text(
                json.dumps({"seconds": seconds, "megabytes": self.peak() - self.before, "norm": norm})
            )


class Ours(GlobalBatchTask):
    def __init__(self, size, file):
        self.size, self.file = size, file

    def model(self):
        self.meter = Meter()
        return Towers()

    def dataset(self, split):
        return TensorDataset(*pairs(self.size)) if split == "train" else None

    def embed(self, model, batch):
        return dict(zip("ab", model(*batch), strict=True))

    def joint_loss(self, model, embeddings):
        a, b = embeddings.values()
        return Loss(summed_loss(a, b, a, b, 0), len(a))

    def after_step(self, model, step):
        self.meter.end_step(model, self.file)


def all_gather_loop(size, file):
    """Each rank embeds its share in one pass, and takes the loss of its own rows against the gathered ones."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, rank, workers = nn.parallel.DistributedDataParallel(Towers()), dist.get_rank(), dist.get_world_size()
    optimizer, own = torch.optim.AdamW(model.parameters(), LR, fused=True), pairs(size).chunk(workers, 1)[rank]
    meter = Meter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        a, b = model(*own)
        all_a, all_b = (torch.cat(dist.nn.all_gather(one)) for one in (a, b))
        (summed_loss(a, b, all_a, all_b, rank * len(a)) / len(a)).backward()
        optimizer.step()
        meter.end_step(model, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    all_gather_loop(int(sys.argv[1]), sys.argv[2])

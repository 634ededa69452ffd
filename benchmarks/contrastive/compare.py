"""A contrastive loss over the global batch on 2 CPU workers: a `GlobalBatchTask` beside DDP with an all-gather.

    python benchmarks/contrastive/compare.py

It needs Linux and 6 GB of memory. The contestants take turns, and each figure is the median of the rounds.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from towers import LR, STEPS

TOWERS = Path(__file__).with_name("towers.py")
CASES = [(256, 128), (1024, 128), (4096, 128)]  # the global batch, and our micro-batch


def measure(is_ours, size, micro_batch_size):
    with tempfile.TemporaryDirectory() as folder:
        file, config = Path(folder, "figures.json"), Path(folder, "config.yaml")
        training = {"duration": f"{STEPS} steps", "global_batch_size": size, "micro_batch_size": micro_batch_size}
        settings = {
            "task": {"name": f"{TOWERS.resolve()}:Ours", "options": {"size": size, "file": str(file)}},
            "training": training,
            "optimizer": {"lr": LR},
            "resources": {"workers": 2, "gpus": "none"},
        }
        config.write_text(json.dumps(settings))
        torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", TOWERS, str(size), file]
        command = [sys.executable, "-m", *(["orchestrator", "run", config] if is_ours else torchrun)]
        done = subprocess.run(command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True)
        if done.returncode:
            sys.exit((done.stdout + done.stderr).decode())
        return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| global batch | our memory | DDP's | ratio | our speed, as a fraction of DDP's |\n" + "| --- " * 5 + "|")
    for size, micro_batch_size in CASES:
        runs = [[measure(is_ours, size, micro_batch_size) for is_ours in (True, False)] for _ in range(rounds)]
        assert all(math.isclose(ours["norm"], theirs["norm"], rel_tol=1e-5) for ours, theirs in runs), runs
        ours, theirs = (statistics.median(one["megabytes"] for one in part) for part in zip(*runs, strict=True))
        speed = statistics.median(theirs["seconds"] / ours["seconds"] for ours, theirs in runs)
        print(f"| {size:,} | {ours:,.0f} MB | {theirs:,.0f} MB | {ours / theirs:.2f} | {speed:.2f} |", flush=True)


if __name__ == "__main__":
    main()

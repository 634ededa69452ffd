"""What `tune` spends and finds, beside an exhaustive grid and beside plain Ray Tune with ASHA.

    python benchmarks/tune/speed.py [--data FOLDER] [--seeds 6] [--searches 3]

A plain PyTorch loop runs the grid, ASHA's trials, and every method's choices on fresh seeds.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from task import TRAIN, network, split

import orchestrator
from orchestrator.environment import private_environment

SIZES = [32, 64, 128, 256, 512]
RATES = [1.25e-4 * 2**power for power in range(9)]
TARGET = 0.42
MAX_EXAMPLES = 5 * TRAIN  # for one trial
HERE = Path(__file__).parent


def losses(folder, size, lr, seed):
    """Yield the examples seen and the validation loss, each time that the examples have grown by 12%."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model, (images, labels), held_out = network(), split(folder, "train"), split(folder, "validation")
    optimizer, seen, due = torch.optim.AdamW(model.parameters(), lr, fused=True), 0, 10_000
    for rows in itertools.chain.from_iterable(torch.randperm(TRAIN).split(size) for _ in range(MAX_EXAMPLES // TRAIN)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        seen += size
        if seen >= due:
            due = min(1.12 * seen, MAX_EXAMPLES)
            with torch.no_grad():
                loss = torch.nn.functional.cross_entropy(model(held_out[0]), held_out[1]).item()
            yield seen, loss


def reached(curve):
    """The middle one of the first three evaluations in a row of which two are at the target."""
    return curve[-2][0] if len(curve) > 2 and sum(loss <= TARGET for _, loss in curve[-3:]) >= 2 else None


def cost(folder, size, lr, seed):
    """The examples to the target, or None, and the examples spent."""
    curve = []
    for point in losses(folder, size, lr, seed):
        curve.append(point)
        if reached(curve):
            break
    return reached(curve), curve[-1][0]


def grid(pool, folder, seed):
    tried = {pair: pool.submit(cost, folder, *pair, seed) for pair in itertools.product(SIZES, RATES)}
    choices = {size: min(RATES, key=lambda lr: tried[size, lr].result()[0] or math.inf) for size in SIZES}
    return choices, sum(future.result()[1] for future in tried.values())


def ours(folder, seed):
    with tempfile.TemporaryDirectory() as output:
        overrides = {"tune.batch_sizes": SIZES, "tune.target": TARGET, "task.options.folder": folder}
        result = orchestrator.tune(HERE / "config.yaml", overrides | {"training.seed": seed, "output": output})
        trials = [t["ending"] for t in json.loads(Path(output, "search/search.json").read_text())["trials"]]
    overhead = [trial["seconds"] - trial["training_seconds"] for trial in trials[2:]]  # the first two warm up
    print(f"Seconds of a trial beyond its training: median {statistics.median(overhead):.3f}, most {max(overhead):.3f}")
    return {row.global_batch_size: row.lr for row in result.batch_sizes}, result.examples_spent


def asha(folder, seed, budget):
    """In a process of its own, whose Ray is as private as ours."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        environment = private_environment(Path(scratch))
        environment["PYTHONPATH"] += os.pathsep + str(HERE)
        command = [sys.executable, HERE / "plain_asha.py", folder, str(seed), str(budget), scratch]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        choices, spent = json.loads(Path(scratch, "answer.json").read_text())
    return {int(size): lr for size, lr in choices.items()}, spent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--seeds", type=int, default=6, help="fresh seeds on which each choice is judged")
    parser.add_argument("--searches", type=int, default=3, help="how often each method searches, each with a seed")
    given = parser.parse_args()
    found = {"grid": [], "tune": [], "plain Tune, ASHA": []}
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for seed in range(given.searches):
            found["grid"].append(grid(pool, given.data, seed))
            found["tune"].append(ours(given.data, seed))
            found["plain Tune, ASHA"].append(asha(given.data, seed, found["tune"][-1][1]))
        pairs = {pair for searches in found.values() for choices, _ in searches for pair in choices.items()}
        judged = {pair: [pool.submit(cost, given.data, *pair, 100 + n) for n in range(given.seeds)] for pair in pairs}

    def mean_cost(choices, size):
        """A miss, or a size with no choice, counts as a trial's whole budget."""
        runs = judged[size, choices[size]] if choices.get(size) else []
        return statistics.fmean([run.result()[0] or MAX_EXAMPLES for run in runs] or [MAX_EXAMPLES])

    print(f"\n| method | examples spent | against the grid | {' | '.join(map(str, SIZES))} | cost against the grid's |")
    costs = {name: [statistics.fmean(mean_cost(c, size) for c, _ in found[name]) for size in SIZES] for name in found}
    spent = {name: statistics.fmean(examples for _, examples in searches) for name, searches in found.items()}
    for name in found:
        ratio = statistics.geometric_mean(own / best for own, best in zip(costs[name], costs["grid"], strict=True))
        cells = " | ".join(f"{examples:,.0f}" for examples in costs[name])
        print(f"| {name} | {spent[name]:,.0f} | {spent[name] / spent['grid']:.2f} | {cells} | {ratio:.2f} |")


if __name__ == "__main__":
    main()

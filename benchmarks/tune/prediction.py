"""How well `tune` predicts a run from trials of at most a sixteenth of it.

    python benchmarks/tune/prediction.py tinyshakespeare.txt FOLDER [--only gpt]

FOLDER keeps every result, so the same command goes on. Each method's choice is judged on seeds that no search used.
"""

import argparse
from pathlib import Path
from statistics import fmean

from model import FIRST_FRESH_SEED, STARTS, optuna_with_asha
from runs import Runs, kept_loss, tune
from workloads import workloads

NAMES = ["gpt", "longer-gpt"]
OPTUNA_SEARCHES = 50  # which cost nothing, since every point of the grid is judged
BUDGET, JUDGES = "160%", 2  # what it takes to reach a sixteenth


def compare(runs, name, config):
    """The table's rows for one workload."""
    size, right = config["training"]["global_batch_size"], config["optimizer"]["lr"]
    rates = [right * 2**power for power in range(-2, 3)]

    def judged(point):
        return [runs.train(config, *point, FIRST_FRESH_SEED + seed) for seed in range(JUDGES)]

    def loss(point):
        return fmean(kept_loss(run.result()) for run in judged(point))

    changes = {
        start: {"optimizer.lr": float(f"{right * factor:.3g}"), "tune.budget": BUDGET}
        for start, factor in STARTS.items()
    }
    tuned = {start: runs.start(tune, config, given) for start, given in changes.items()}
    grid = {(size, lr): runs.train(config, size, lr, 0) for lr in rates}
    for point in grid:
        judged(point)
    grid, tuned = ({key: future.result() for key, future in found.items()} for found in (grid, tuned))
    best, examples = min(grid, key=loss), grid[size, right]["examples"]
    budget = fmean(search["examples_spent"] for search in tuned.values())

    yield f"| {name} | grid | {size} | {best[1]:g} | {loss(best):.3f} | | {len(grid)} |"
    for start, search in tuned.items():
        point, expected = tuple(search["recommended"].values()), search["prediction"]["value"]
        told = f"{expected['value']:.2f} ({expected['low']:.2f} to {expected['high']:.2f})" if expected else "declined"
        gap, cost = loss(point) / loss(best) - 1, search["examples_spent"] / examples
        yield f"| | `tune`, from {start} | {point[0]} | {point[1]:g} | {gap:+z.1%} | {told} | {cost:.1f} |"
    peer = [optuna_with_asha(grid, budget, seed) for seed in range(OPTUNA_SEARCHES)]
    gap, chosen = fmean(map(loss, peer)) / loss(best) - 1, sorted(lr for _, lr in peer)
    yield f"| | Optuna, ASHA | {size} | {chosen[0]:g} to {chosen[-1]:g} | {gap:+z.1%} | | {budget / examples:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    given = parser.parse_args()
    (folder := given.folder.resolve()).mkdir(exist_ok=True)
    configs = workloads(folder, given.corpus.resolve(), images=None)
    print("| workload | method | batch | learning rate | final loss | the loss that it expected | cost, in runs |")
    with Runs(folder) as runs:
        for name in given.only:
            print(*compare(runs, name, configs[name]), sep="\n", flush=True)


if __name__ == "__main__":
    main()

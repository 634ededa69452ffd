"""How good a model `tune` finds, and at what cost, beside a full-length grid and beside Optuna with ASHA.

    python benchmarks/tune/model.py tinyshakespeare.txt FOLDER [--only digits mlp]

FOLDER keeps every result, so the same command goes on. Each method's choice is judged on seeds that no search used.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean, stdev

import optuna
from runs import Runs, kept_loss, tune
from workloads import workloads, write_data

STARTS = {"10× low": 0.1, "right": 1, "10× high": 10}
# How often each method searches, and on how many other seeds a choice is judged. The cheap workloads are the noisy.
SEEDS = {
    "digits": (5, 10),
    "diabetes": (5, 10),
    "mlp": (1, 10),
    "cnn": (1, 4),
    "lora": (1, 8),
    "tiny-gpt": (1, 4),
    "gpt": (1, 2),
}
FIRST_FRESH_SEED, OPTUNA_SEARCHES = 100, 5


def optuna_with_asha(grid, budget, seed):
    """Optuna's choice among the grid's points, whose curves it replays. A pruned trial pays for its part."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sizes, rates = (sorted({*values}) for values in zip(*grid, strict=True))
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=10, reduction_factor=3)
    study, paid = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner), {}

    def point(trial):
        return sizes[trial.params["size"]], rates[trial.params["rate"]]

    def objective(trial):
        trial.suggest_int("size", 0, len(sizes) - 1), trial.suggest_int("rate", 0, len(rates) - 1)
        run = grid[point(trial)]
        for share, loss in run["curve"]:
            paid[point(trial)] = max(paid.get(point(trial), 0), share * run["examples"])  # no point is paid for twice
            trial.report(loss, round(100 * share))
            if share < 1 and trial.should_prune():
                raise optuna.TrialPruned
        return kept_loss(run)

    def stop_at_the_budget(study, _):
        if sum(paid.values()) >= budget:
            study.stop()

    study.optimize(objective, n_trials=200, callbacks=[stop_at_the_budget])
    return point(study.best_trial)


def compare(runs, name, config):
    """The table's rows for one workload."""
    (searches, judges), size, right = SEEDS[name], config["training"]["global_batch_size"], config["optimizer"]["lr"]
    sizes, rates = [size // 2, size, size * 2], [right * 2**power for power in range(-4, 5)]
    grids = [{(b, lr): runs.train(config, b, lr, seed) for b in sizes for lr in rates} for seed in range(searches)]
    starts = {start: float(f"{right * factor:.3g}") for start, factor in STARTS.items()}
    tuned = {
        start: [runs.start(tune, config, {"optimizer.lr": lr, "training.seed": seed}) for seed in range(searches)]
        for start, lr in starts.items()
    }
    grids = [{point: run.result() for point, run in grid.items()} for grid in grids]
    tuned = {start: [search.result() for search in found] for start, found in tuned.items()}

    def judged(points):
        """For each fresh seed, the runs of these choices."""
        return [[runs.train(config, *point, FIRST_FRESH_SEED + seed) for point in points] for seed in range(judges)]

    def losses(by_seed):
        return [fmean(kept_loss(run.result()) for run in choices) for choices in by_seed]

    spent = {start: fmean(search["examples_spent"] for search in found) for start, found in tuned.items()}
    budget = fmean(spent.values())
    chosen = judged([min(grid, key=lambda point: kept_loss(grid[point])) for grid in grids])
    peer = judged([optuna_with_asha(grids[n % searches], budget, n) for n in range(OPTUNA_SEARCHES)])
    own = {start: judged([(size, lr)]) for start, lr in starts.items()}
    ours = {start: judged([tuple(one["recommended"].values()) for one in found]) for start, found in tuned.items()}

    def against_the_grid(by_seed):
        gaps = [100 * (one - other) / fmean(best) for one, other in zip(losses(by_seed), best, strict=True)]
        return f"{fmean(gaps):+z.1f} ± {stdev(gaps) / math.sqrt(judges):.1f}"

    best, grid_cost = losses(chosen), fmean(sum(run["examples"] for run in grid.values()) for grid in grids)
    yield f"| {name} | grid | | {fmean(best):.3f} | 1 |"
    for start in starts:
        cells = against_the_grid(own[start]), against_the_grid(ours[start]), f"{spent[start] / grid_cost:.2f}"
        yield f"| | `tune`, from {start} | {' | '.join(cells)} |"
    yield f"| | Optuna, ASHA | | {against_the_grid(peer)} | {budget / grid_cost:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--only", nargs="+", choices=SEEDS, default=[*SEEDS])
    given = parser.parse_args()
    (folder := given.folder.resolve()).mkdir(exist_ok=True)
    write_data(folder, given.corpus)
    configs = workloads(folder, given.corpus.resolve(), given.images)
    print("Validation loss in percent above that of the grid's choice, ± its standard error over the fresh seeds.")
    print("| workload | method | before | after | cost |")
    with Runs(folder) as runs:
        for name in given.only:
            print(*compare(runs, name, configs[name]), sep="\n", flush=True)


if __name__ == "__main__":
    main()

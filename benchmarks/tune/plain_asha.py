"""Random search with ASHA over batch size and rate, as Ray Tune's tutorials write it. speed.py runs this."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from speed import MAX_EXAMPLES, RATES, SIZES, losses, reached

folder, seed, budget, scratch = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
latest = {}


def trial(config):
    curve = []
    for examples, loss in losses(folder, config["size"], config["lr"], seed):
        curve.append((examples, loss))
        tune.report({"examples": examples, "loss": loss, "cost": reached(curve) or 0})
        if reached(curve):
            return


class Budget(tune.Stopper):
    def __call__(self, trial_id, result):
        latest[trial_id] = result
        return False

    def stop_all(self):
        return sum(result["examples"] for result in latest.values()) >= budget


ray.init(address="local", include_dashboard=False, _temp_dir=scratch, object_store_memory=2**28)
np.random.seed(seed)
scheduler = ASHAScheduler("examples", "loss", "min", max_t=MAX_EXAMPLES, grace_period=10_000, reduction_factor=3)
tune.Tuner(
    trial,
    param_space={"size": tune.choice(SIZES), "lr": tune.loguniform(RATES[0], RATES[-1])},
    tune_config=tune.TuneConfig(num_samples=-1, max_concurrent_trials=2, scheduler=scheduler, reuse_actors=True),
    run_config=tune.RunConfig(storage_path=scratch, stop=Budget(), verbose=0),
).fit()

ranked = sorted(latest.values(), key=lambda result: (result["cost"] or math.inf, result["loss"]), reverse=True)
choices = {result["config"]["size"]: result["config"]["lr"] for result in ranked}
Path(scratch, "answer.json").write_text(json.dumps([choices, sum(result["examples"] for result in ranked)]))

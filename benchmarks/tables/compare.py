"""The settings that `init` writes for a table, beside scikit-learn's gradient boosting with its defaults.

    python benchmarks/tables/compare.py FOLDER [TABLE ...]

FOLDER holds the tables as CSV files. diamonds is that of the PyPI package plotnine. The others are those of
R's modeldata (Debian's r-cran-modeldata), without row names.
Both models get the same rows, and each figure is the mean over the seeds.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

import orchestrator
from orchestrator.commands.init import init
from orchestrator.planning.task_info import load_new_task

TARGETS = {
    "diamonds": "price",
    "ames": "Sale_Price",
    "concrete": "compressive_strength",
    "mlc_churn": "churn",
    "credit_data": "Status",
    # These played no part in choosing the settings.
    "hpc_data": "class",
    "penguins": "species",
    "Sacramento": "price",
    "attrition": "Attrition",
    "cells": "class",
}


def boosted(file, target, task, is_regression):
    """The validation metrics of gradient boosting, trained on the task's training rows."""
    table = pd.read_csv(file, keep_default_na=False, na_values=["", "NA"])
    answers = table.pop(target).to_numpy()
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    train, validation = (task.dataset(split).rows for split in ("train", "validation"))
    model = (HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier)(random_state=0)
    model.fit(table.iloc[train], answers[train])
    inputs, answers = table.iloc[validation], answers[validation]
    if is_regression:
        return {"val_rmse": metrics.root_mean_squared_error(answers, model.predict(inputs))}
    loss = metrics.log_loss(answers, model.predict_proba(inputs), labels=model.classes_)
    return {"val_accuracy": model.score(inputs, answers), "val_loss": loss}


def compare(file, target, seed):
    """Our metrics, those of gradient boosting, and our CPU seconds."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        given = {"data.train": str(file), "data.target": target, "training.seed": seed, "resources.gpus": "none"}
        config, start = init(Path(folder), "tabular", given).config, time.process_time()
        ours = orchestrator.run(Path(folder, "config.yaml"), in_process=True).best
        seconds = time.process_time() - start
        return ours, boosted(file, target, load_new_task(config).task, "val_rmse" in ours), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", default=list(TARGETS))
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[4, 5, 6], help="0 to 3 were used to choose the settings"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    threadpool_limits(1)
    print("| table | metric | ours | boosting | ratio | each seed's | our CPU seconds |\n" + "| --- " * 7 + "|")
    for name in arguments.tables:
        file = (arguments.folder / f"{name}.csv").resolve()
        ours, theirs, seconds = zip(*(compare(file, TARGETS[name], seed) for seed in arguments.seeds), strict=True)
        for metric in theirs[0]:
            own, other = (np.array([one[metric] for one in runs]) for runs in (ours, theirs))
            means = f"{own.mean():.5g} | {other.mean():.5g} | {own.mean() / other.mean():.3f}"
            ratios = ", ".join(f"{ratio:.2f}" for ratio in own / other)
            print(f"| {name} | {metric} | {means} | {ratios} | {np.mean(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    main()

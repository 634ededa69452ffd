"""Whole runs and searches, one on each core. Their results are kept, so that a benchmark can be stopped and go on."""

import contextlib
import hashlib
import io
import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context

import torch

import orchestrator


def train(config, changes, output):
    """The validation loss at each evaluation, by the share of the run that was done, and the examples taken."""
    with contextlib.suppress(orchestrator.TrainingError):  # it diverged
        orchestrator.run(config | {"output": str(output)}, changes, in_process=True)
    plan, result = (json.loads((output / name).read_text()) for name in ("plan.json", "result.json"))
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    curve = [(row["step"] / plan["total_steps"], row["val_loss"]) for row in rows if row.get("val_loss") is not None]
    shutil.rmtree(output)
    return {"curve": curve, "examples": result["examples"]}


def tune(config, changes, output):
    return asdict(orchestrator.tune(config | {"output": str(output)}, changes, in_process=True))


def _kept(folder, function, *arguments):
    digest = hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()[:16]
    if not (file := folder / f"{function.__name__}-{digest}.json").exists():
        torch.set_num_threads(1)
        with contextlib.redirect_stdout(io.StringIO()):
            found = function(*arguments, file.with_suffix(""))
        file.write_text(json.dumps(found | {"arguments": arguments}))
    return json.loads(file.read_text())


class Runs(ProcessPoolExecutor):
    def __init__(self, folder):
        super().__init__(mp_context=get_context("spawn"))
        self._folder, self._started = folder, {}

    def start(self, function, config, changes):
        """A future of what `train` or `tune` returns."""
        key = json.dumps([function.__name__, config, changes], sort_keys=True)
        if key not in self._started:
            self._started[key] = self.submit(_kept, self._folder, function, config, changes)
        return self._started[key]

    def train(self, config, size, lr, seed):
        settings = {"training.global_batch_size": size, "optimizer.lr": float(f"{lr:.4g}"), "training.seed": seed}
        return self.start(train, config | {"optimizer": config["optimizer"] | {"lr": 0}}, settings)


def kept_loss(run):
    """That of the weights which the run keeps."""
    return min((loss for _, loss in run["curve"]), default=float("inf"))

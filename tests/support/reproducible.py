"""Configs with `training.reproducible`, and all that should be equal between their runs."""

import hashlib
from pathlib import Path

from tests.support.runs import rows, toy


def reproducible(task, output, options=None, training=None, optimizer=None, **sections):
    """In float32, with up to 5 micro-batches in a step, clipping, AdamW and evaluations."""
    defaults = {"reproducible": True, "precision": "float32", "global_batch_size": 10, "micro_batch_size": 2}
    sections["training"] = defaults | {"clip_grad_norm": 0.5} | (training or {})
    sections["optimizer"] = {"name": "adamw", "lr": 0.01} | (optimizer or {})
    return toy(task, output, options, **({"evaluation": {"every": "2 steps"}} | sections))


def bits(config):
    """The checksums of the best model's file and of the last's, and every figure that was logged but the speed."""
    output = Path(config["output"])
    files = [folder / "model.safetensors" for folder in (output, max(output.glob("checkpoints/step-*")))]
    logged = [[item for item in row.items() if item[0] != "tokens_per_second"] for row in rows(output)]
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files], logged

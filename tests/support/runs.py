"""Making configs for the toy tasks, and reading what a run left."""

import json
import re
from pathlib import Path

from safetensors.torch import load_file

from orchestrator.config.loading import load_config
from orchestrator.launch.job import Job
from orchestrator.planning.devices import Devices
from orchestrator.planning.plan import resolve
from orchestrator.planning.task_info import inspect_task, load_new_task
from orchestrator.storage.paths import StoragePath

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits/config.yaml"
PRETEND_GPU = Path(__file__).with_name("pretend_gpu")
TOYS = Path(__file__).with_name("toys.py")


def toy(task, output, options=None, **sections):
    """A config that trains a toy for 6 steps in float64 on CPUs, with any section's settings changed.

    `task` is a class in toys.py, or file.py:Class for a file beside that.
    """
    defaults = {
        "training": {"duration": "6 steps", "global_batch_size": 8, "precision": "float64", "log_every": "1 step"},
        "optimizer": {"name": "sgd", "lr": 0.1},
        "resources": {"gpus": "none"},
    }
    merged = {name: defaults.get(name, {}) | sections.get(name, {}) for name in defaults | sections}
    name = f"{TOYS.parent}/{task}" if ":" in task else f"{TOYS}:{task}"
    return {"task": {"name": name, "options": options or {}}, "output": str(output), **merged}


def written(config, path):
    path.write_text(json.dumps(config, indent=1))
    return path


def job_for(values, workers, device="cpu"):
    config, _ = load_config(values)
    StoragePath.of(config.output).mkdir()
    info = inspect_task(load_new_task(config), config)
    return Job(config, resolve(config, info, Devices(workers, device)), info.folders, info.data_state, Path.cwd())


def weights(output):
    return load_file(Path(output, "model.safetensors"))


def last_weights(output):
    """Those of the newest checkpoint, where `weights` are the best. Format 2 leaves out the frozen ones."""
    (file,) = max(Path(output, "checkpoints").glob("step-*")).glob("model*.safetensors")
    return load_file(file)


def recipe(output, task="Recipe", training=None, evaluation=None, **options):
    """A config for a task of recipes.py."""
    return toy(f"recipes.py:{task}", output, options, training=training or {}, evaluation=evaluation or {})


def hooked(output, task, options=None, **sections):
    """A config for a task of hooked.py, in micro-batches of 3."""
    sections["training"] = {"micro_batch_size": 3} | sections.get("training", {})
    return toy(f"hooked.py:{task}", output, options, **sections)


def result(output):
    return json.loads(Path(output, "result.json").read_text())


def timed_rows(output):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def rows(output):
    """Without the clock, so that two runs' can be compared."""
    return [{name: value for name, value in row.items() if name != "seconds"} for row in timed_rows(output)]


def released_rows(run):
    """Without the speed, and the figures that format 1's release did not log."""
    return [{key: row[key] for key in row if key not in ("tokens_per_second", "grad_norm")} for row in rows(run)]


def resumed_at(printed):
    """The steps that a run said it went on from."""
    return [int(step) for step in re.findall(r"Resuming\D*(\d+)", printed)]


def column(output, name):
    return [row[name] for row in timed_rows(output) if name in row]

"""How each contestant is started.

Ours has its default settings, logging and checkpoints, and no validation split. No peer evaluates or saves. Accelerate,
Lightning and Ray Train are used as their tutorials use them: with a DataLoader and the default flags of DDP and AdamW.
"""

import json
import pickle
from pathlib import Path

from benchmarks.speed.processes import free_port

PEERS = {
    "hand-tuned": "hand-tuned DDP",
    "sorted": "hand-tuned DDP that sorts by length",
    "accelerate": "Accelerate",
    "lightning": "Lightning",
    "ray-train": "Ray Train",
}
OURS = {"ours": False, "reproducible": True}

_HERE = Path(__file__).resolve().parent
_SCRIPTS = {
    "hand-tuned": ["hand_tuned"],
    "sorted": ["hand_tuned", "--sort"],
    "hand-tuned-on-ray": ["with_ray_train", "--hand-tuned"],
    "fsdp": ["hand_written_fsdp"],
    "accelerate": ["with_accelerate"],
    "lightning": ["with_lightning"],
    "ray-train": ["with_ray_train"],
}
# `accelerate launch` needs MPI for several CPU workers, and is torchrun on GPUs.
_UNDER_TORCHRUN = ("hand_tuned", "hand_written_fsdp", "with_accelerate")


def command(name, workload, workers, folder):
    """Python's arguments, to be run in `folder`."""
    if name in OURS:
        (folder / "config.yaml").write_text(json.dumps(_config(workload, workers, OURS[name])))
        return ["-m", "orchestrator", "run", "config.yaml"]
    script, *flags = _SCRIPTS[name]
    (folder / "workload").write_bytes(pickle.dumps(workload))
    arguments = ["-m", f"{__package__}.{script}", folder / "workload", workers, *flags]
    if script not in _UNDER_TORCHRUN:
        return arguments
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={workers}", *meeting, *arguments]


def _config(workload, workers, is_reproducible):
    config = workload.config()
    config["training"] = config.get("training", {}) | {
        "duration": "10M steps",  # the benchmark ends it long before
        "global_batch_size": workload.global_batch_size,
        "micro_batch_size": workload.micro_batch_size,
        "precision": "bfloat16" if workload.device == "cuda" else "float32",
        "clip_grad_norm": workload.clip_grad_norm,
    }
    if is_reproducible:
        config["training"]["reproducible"] = True
    return config | {
        "optimizer": {"name": f"{_HERE / 'counted.py'}:AdamW", **workload.adamw},
        "resources": {"workers": workers, "gpus": "auto" if workload.device == "cuda" else "none"},
    }

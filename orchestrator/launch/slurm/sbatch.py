"""Writing the batch script for a run or a search, and submitting it with `sbatch`."""

import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError
from orchestrator.launch.slurm.rendezvous import MAKE_SECRET

_TASKS_HINT = "--gpus-per-node, or for CPU tasks resources.workers=N"
# The options that decide the tasks, their CPUs and the warning's time, each with what the user should give instead.
_RESERVED = {
    "--time": "--time",
    "--nodes": "--nodes",
    "--cpus-per-gpu": "resources.cpus_per_worker=N",
    "--tres-per-task": "--gpus-per-node and resources.cpus_per_worker=N",
    **dict.fromkeys(("--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"), "--gpus-per-node"),
    **dict.fromkeys(("--ntasks-per-node", "--tasks-per-node", "--ntasks-per-gpu"), _TASKS_HINT),
}

_WARNING_SECONDS = 300
_CPUS_PER_GPU = 4  # the training thread shares them with Ray, NCCL, the loader and the saving thread
_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", re.ASCII)
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True)
class Request:
    """What the user asks SLURM for."""

    nodes: int = 1
    gpus_per_node: str | None = None
    time: str | None = None
    partition: str | None = None
    others: Sequence[str] = ()
    """More options for sbatch. They come last, and so win."""


def batch_script(name: str, arguments: Sequence[str], resources: ResourcesConfig, request: Request) -> str:
    """The script that runs `python -m orchestrator` with these arguments in each task."""
    if resources.address:
        message = "resources.address: the job's own tasks would idle. Add resources.address=null to train on them."
        raise InputError(message, key="resources.address")
    _check_not_reserved(request.others)
    tasks = _tasks_per_node(resources, request)
    if request.nodes * tasks == 1:  # an ordinary run, which would hold the job to another machine's devices
        if resources.workers not in ("auto", 1):
            arguments = [*arguments, "resources.workers=auto"]
        if isinstance(resources.gpus, list):
            arguments = [*arguments, "resources.gpus=auto"]
    limits = {"--time": request.time, "--sbatch=--time-min": _last_value(request.others, "--time-min")}
    warning = min([_WARNING_SECONDS, *(_seconds(limit, option) // 4 for option, limit in limits.items() if limit)])
    values = {
        "job-name": re.sub(r"[^\w.-]", "_", name, flags=re.ASCII),
        "partition": request.partition,
        "nodes": request.nodes,
        "ntasks-per-node": tasks,
        "gpus-per-node": request.gpus_per_node,
        "cpus-per-task": _cpus_per_task(resources, request),
        "time": request.time,
        "signal": f"USR1@{warning}",
        "open-mode": "append",
    }
    options = [*(f"--{key}={value}" for key, value in values.items() if value is not None), "--requeue"]
    secret = ["# With this, the hosts' tasks know each other from other users'.", MAKE_SECRET]
    lines = [
        "#!/bin/bash",
        *map(_directive, [*options, *request.others]),
        "",
        "set -euo pipefail",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *(secret if request.nodes > 1 else []),
        "# Only what srun starts gets the warning, and some versions of it forget --cpus-per-task.",
        'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" ' + shlex.join([sys.executable, "-m", "orchestrator", *arguments]),
    ]
    return "\n".join(lines) + "\n"


def submit(script: str) -> int:
    """Queue the script, and return the job's id."""
    # From inside another job, that one's memory, CPU binding and step would reach the new job's srun.
    variables = {
        name: value
        for name, value in os.environ.items()
        if "SLURM_JOB_ID" not in os.environ or not name.startswith("SLURM_") or name in _CLIENT_VARIABLES
    }
    try:
        done = subprocess.run(["sbatch", "--parsable"], input=os.fsencode(script), env=variables, capture_output=True)
    except FileNotFoundError:
        raise InputError("--submit: sbatch is not on the PATH. Run this on the cluster's login node.") from None
    stderr = done.stderr.decode(errors="replace")
    if done.returncode or not (job := re.search(rb"(?m)^(\d+)(;.*)?$", done.stdout)):
        message = f"SLURM did not queue the job.\n{stderr.strip()}"
        if "node configuration is not available" in stderr or "CPU count" in stderr:
            message += "\nIf the nodes have fewer CPUs than the script asks for, add --sbatch=--cpus-per-task=N."
        raise InputError(message)
    sys.stderr.write(stderr)
    return int(job[1])


def _check_not_reserved(options: Sequence[str]) -> None:
    for option in options:
        name = option.partition("=")[0]
        for reserved, hint in _RESERVED.items():
            if len(name) > len("--") and reserved.startswith(name):  # sbatch takes any prefix of a name
                raise InputError(
                    f"--sbatch={option} would not agree with the rest of the script. Use {hint} in its place."
                )


def _last_value(options: Sequence[str], name: str) -> str | None:
    return next((option.partition("=")[2] for option in reversed(options) if option.startswith(f"{name}=")), None)


def _gpus_in_gres(options: Sequence[str]) -> str | None:
    """The GPUs that --gres asks for, as a value for --gpus-per-node. Some sites take only --gres."""
    entries = (_last_value(options, "--gres") or "").split(",")
    asked = [found[1] or "" for entry in entries if (found := re.fullmatch(r"(?:gres[:/])?gpu(?::(.*))?", entry))]
    counts = [entry.rpartition(":")[2] for entry in asked]
    return str(sum(int(count) if count.isdecimal() else 1 for count in counts)) if asked else None


def _cpus_per_task(resources: ResourcesConfig, request: Request) -> int:
    has_gpus = request.gpus_per_node is not None or _gpus_in_gres(request.others)
    return _CPUS_PER_GPU if has_gpus and resources.cpus_per_worker == 1 else resources.cpus_per_worker


def _tasks_per_node(resources: ResourcesConfig, request: Request) -> int:
    in_gres = _gpus_in_gres(request.others)
    if in_gres and request.gpus_per_node is not None:
        raise InputError("--gpus-per-node and --sbatch=--gres both ask for GPUs. Give one of them.")
    if (gpus := in_gres or request.gpus_per_node) is None:
        if isinstance(resources.gpus, list):
            message = "resources.gpus: the config wants GPUs. Give --gpus-per-node, or resources.gpus=none for CPUs."
            raise InputError(message, key="resources.gpus")
        return math.ceil((resources.max_workers or 1) / request.nodes)
    if not (found := re.fullmatch(r"(?:[\w.-]+:)?([1-9]\d*)", gpus, re.ASCII)):
        option = "--sbatch=--gres" if in_gres else "--gpus-per-node"
        raise InputError(f"{option}: expected a count, as in 4 or a100:4, not {gpus!r}.")
    if resources.gpus == "none":
        message = "resources.gpus: with none, the job's GPUs would idle. Add resources.gpus=auto to train on them."
        raise InputError(message, key="resources.gpus")
    return int(found[1])


def _seconds(time: str, option: str) -> int:
    """Parse a time limit as SLURM does: after days the first field is hours, and two alone are minutes and seconds."""
    if found := _TIME.fullmatch(time):
        days, fields = found[1], [int(field) for field in found[2].split(":")]
        units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
        if seconds := int(days or 0) * 86400 + sum(field * unit for field, unit in zip(fields, units, strict=False)):
            return seconds
    raise InputError(f"{option}: expected minutes, H:MM:SS or D-HH:MM:SS, as in 90 or 4:00:00, not {time!r}.")


def _directive(option: str) -> str:
    """The #SBATCH line for an option, quoted by sbatch's rules, which are not the shell's."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][a-z-]*", name) or not value.isprintable() or (equals and not value):
        raise InputError(f"{option!r} is no option for sbatch. Write one on one line, as in --sbatch=--account=lab.")
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {name}{equals}{value}"

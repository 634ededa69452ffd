"""A batch script for one run or search, and submitting it.

The user's own options for sbatch, where they bear on those that the script sets.

Putting the job back in the queue, once the warning of its time limit has stopped a run.

A job's `--restart` must happen once, however early or often the job is requeued.
"""

import math
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError
from orchestrator.launch.environment import in_slurm_job
from orchestrator.launch.signals import received_signals
from orchestrator.launch.slurm.allocation import own_job
from orchestrator.launch.slurm.rendezvous import MAKE_SECRET
from orchestrator.storage.paths import StoragePath
from orchestrator.store.formats import DamagedFile, read_versioned, write_versioned

_TASKS = "--gpus-per-node, or for CPU tasks resources.workers=N"
_OURS = {
    "--time": "--time",
    "--nodes": "--nodes",
    "--cpus-per-gpu": "resources.cpus_per_worker=N",
    "--tres-per-task": "--gpus-per-node and resources.cpus_per_worker=N",
    **dict.fromkeys(("--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"), "--gpus-per-node"),
    **dict.fromkeys(("--ntasks-per-node", "--tasks-per-node", "--ntasks-per-gpu"), _TASKS),
}

_WARNING_SECONDS = 300
_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", re.ASCII)
_SETTINGS_OF_CLIENTS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def check_none_is_ours(options: Sequence[str]) -> None:
    """The count of tasks, their CPUs and the warning follow from these. sbatch takes any start of a name."""
    for option in options:
        name = option.partition("=")[0]
        if len(name) > len("--") and (ours := next((_OURS[full] for full in _OURS if full.startswith(name)), None)):
            raise InputError(f"--sbatch={option} would not agree with the rest of the script. Use {ours} in its place.")


def last_value(options: Sequence[str], name: str) -> str | None:
    return next((option.partition("=")[2] for option in reversed(options) if option.startswith(f"{name}=")), None)


def gpus_in_gres(options: Sequence[str]) -> str | None:
    """As --gpus-per-node would say it. Some sites take only --gres."""
    entries = (last_value(options, "--gres") or "").split(",")
    asked = [found[1] or "" for entry in entries if (found := re.fullmatch(r"(?:gres[:/])?gpu(?::(.*))?", entry))]
    counts = [entry.rpartition(":")[2] for entry in asked]
    return str(sum(int(count) if count.isdecimal() else 1 for count in counts)) if asked else None


@dataclass(frozen=True)
class Request:
    nodes: int = 1
    gpus_per_node: str | None = None
    time: str | None = None
    partition: str | None = None
    others: Sequence[str] = ()
    """More options for sbatch. They come last, and so win."""


def batch_script(name: str, arguments: Sequence[str], resources: ResourcesConfig, request: Request) -> str:
    """`arguments` follow `python -m orchestrator`."""
    if resources.address:
        message = "resources.address: the job's own tasks would idle. Add resources.address=null to train on them."
        raise InputError(message, key="resources.address")
    check_none_is_ours(request.others)
    tasks = _tasks_per_node(resources, request)
    if request.nodes * tasks == 1:  # an ordinary run, which would hold the job to another machine's devices
        arguments = [*arguments, *["resources.workers=auto"] * (resources.workers not in ("auto", 1))]
        arguments = [*arguments, *["resources.gpus=auto"] * isinstance(resources.gpus, list)]
    limits = {"--time": request.time, "--sbatch=--time-min": last_value(request.others, "--time-min")}
    warning = min([_WARNING_SECONDS, *(_seconds(limit, option) // 4 for option, limit in limits.items() if limit)])
    values = {
        "job-name": re.sub(r"[^\w.-]", "_", name, flags=re.ASCII),
        "partition": request.partition,
        "nodes": request.nodes,
        "ntasks-per-node": tasks,
        "gpus-per-node": request.gpus_per_node,
        "cpus-per-task": resources.cpus_per_worker,
        "time": request.time,
        "signal": f"USR1@{warning}",
        "open-mode": "append",
    }
    options = [*(f"--{key}={value}" for key, value in values.items() if value is not None), "--requeue"]
    lines = [
        "#!/bin/bash",
        *map(_directive, [*options, *request.others]),
        "",
        "set -euo pipefail",
        f"cd {shlex.quote(str(Path.cwd()))}",
        *(["# With this, the hosts' tasks know each other from other users'.", MAKE_SECRET] * (request.nodes > 1)),
        "# Only what srun starts gets the warning, and some versions of it forget --cpus-per-task.",
        'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" ' + shlex.join([sys.executable, "-m", "orchestrator", *arguments]),
    ]
    return "\n".join(lines) + "\n"


def submit(script: str) -> int:
    """Return the job's id."""
    # From inside another job, that one's memory, CPU binding and step would reach the new job's srun.
    variables = {
        name: value
        for name, value in os.environ.items()
        if "SLURM_JOB_ID" not in os.environ or not name.startswith("SLURM_") or name in _SETTINGS_OF_CLIENTS
    }
    try:
        done = subprocess.run(["sbatch", "--parsable"], input=os.fsencode(script), env=variables, capture_output=True)
    except FileNotFoundError:
        raise InputError("--submit: sbatch is not on the PATH. Run this on the cluster's login node.") from None
    said = done.stderr.decode(errors="replace")
    if done.returncode or not (job := re.search(rb"(?m)^(\d+)(;.*)?$", done.stdout)):
        raise InputError(f"SLURM did not queue the job.\n{said.strip()}")
    sys.stderr.write(said)
    return int(job[1])


def _tasks_per_node(resources: ResourcesConfig, request: Request) -> int:
    in_gres = gpus_in_gres(request.others)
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
    """As SLURM reads it: fields count from the hours after days, and two fields alone are minutes and seconds."""
    if found := _TIME.fullmatch(time):
        days, fields = found[1], [int(field) for field in found[2].split(":")]
        units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
        if seconds := int(days or 0) * 86400 + sum(field * unit for field, unit in zip(fields, units, strict=False)):
            return seconds
    raise InputError(f"{option}: expected minutes, H:MM:SS or D-HH:MM:SS, as in 90 or 4:00:00, not {time!r}.")


def _directive(option: str) -> str:
    """sbatch splits these lines itself, by rules that are not the shell's."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][a-z-]*", name) or not value.isprintable() or (equals and not value):
        raise InputError(f"{option!r} is no option for sbatch. Write one on one line, as in --sbatch=--account=lab.")
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {name}{equals}{value}"


def was_warned() -> bool:
    return in_slurm_job() and signal.SIGUSR1 in received_signals


def requeue(has_advanced: bool) -> str:
    """Return what became of the job."""
    job = own_job()
    if set(received_signals) != {signal.SIGUSR1}:
        return f"Job {job} is not requeued: it was also cancelled, pre-empted or out of time."
    if not has_advanced:
        return (
            f"Job {job} is not requeued: it got no further before the warning came, and might never. "
            "Submit it again with a longer --time."
        )
    try:
        done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, check=False)
    except OSError as error:
        return f"Job {job} could not be requeued: scontrol: {error.strerror}. Submit it again to go on."
    if done.returncode > 0:  # the signal that a requeue sets off may reach scontrol too
        return f"Job {job} could not be requeued: {done.stderr.strip()}. Submit it again to go on."
    return f"Job {job} is requeued, and goes on from here."


class JobsRestart:
    def __init__(self, output: StoragePath, witness: StoragePath) -> None:
        """`witness` is the file that a restart moves aside last, and writes anew first."""
        self._witness, self._note = witness, output / f".restart-{own_job()}-{witness.name}"

    def note_as_due(self) -> None:
        with suppress(OSError):  # the command is about to say what is wrong with its output
            self._note.parent.mkdir()
            write_versioned(self._note, {"earlier": self._written()})

    @property
    def is_done(self) -> bool:
        try:
            return read_versioned(self._note).get("earlier") != self._written()
        except DamagedFile:  # this job has not come as far as the note
            return False

    def _written(self) -> float | None:
        return self._witness.modified() if self._witness.is_file() else None

"""This machine's GPUs as nvidia-smi lists them, and those that CUDA_VISIBLE_DEVICES leaves. No CUDA call is made."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from orchestrator.errors import InputError

DEVICE_FILES = Path("/dev")

_FIELDS = ("index", "uuid", "driver_version", "compute_cap", "mig.mode.current", "name")  # a name may have a comma
_NVIDIA_SMI_SECONDS = 60
_NO_MORE_GPUS = ("", "-1", "NoDevFiles")  # as people and SLURM write it in CUDA_VISIBLE_DEVICES


@dataclass(frozen=True)
class Gpu:
    number: str
    """nvidia-smi's number, or the UUID of a MIG slice, which has none."""
    uuid: str
    name: str
    driver: str = ""
    capability: str = ""
    """The compute capability, such as 8.0. This and the driver's version are empty where they are not known."""
    is_mig: bool = False
    """Whether it is a MIG slice, or a card that is divided into them."""

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.name}, {self.uuid})"

    def has_uuid(self, torchs: object) -> bool:
        """Whether this is the UUID in torch's properties of a device."""
        return self.uuid.removeprefix("GPU-") == str(torchs).removeprefix("GPU-")


def installed_gpus() -> list[Gpu]:
    if shutil.which("nvidia-smi") is None:
        return []
    if rows := _query(*_FIELDS):
        return [Gpu(index, uuid, name, driver, cap, mig == "Enabled") for index, uuid, driver, cap, mig, name in rows]
    # A driver as old as 470 refuses the whole query for its compute_cap.
    return [Gpu(number, uuid, name) for number, uuid, name in _query("index", "uuid", "name")]


def memory_of(gpus: Sequence[Gpu]) -> list[int]:
    """The bytes of each, or nothing where that is not known for all, as for a MIG slice."""
    rows = _query("index", "memory.total") if gpus and shutil.which("nvidia-smi") else []
    sizes = {number: int(size) << 20 for number, text in rows if (size := text.removesuffix(" MiB")).isdecimal()}
    found = [sizes[gpu.number] for gpu in gpus if gpu.number in sizes and not gpu.is_mig]
    return found if len(found) == len(gpus) else []


def _query(*fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=False, timeout=_NVIDIA_SMI_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError("nvidia-smi does not answer. Check the driver, or set resources.gpus=none for CPUs.") from None
    rows = [[cell.strip() for cell in line.split(",", len(fields) - 1)] for line in answer.stdout.splitlines()]
    return [row for row in rows if len(row) == len(fields) and row[0].isdecimal()]


def named_gpu(name: str, installed: Sequence[Gpu]) -> Gpu | None:
    """The GPU that one entry of CUDA_VISIBLE_DEVICES means: a number, or the start of one UUID."""
    by_uuid = name.upper().startswith("GPU-")
    found = [gpu for gpu in installed if (gpu.uuid.lower().startswith(name.lower()) if by_uuid else gpu.number == name)]
    # Some SLURM sites number the slices, where nvidia-smi numbers the cards.
    is_from_slurm = "SLURM_JOB_ID" in os.environ and name in masked_names()
    is_numbered_slice = not found and is_from_slurm and name.isdecimal() and any(gpu.is_mig for gpu in installed)
    if name.startswith("MIG-") or is_numbered_slice:
        return Gpu(name, name, "MIG slice", installed[0].driver if installed else "", is_mig=True)
    return found[0] if len(found) == 1 else None


def masked_names() -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES that count."""
    entries = (entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return list(takewhile(lambda name: name not in _NO_MORE_GPUS, entries))


def visible_gpus(installed: list[Gpu]) -> list[Gpu]:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None or not installed:
        return installed
    visible = []
    for name in masked_names():
        gpu = named_gpu(name, installed)
        if gpu is None or gpu in visible:
            problem = "twice" if gpu else f"but this machine's GPUs are {numbers_of(installed)}"
            raise InputError(f"CUDA_VISIBLE_DEVICES={mask} names {name} {problem}. Correct or unset it.")
        visible.append(gpu)
    return visible


def why_none_is_listed() -> str | None:
    """The likely cause and the way out, where nvidia-smi lists no GPU on a machine that seems to have one."""
    if shutil.which("nvidia-smi"):
        return "nvidia-smi lists no GPU. Run it to see why"
    if (DEVICE_FILES / "nvidiactl").exists():
        return (
            "this machine has NVIDIA's driver, but nvidia-smi, which lists its GPUs, is not on the PATH. Add it, or "
            "start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility"
        )
    if (DEVICE_FILES / "kfd").exists():
        return "this machine has an AMD GPU, and only NVIDIA's are supported"
    return None


def slurm_gave_no_gpus() -> bool:
    """Whether this is a SLURM job without GPUs. If the site does not confine it, nvidia-smi lists other jobs'."""
    is_unnamed = os.environ.get("CUDA_VISIBLE_DEVICES") in (None, "NoDevFiles")
    return "SLURM_CPUS_ON_NODE" in os.environ and "SLURM_GPUS_ON_NODE" not in os.environ and is_unnamed


def numbers_of(gpus: Sequence[Gpu]) -> str:
    return ", ".join(gpu.number for gpu in gpus)

"""How a worker claims its device: the card that Ray assigned, once the worker before it has let go."""

import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil
import ray
import torch

from orchestrator.engine.memory import is_out_of_memory
from orchestrator.environment import CHOSEN_GPUS
from orchestrator.errors import InputError, TrainingError
from orchestrator.planning.devices import MIG_TRAINS_ALONE
from orchestrator.planning.gpus import Gpu, installed_gpus, named_gpu
from orchestrator.planning.preflight import check_torch_suits

_EXIT_SECONDS = 60


class ProcessId(NamedTuple):
    """A process on a host. Its start time tells it from a later one with the same id."""

    pid: int
    started: float

    @classmethod
    def own(cls) -> "ProcessId":
        return cls(os.getpid(), psutil.Process().create_time())


def end_predecessors(workers: Iterable[ProcessId]) -> bool:
    """Kill this host's workers of an earlier group, and say whether they have gone.

    `ray.kill` does not wait. Memory that they have not returned would shrink the micro-batch for good.
    """
    groups = {worker.pid for worker in workers if _kill(worker)}  # each leads one, which has its loader processes
    deadline = time.monotonic() + _EXIT_SECONDS
    while groups and any(_holds_memory(process, groups) for process in psutil.process_iter()):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _kill(worker: ProcessId) -> bool:
    """Kill a worker if it is still there. False where another process has its id by now."""
    with suppress(psutil.Error):
        if (process := psutil.Process(worker.pid)).create_time() != worker.started:
            return False
        process.kill()
    return True


def _holds_memory(process: psutil.Process, groups: set[int]) -> bool:
    with suppress(psutil.Error, OSError):
        if process.pid in groups or os.getpgid(process.pid) in groups:
            # A process shows as a zombie from its first thread's end, and returns its memory with its last.
            return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def claim_device(kind: str) -> tuple[torch.device, str]:
    """Make this worker's GPU the current device before anything can open a context on another."""
    assigned = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not assigned:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return torch.device("cpu"), "CPU"
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    number, visible = assigned[0], os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if (chosen := os.environ.get(CHOSEN_GPUS)) is not None and number not in chosen.split(","):
        raise TrainingError(f"Ray {ray.__version__} gave a worker GPU {number}, though the run has GPU {chosen}.")
    gpu = named_gpu(number, installed_gpus())
    if number not in visible.split(","):
        raise _cannot_use(gpu or f"GPU {number}", f"CUDA_VISIBLE_DEVICES={visible} leaves it out.")
    device = torch.device("cuda", visible.split(",").index(number))
    name = f"{gpu or f'GPU {number}'}, which is {device} under CUDA_VISIBLE_DEVICES={visible}"
    if kind == "cpu":  # Ray's logical GPUs, with no card behind them
        return torch.device("cpu"), name
    _open(device, gpu or Gpu(number, "no UUID", "not listed by nvidia-smi"))
    if chosen and gpu and not gpu.is_mig and not gpu.has_uuid(uuid := torch.cuda.get_device_properties(device).uuid):
        raise _cannot_use(gpu, f"Its {device} is another card, GPU-{uuid}.")
    return device, name


def _open(device: torch.device, gpu: Gpu) -> None:
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device)  # a card that torch has no kernels for fails only now
    except (RuntimeError, AttributeError, AssertionError) as error:  # the last two from a build without CUDA
        if is_out_of_memory(error):
            raise _cannot_use(gpu, "Other processes hold all of its memory; nvidia-smi lists them.") from None
        if not torch.backends.cuda.is_built():
            raise _cannot_use(gpu, "It was built without CUDA. Install a CUDA build there.") from None
        if gpu.driver:
            check_torch_suits([gpu])
        cause = str(error).partition("\n")[0].rstrip(".")
        raise _cannot_use(gpu, f"{cause}. {MIG_TRAINS_ALONE}." if gpu.is_mig else f"{cause}.") from None


def _cannot_use(gpu: Gpu | str, cause: str) -> InputError:
    cause += " Only NVIDIA's GPUs are supported." if torch.version.hip else ""
    return InputError(
        f"resources.gpus: torch {torch.__version__} on {socket.gethostname()} cannot use {gpu}. {cause} "
        "To train on CPUs, set this to none.",
        key="resources.gpus",
    )

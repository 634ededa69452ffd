"""One worker in the driver's own process, without Ray."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

import torch

from orchestrator.engine.distributed import World
from orchestrator.engine.entry import default_callbacks, train
from orchestrator.errors import InputError
from orchestrator.events import Event, Note
from orchestrator.launch.failures import describe_failure
from orchestrator.launch.job import Job
from orchestrator.launch.stalls import current_monitor, reporting_stalls
from orchestrator.planning.devices import Devices
from orchestrator.signals import StopSignals
from orchestrator.store.records import Result
from orchestrator.tasks.loading import LoadedTask


@dataclass
class _DirectLink:
    report: Callable[[Event], None]
    signals: StopSignals

    def stop_requested(self) -> bool:
        return self.signals.received is not None


def train_in_process(
    job: Job, task: LoadedTask, devices: Devices, report: Callable[[Event], None], signals: StopSignals
) -> Result:
    limit, who = job.config.resources.hang_seconds, f"Rank 0 on {socket.gethostname()}"
    with reporting_stalls(limit, lambda text: report(Note(text)), "starting", who):
        world, callbacks = world_of_one(devices), default_callbacks(job.output, job.profile)
        try:
            return train(task, job.config, job.plan, world, _DirectLink(report, signals), callbacks)
        except (Exception, SystemExit) as error:
            raise describe_failure(error, 0, world.heartbeat) from error


def world_of_one(devices: Devices) -> World:
    name = str(devices.gpus[0]) if devices.gpus else "CPU"
    return World(0, 1, torch_device(devices), name, "in this process, without Ray", current_monitor().heartbeat)


def torch_device(devices: Devices) -> torch.device:
    """Find a GPU by its UUID, since a calling program may have started CUDA with another order or mask."""
    if not devices.gpus:
        return torch.device("cpu")
    gpu = devices.gpus[0]
    try:
        torch.cuda.init()  # from torch 2.13 on, `device_count` then goes by the mask that CUDA has read
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
    else:
        for index in range(torch.cuda.device_count()):
            if gpu.is_mig or gpu.has_uuid(torch.cuda.get_device_properties(index).uuid):
                return torch.device("cuda", index)
        cause = "CUDA was started under another CUDA_VISIBLE_DEVICES. Leave --in-process out, or set that earlier."
    raise InputError(f"resources.gpus: torch cannot use {gpu} in this process. {cause}", key="resources.gpus")

"""One worker in the driver's own process, without Ray."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from orchestrator.engine.distributed import World
from orchestrator.engine.journal import Journal
from orchestrator.engine.loop import fit
from orchestrator.engine.memory import after_running_out, fitted_to_memory, is_out_of_memory, release_memory
from orchestrator.errors import InputError
from orchestrator.events import Event, Replanned, Restarting
from orchestrator.launch.failures import describe_failure
from orchestrator.launch.job import Job
from orchestrator.launch.signals import StopSignals
from orchestrator.planning.devices import Devices, Gpu
from orchestrator.store.records import Result
from orchestrator.tasks.loading import LoadedTask


@dataclass
class _DirectHost:
    report: Callable[[Event], None]
    signals: StopSignals

    def stop_requested(self) -> bool:
        return self.signals.received is not None


def train_in_process(
    job: Job,
    task: LoadedTask,
    devices: Devices,
    report: Callable[[Event], None],
    signals: StopSignals,
) -> Result:
    config, plan = job.config, job.plan
    host, journal = _DirectHost(report, signals), partial(Journal, traces=job.profile, fence=job.fence)
    while True:
        world = world_of_one(devices)
        try:
            with torch.cuda.device(world.device) if devices.gpus else nullcontext(), torch.enable_grad():
                if (fitted := fitted_to_memory(task, config, plan, world)) != plan:
                    report(Replanned(plan := fitted))
                return fit(task, config, plan, world, host, journal_class=journal)
        except (Exception, SystemExit) as error:
            smaller = after_running_out(config, plan, world.heartbeat) if is_out_of_memory(error) else None
            if smaller is None:
                raise describe_failure(error, rank=0) from error
        release_memory()  # only now that the traceback no longer holds the model
        report(Restarting("out of memory", "The worker ran out of memory."))
        report(Replanned(plan := smaller))


def world_of_one(devices: Devices) -> World:
    device = _torch_device(devices.gpus[0]) if devices.gpus else torch.device("cpu")
    return World(0, 1, device, str(devices.gpus[0]) if devices.gpus else "CPU", "in this process, without Ray")


def _torch_device(gpu: Gpu) -> torch.device:
    """Found by UUID, since a calling program may have started CUDA with another order or mask."""
    for index in range(torch.cuda.device_count()):
        if gpu.uuid.startswith("MIG-") or str(torch.cuda.get_device_properties(index).uuid) in gpu.uuid:
            return torch.device("cuda", index)
    raise InputError(f"resources.gpus: torch cannot use {gpu} in this process.", key="resources.gpus")

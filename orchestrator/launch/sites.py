"""Where a command's workers run: on this machine, on SLURM's tasks, or on a cluster that is running already."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

from orchestrator.config.resources import ResourcesConfig
from orchestrator.launch.ray_backend.process import RayProcess
from orchestrator.machine import core_count
from orchestrator.planning.devices import (
    Capacity,
    Devices,
    check_memory,
    choose_local,
    choose_on_cluster,
    cluster_address,
)


class Site(ABC):
    """A place for workers. Creating one starts its Ray process, which the caller enters; Ray waits for `start`."""

    ray: RayProcess
    has_other_hosts: bool
    """Whether a worker may run where this machine's files are not to be seen."""
    is_shared = False
    """Whether other jobs may hold what the workers need."""

    @abstractmethod
    def devices(self) -> Devices:
        """The devices that the config means here. A config that cannot fit is refused."""

    @abstractmethod
    def cpu_slots(self) -> int:
        """How many CPU workers could run side by side. Ask for `devices` first."""

    def start(self, devices: Devices, log: Path) -> None:
        """Make Ray ready to run workers on these devices, with its own messages going to `log`."""
        self.ray.log_to(log)


class ThisMachine(Site):
    has_other_hosts = False

    def __init__(self, resources: ResourcesConfig, owns_process: bool, lock: int | None) -> None:
        self._resources, self._owns_process = resources, owns_process
        self.ray = RayProcess(is_private=True, lock=lock)

    def devices(self) -> Devices:
        return local_devices(self._resources, self._owns_process)

    def cpu_slots(self) -> int:
        return core_count()

    def start(self, devices: Devices, log: Path) -> None:
        self.ray.start_private(devices)
        super().start(devices, log)


class RunningCluster(Site):
    has_other_hosts = is_shared = True
    _capacity: Capacity

    def __init__(self, resources: ResourcesConfig, address: str, lock: int | None) -> None:
        self._resources, self._address = resources, address
        self.ray = RayProcess(is_private=False, lock=lock)

    def devices(self) -> Devices:
        self._capacity = self.ray.join(self._address)
        return choose_on_cluster(self._resources, self._capacity, f"the cluster at {self._address}")

    def cpu_slots(self) -> int:
        return self._capacity.workers_ever(self._resources, on_gpus=False)


def open_site(resources: ResourcesConfig, owns_process: bool, lock: int | None) -> Site:
    """The site that the config names.

    `owns_process` lets unchosen GPUs be hidden from this process for good. Ray's process inherits `lock`.
    """
    if address := cluster_address(resources):
        return RunningCluster(resources, address, lock)
    return ThisMachine(resources, owns_process, lock)


def local_devices(resources: ResourcesConfig, owns_process: bool) -> Devices:
    """Choose and check this machine's devices. A process that is ours is then confined to them, and to its cores."""
    import torch

    from orchestrator.planning.preflight import check_torch_suits

    devices = choose_local(resources, torch.backends.cuda.is_built())
    check_memory(devices)
    check_torch_suits(devices.gpus)
    if owns_process:
        os.environ.update(devices.environment)
        if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > core_count():
            torch.set_num_threads(core_count())  # torch knows nothing of a container's quota
    return devices

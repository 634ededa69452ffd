"""The processor, and the cores and memory that SLURM or a container leave this process of the machine's."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def processor_name() -> str:
    with suppress(OSError):
        if named := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE):
            return named[1]
    return platform.machine()


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allocated = int(os.environ.get("SLURM_CPUS_ON_NODE", cores))  # not every site binds a job to its cores
    quotas = _cgroup_limits("", "cpu.max") + _cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min(cores, allocated, *(max(quota // period, 1) for quota, period in quotas))


def memory_bytes() -> int:
    import psutil  # `doctor` imports this module, and must be able to report that psutil is missing

    per_node, per_cpu, per_gpu, cpus, gpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU", "CPUS_ON_NODE", "GPUS_ON_NODE")
    )
    total = psutil.virtual_memory().total
    limits = _cgroup_limits("", "memory.max") + _cgroup_limits("memory", "memory.limit_in_bytes")
    return min((per_node or per_cpu * cpus or per_gpu * gpus) * 2**20 or total, total, *(size for (size,) in limits))


def keep_freed_memory() -> None:
    """Make malloc keep freed memory, so that each step's activations do not cause page faults again.

    Those faults are more frequent off the main thread.
    """
    _set_allocator(trim_bytes=128 << 20, mmap_bytes=32 << 20)


def return_freed_memory() -> None:
    """Make malloc release freed memory, so that a sharded run's short-lived tensors do not fragment the heap."""
    _set_allocator(trim_bytes=16 << 20, mmap_bytes=1 << 20)


def _set_allocator(trim_bytes: int, mmap_bytes: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        for setting, size in ((_M_TRIM_THRESHOLD, trim_bytes), (_M_MMAP_THRESHOLD, mmap_bytes)):
            ctypes.CDLL(None).mallopt(setting, size)


def _cgroup_limits(controller: str, *files: str) -> list[list[int]]:
    """The numbers in these files, for each cgroup from ours up that has a limit. Version 2's controller is ""."""
    limits = []
    for group in _cgroups(controller):
        with suppress(OSError):  # a container sees its own group at the top, and none of the path to it
            words = [word for file in files for word in (group / file).read_text().split()]
            if all(map(str.isdecimal, words)):  # no limit is "max" or -1
                limits.append(list(map(int, words)))
    return limits


def _cgroups(controller: str) -> list[Path]:
    for line in OWN_CGROUPS.read_text(errors="replace").splitlines() if os.access(OWN_CGROUPS, os.R_OK) else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            return [CGROUPS / controller / group for group in (own, *own.parents)]
    return []

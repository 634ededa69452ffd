"""`doctor`: checks of whether this machine can train, each with what to do if it fails."""

import os
import platform
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from orchestrator.config.data import DataConfig
from orchestrator.config.resources import ResourcesConfig
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.formatting import counted
from orchestrator.launch.jobs.requirements import ALWAYS, SOMETIMES, our_requirements
from orchestrator.machine import core_count, memory_bytes
from orchestrator.planning.devices import Devices
from orchestrator.reporting.trackers.tracker import check_trackers
from orchestrator.storage.locks import lock_folder
from orchestrator.storage.paths import StoragePath

_STATUS_WIDTH, _CHECK_WIDTH = 9, 19
_MAIN_PACKAGES = ("torch", "ray", "pyarrow", "numpy", "pydantic")
_RAY_IMPORTS = "import aiohttp, ray.train, ray.tune"  # aiohttp stands for ray[default]
_RANK_SCRIPT = Path(__file__).with_name("doctor_rank.py")
_GIB = 2**30
_MIN_FREE_BYTES = _GIB
_MIN_SHARED_MEMORY = _GIB // 2  # a container has 64 MiB unless told otherwise

_RAY_FIX = "Run: pip install 'ray[train,tune,default]'. Until then, --in-process works."
_MORE_SHARED_MEMORY = (
    "Start the container with --shm-size=8g, or on Kubernetes mount an emptyDir with medium: Memory at /dev/shm."
)
_ALL_REDUCE_FIXES = {
    "gloo": "Check that `python -c 'import torch'` works, that the loopback interface is up, and that no firewall "
    "blocks it.",
    "nccl": "Check that the driver in nvidia-smi suits this torch's CUDA. NCCL_DEBUG=INFO says more. If it hangs, and "
    "NCCL_P2P_DISABLE=1 helps, turn off PCI ACS or the IOMMU, or keep that variable.",
}


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None
    """What to do about it. None if all is well, or if `detail` says it already."""


def examine(config: Config | None, seconds: float) -> Iterator[Finding]:
    """Run each check in turn. `seconds` is the time allowed to one that starts processes."""
    yield from check_versions(config)
    try:
        import psutil  # noqa: F401
        import torch

        from orchestrator.data.cache import cache_folder
    except (ImportError, OSError) as error:  # OSError is a shared library that is missing
        fix = "Install the package that it names again, in a new virtual environment if need be."
        yield Finding("imports", "failed", f"{type(error).__name__}: {error}", fix)
        return
    yield check_ray(seconds)
    if config and config.tracking.trackers:
        try:
            check_trackers(config.tracking)
        except InputError as error:
            yield Finding("trackers", "failed", str(error))
        else:
            yield Finding("trackers", "ok", f"{', '.join(config.tracking.trackers)}: set up. No server was asked.")
    finding, devices = check_devices(config.resources if config else ResourcesConfig(), torch.version.cuda)
    yield finding
    if finding.status != "failed" and not (config and config.resources.address):  # or the kind of device is not known
        yield check_compiler(devices.kind, config)
    if sys.platform == "linux":  # macOS shares memory without such a folder
        yield check_shared_memory(len(devices.gpus))
    yield check_storage("output", config.output if config else "runs", "Set output to another folder or URI.")
    cache = cache_folder(config.data if config else DataConfig())
    yield check_storage("cache", str(cache), "Set ORCHESTRATOR_CACHE or data.cache to another folder.")
    yield check_storage("temporary files", tempfile.gettempdir(), "Set TMPDIR to another folder.")
    yield check_all_reduce(Devices(2, "cpu"), seconds)
    if devices.gpus:
        yield check_all_reduce(devices, seconds)


def describe(finding: Finding) -> str:
    text = "\n".join(filter(None, (finding.detail, finding.fix)))
    label = finding.status.ljust(_STATUS_WIDTH) + finding.check.ljust(_CHECK_WIDTH)
    return label + textwrap.indent(text, " " * len(label)).lstrip()


def check_versions(config: Config | None) -> Iterator[Finding]:
    needed = our_requirements(config, is_search=bool(config.tune.space)) if config else [*map(Requirement, ALWAYS)]
    if unmet := [one for one in needed if not _is_met(one)]:
        yield Finding("versions", "failed", _faults(unmet), _install(unmet))
    else:
        shown = ", ".join(f"{name} {_installed(name)}" for name in _MAIN_PACKAGES)
        yield Finding("versions", "ok", f"Python {platform.python_version()}, {shown}.")

    optional = [one for one in map(Requirement, SOMETIMES) if one not in unmet]
    if old := [one for one in optional if _installed(one.name) and not _is_met(one)]:
        yield Finding("extras", "warning", _faults(old), _install(old))
    else:
        present = ", ".join(f"{one.name} {_installed(one.name)}" for one in optional if _installed(one.name))
        absent = ", ".join(one.name for one in optional if not _installed(one.name))
        yield Finding("extras", "ok", f"{present or 'None'}." + (f" Not installed: {absent}." if absent else ""))


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _is_met(requirement: Requirement) -> bool:
    version = _installed(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _faults(unmet: list[Requirement]) -> str:
    return " ".join(
        f"{one.name}{one.specifier} is needed, and {_installed(one.name) or 'none'} is installed." for one in unmet
    )


def _install(unmet: list[Requirement]) -> str:
    return f"Run: pip install {shlex.join(map(str, unmet))}"


def check_ray(seconds: float) -> Finding:
    """Import the parts of Ray that a run uses, in a process of its own, as a run does."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _RAY_IMPORTS], capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return Finding("Ray", "failed", f"Its import took over {counted(seconds, 'second')}.", "Raise --timeout.")
    if done.returncode:
        return Finding("Ray", "failed", done.stderr.strip().rpartition("\n")[2], _RAY_FIX)
    return Finding("Ray", "ok", "Train and Tune can be imported.")


def check_devices(resources: ResourcesConfig, cuda: str | None) -> tuple[Finding, Devices]:
    from orchestrator.launch.sites import local_devices

    if resources.address:
        detail = f"The cluster at {resources.address} was not asked."
        return Finding("devices", "warning", detail, "Run doctor on its nodes, without a config."), Devices(1, "cpu")
    try:
        devices = local_devices(resources, owns_process=False)
    except InputError as error:
        return Finding("devices", "failed", str(error)), Devices(1, "cpu")
    where = ", ".join(f"GPU {gpu.number} ({gpu.name})" for gpu in devices.gpus) or "CPUs"
    detail = (
        f"A run takes {counted(devices.workers, 'worker')} on {where}. There are {counted(core_count(), 'core')} and "
        f"{memory_bytes() / _GIB:,.1f} GiB, and torch is built {f'for CUDA {cuda}' if cuda else 'without CUDA'}."
    )
    return Finding("devices", "warning" if devices.warnings else "ok", " ".join([detail, *devices.warnings])), devices


def check_compiler(device: str, config: Config | None) -> Finding:
    from orchestrator.planning.preflight import compiles, missing_for_compile

    if missing := missing_for_compile(device):
        status: Literal["failed", "warning"] = "failed" if config and compiles(config) else "warning"
        return Finding("compiler", status, f"training.compile needs {missing}.", "Install that, or leave it false.")
    return Finding("compiler", "ok", "What training.compile needs is installed.")


def check_shared_memory(gpus: int, folder: Path = Path("/dev/shm")) -> Finding:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"probe")
    except OSError as error:
        return Finding("shared memory", "failed", f"Cannot write to {folder}: {error.strerror}.", _MORE_SHARED_MEMORY)
    free = shutil.disk_usage(folder).free
    if free >= _MIN_SHARED_MEMORY:
        return Finding("shared memory", "ok", f"{free / _GIB:,.1f} GiB free in {folder}.")
    detail = f"Only {free >> 20} MiB free in {folder}, through which NCCL, Ray and loader processes pass data."
    return Finding("shared memory", "failed" if gpus > 1 else "warning", detail, _MORE_SHARED_MEMORY)


def check_storage(check: str, location: str, way_out: str) -> Finding:
    """Write, read and lock at a location. Leave nothing behind, and stay clear of a run that is there."""
    try:
        path = StoragePath.from_user(location, check)
        if not path.local:
            _write_and_read(path / f".doctor-{secrets.token_hex(8)}")
            return Finding(check, "ok", f"Wrote, read and removed a file in {path}.")
        folder = path.local.absolute()
        nearest = next(filter(os.path.lexists, (folder, *folder.parents)))
        with (
            tempfile.TemporaryDirectory(prefix=".doctor-", dir=nearest) as scratch,
            lock_folder(StoragePath.of(scratch), print),
        ):
            _write_and_read(StoragePath.of(scratch) / "probe")
    except InputError as error:
        return Finding(check, "failed", str(error).removeprefix(f"{check}: "), way_out)
    except OSError as error:
        return Finding(check, "failed", f"Cannot write to {location}: {error.strerror or error}.", way_out)
    free = shutil.disk_usage(nearest).free
    if free < _MIN_FREE_BYTES:
        return Finding(check, "warning", f"Only {free >> 20} MiB free for {path}.", f"{way_out} Or free some space.")
    return Finding(check, "ok", f"{path} can be written and locked, with {free / _GIB:,.1f} GiB free.")


def _write_and_read(file: StoragePath) -> None:
    try:
        file.write_text(token := secrets.token_hex())
        if file.read_text() != token:
            raise OSError("a file did not come back as it was written")
    finally:
        file.remove()


def check_all_reduce(devices: Devices, seconds: float) -> Finding:
    """Have real processes on these devices add up a tensor."""
    backend, size = "nccl" if devices.kind == "cuda" else "gloo", devices.workers
    loopback = socket.if_indextoname(1)
    environment = os.environ | devices.environment | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch, ExitStack() as stack:
        logs, ranks = [Path(scratch, f"{rank}.log") for rank in range(size)], []
        for rank, log in enumerate(logs):
            # -P keeps the script's folder off the path, where its neighbours would hide other modules.
            command = [sys.executable, "-P", str(_RANK_SCRIPT), backend, str(rank), str(size), f"{scratch}/store"]
            output = stack.enter_context(log.open("w"))
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=output, stderr=output)))
            stack.callback(ranks[-1].kill)
        fault = _first_fault(ranks, logs, seconds)
    who = counted(size, "GPU") if backend == "nccl" else f"{size} processes"
    if fault:
        return Finding(f"all-reduce ({backend})", "failed", f"On {who}, {fault}", _ALL_REDUCE_FIXES[backend])
    return Finding(f"all-reduce ({backend})", "ok", f"{who} got the right sum of 16 MiB.")


def _first_fault(ranks: list[subprocess.Popen[bytes]], logs: list[Path], seconds: float) -> str | None:
    """Wait for all ranks, or describe the first that fails. The others would wait for that one forever."""
    deadline = time.monotonic() + seconds
    while (statuses := [rank.poll() for rank in ranks]) != [0] * len(ranks):
        for rank, status in enumerate(statuses):
            if status:
                last_lines = logs[rank].read_text(errors="replace").strip().splitlines()[-8:]
                return "\n".join([f"rank {rank} ended with status {status}:", *last_lines])
        if time.monotonic() > deadline:
            return f"there was no answer in {counted(seconds, 'second')}. On a slow machine, raise --timeout."
        time.sleep(0.05)
    return None

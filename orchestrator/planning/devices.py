"""The devices of a run: this machine's GPUs or CPUs, or workers on a cluster. No CUDA context is opened."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import counted

NO_GPUS_FROM_SLURM = (
    "Training on CPUs: SLURM gave this job no GPUs, though nvidia-smi lists some. Ask for them with --gpus-per-node. "
    "Where the site gives whole nodes and has no GRES for GPUs, export CUDA_VISIBLE_DEVICES=0,1,... to name them."
)

_WORKER_BYTES = 250 * 2**20  # the least that a process with torch and Ray takes
_NVIDIA_SMI_SECONDS = 60
_NO_MORE_GPUS = ("", "-1", "NoDevFiles")  # as people and SLURM write it in CUDA_VISIBLE_DEVICES
_ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class Gpu:
    number: str
    """nvidia-smi's number, or the UUID of a MIG slice, which has none."""
    uuid: str
    name: str

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.name}, {self.uuid})"


@dataclass(frozen=True)
class Devices:
    """The number of workers, and what they train on."""

    workers: int
    kind: Literal["cpu", "cuda"]
    gpus: tuple[Gpu, ...] = ()
    """This machine's chosen GPUs. A cluster assigns its own."""
    warnings: tuple[str, ...] = ()

    @property
    def environment(self) -> dict[str, str]:
        """The variables under which a process sees the chosen GPUs and no others."""
        visible = ",".join(gpu.number for gpu in self.gpus)
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}


def choose_local(resources: ResourcesConfig, torch_has_cuda: bool) -> Devices:
    """The devices of a run on this machine."""
    if resources.gpus == "none":
        return _cpus(resources)
    installed = installed_gpus()
    if installed and resources.gpus == "auto" and slurm_gave_no_gpus():
        return _cpus(resources, NO_GPUS_FROM_SLURM)
    gpus = _visible(installed)
    if isinstance(resources.gpus, list):
        gpus = [_requested(str(number), installed, gpus) for number in resources.gpus]
    if not gpus:
        return _cpus(resources, *(() if installed else _missing_gpu_warnings(torch_has_cuda)))
    if not torch_has_cuda:
        problem = "this torch was built without CUDA. Install a CUDA build of torch"
        if resources.gpus == "auto":
            return _cpus(resources, f"Training on CPUs although there are GPUs: {problem}.")
        raise InputError(f"resources.gpus: {problem}, or set this to none.", key="resources.gpus")
    workers = max(min(resources.max_workers or len(gpus), len(gpus)), resources.min_workers or 1)
    if workers > len(gpus):
        raise InputError(
            f"resources.workers: {workers} workers need {workers} GPUs, but only {len(gpus)} can be used: "
            f"{_numbers(gpus)}. Use fewer workers, or resources.gpus=none for CPUs.",
            key="resources.workers",
        )
    spare = gpus[workers:] if isinstance(resources.gpus, list) else []
    warnings = (f"resources.gpus lists more GPUs than there are workers: {_numbers(spare)} stay unused.",)
    return Devices(workers, "cuda", tuple(gpus[:workers]), warnings if spare else ())


def check_memory(devices: Devices, memory: int | None = None) -> None:
    """Refuse to start more workers than this machine can hold. A plan for them is still worth having."""
    memory = memory or memory_bytes()
    if devices.workers * _WORKER_BYTES > memory:
        is_job = "SLURM_JOB_ID" in os.environ
        whose, way_out = ("the job's", "Ask for more with --mem") if is_job else ("this machine's", "Use fewer workers")
        raise InputError(
            f"resources.workers: {devices.workers} workers cannot start in {whose} {memory / 2**30:.1f} GiB, "
            f"which holds at most {memory // _WORKER_BYTES}. {way_out}.",
            key="resources.workers",
        )


def installed_gpus() -> list[Gpu]:
    if shutil.which("nvidia-smi") is None:
        return []
    command = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=False, timeout=_NVIDIA_SMI_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError("nvidia-smi does not answer. Check the driver, or set resources.gpus=none for CPUs.") from None
    rows = [[cell.strip() for cell in line.split(",", 2)] for line in answer.stdout.splitlines()]
    return [Gpu(*row) for row in rows if len(row) == 3 and row[0].isdecimal()]


def named_gpu(name: str, installed: Sequence[Gpu]) -> Gpu | None:
    """The GPU that one entry of CUDA_VISIBLE_DEVICES means: a number, or the start of one UUID."""
    if name.startswith("MIG-"):
        return Gpu(name, name, "MIG slice")
    by_uuid = name.upper().startswith("GPU-")
    found = [gpu for gpu in installed if (gpu.uuid.lower().startswith(name.lower()) if by_uuid else gpu.number == name)]
    return found[0] if len(found) == 1 else None


def masked_names() -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES that count."""
    entries = (entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return list(takewhile(lambda name: name not in _NO_MORE_GPUS, entries))


def slurm_gave_no_gpus() -> bool:
    """Whether this is a SLURM job without GPUs. If the site does not confine it, nvidia-smi lists other jobs'."""
    is_unnamed = os.environ.get("CUDA_VISIBLE_DEVICES") in (None, "NoDevFiles")
    return "SLURM_CPUS_ON_NODE" in os.environ and "SLURM_GPUS_ON_NODE" not in os.environ and is_unnamed


def core_count() -> int:
    """The cores that this process may use, which a scheduler may have limited."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))  # not every site binds a job to its cores


def memory_bytes() -> int:
    """This machine's memory, or the part of it that SLURM gave."""
    import psutil  # `doctor` imports this module, and must be able to report that psutil is missing

    per_node, per_cpu, per_gpu, cpus, gpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU", "CPUS_ON_NODE", "GPUS_ON_NODE")
    )
    total = psutil.virtual_memory().total
    return min((per_node or per_cpu * cpus or per_gpu * gpus) * 2**20 or total, total)


def _cpus(resources: ResourcesConfig, *warnings: str) -> Devices:
    workers, cores = resources.max_workers or 1, core_count()
    if workers > cores:
        warnings += (f"{workers} workers share {cores} cores, so this is slower than {cores} workers would be.",)
    return Devices(workers, "cpu", warnings=warnings)


def _missing_gpu_warnings(torch_has_cuda: bool) -> list[str]:
    """Where nvidia-smi lists no GPU, say so if there are signs that the user expects one."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is not None and mask.split(",")[0].strip() not in _NO_MORE_GPUS:
        problem = f"CUDA_VISIBLE_DEVICES={mask} names GPUs, but nvidia-smi lists none"
        if torch_has_cuda:
            raise InputError(f"{problem}. Run nvidia-smi to see why, or set resources.gpus=none for CPUs.")
        return [f"Training on CPUs: {problem}."]
    is_expected = mask is None and shutil.which("nvidia-smi")
    return ["Training on CPUs: nvidia-smi lists no GPU. Run it to see why."] if is_expected else []


def _visible(installed: list[Gpu]) -> list[Gpu]:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None or not installed:
        return installed
    visible = []
    for name in masked_names():
        gpu = named_gpu(name, installed)
        if gpu is None or gpu in visible:
            problem = "twice" if gpu else f"but this machine's GPUs are {_numbers(installed)}"
            raise InputError(f"CUDA_VISIBLE_DEVICES={mask} names {name} {problem}. Correct or unset it.")
        visible.append(gpu)
    return visible


def _requested(number: str, installed: list[Gpu], visible: list[Gpu]) -> Gpu:
    gpu = named_gpu(number, installed)
    if gpu is None:
        there = f"This machine's GPUs are {_numbers(installed)}" if installed else "nvidia-smi lists no GPUs"
        raise InputError(f"resources.gpus: there is no GPU {number}. {there}.", key="resources.gpus")
    if gpu not in visible:
        raise InputError(
            f"resources.gpus: GPU {number} is outside CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}. "
            f"Use nvidia-smi's numbers of the visible GPUs ({_numbers(visible) or 'none'}), or unset the variable.",
            key="resources.gpus",
        )
    return gpu


def _numbers(gpus: Sequence[Gpu]) -> str:
    return ", ".join(gpu.number for gpu in gpus)


@dataclass(frozen=True)
class Nodes:
    """A number of nodes of one kind."""

    resources: Mapping[str, float]
    """Each node's resources, under Ray's names: CPU, GPU, accelerator_type:A100."""
    count: int = 1

    def workers_on_each(self, needs: Mapping[str, float]) -> int:
        return min(int(self.resources.get(name, 0) / amount + 1e-6) for name, amount in needs.items())


@dataclass(frozen=True)
class Capacity:
    """The nodes of a cluster that is running, or that a file describes."""

    now: Sequence[Nodes]
    maximum: Sequence[Nodes] = ()
    """The nodes that it would have if its autoscaler added all that it may."""

    def workers_now(self, resources: ResourcesConfig, on_gpus: bool) -> int:
        return _workers_on(self.now, resources, on_gpus)

    def workers_ever(self, resources: ResourcesConfig, on_gpus: bool) -> int:
        return max(_workers_on(self.now, resources, on_gpus), _workers_on(self.maximum, resources, on_gpus))

    @property
    def kinds(self) -> list[Nodes]:
        return [nodes for nodes in (*self.now, *self.maximum) if nodes.count]


def choose_on_cluster(resources: ResourcesConfig, capacity: Capacity, cluster: str) -> Devices:
    """The devices of a run on the cluster named `cluster`. A range of workers gets as many as it can ever hold."""
    on_gpus = resources.gpus != "none" and any(nodes.resources.get("GPU") for nodes in capacity.kinds)
    if resources.gpus != "none":
        _check_accelerator(resources.accelerator, capacity, cluster)
    automatic = max(capacity.workers_now(resources, on_gpus), 1) if on_gpus else 1
    minimum, maximum = resources.min_workers or automatic, capacity.workers_ever(resources, on_gpus)
    if minimum > maximum:
        raise InputError(
            f"resources.workers: {counted(minimum, 'worker')} {'needs' if minimum == 1 else 'need'} "
            f"{_describe_needs(resources, on_gpus)}, but {cluster} can hold at most {maximum}. "
            "Use fewer workers, or add nodes.",
            key="resources.workers",
        )
    return Devices(min(resources.max_workers or automatic, maximum), "cuda" if on_gpus else "cpu")


def cluster_address(resources: ResourcesConfig) -> str | None:
    """The address of the cluster to join, if any. Outside a Ray job, RAY_ADDRESS is meant for `submit`."""
    jobs_cluster = os.environ.get("RAY_ADDRESS") if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None
    return resources.address or jobs_cluster


def worker_needs(resources: ResourcesConfig, on_gpus: bool) -> dict[str, float]:
    """What one worker takes, as Ray counts it."""
    needs: dict[str, float] = {"CPU": resources.cpus_per_worker} | ({"GPU": 1} if on_gpus else {})
    # A node has 1 of its accelerator type, and Ray's own requests take a thousandth.
    return needs | ({_ACCELERATOR + resources.accelerator: 0.001} if on_gpus and resources.accelerator else {})


def _workers_on(cluster: Sequence[Nodes], resources: ResourcesConfig, on_gpus: bool) -> int:
    holding = [(nodes.workers_on_each(worker_needs(resources, on_gpus)), nodes.count) for nodes in cluster]
    match resources.placement:
        case "strict_pack":
            return max((workers for workers, count in holding if count), default=0)
        case "strict_spread":
            return sum(count for workers, count in holding if workers)
        case _:
            return sum(workers * count for workers, count in holding)


def _describe_needs(resources: ResourcesConfig, on_gpus: bool) -> str:
    cpus = "a CPU" if resources.cpus_per_worker == 1 else f"{resources.cpus_per_worker} CPUs"
    gpu = f"a GPU ({resources.accelerator}) and " if resources.accelerator else "a GPU and "
    where = {"strict_pack": ", all on one node", "strict_spread": ", on a node of its own"}
    return f"{gpu if on_gpus else ''}{cpus} each{where.get(resources.placement, '')}"


def _check_accelerator(wanted: str | None, capacity: Capacity, cluster: str) -> None:
    names = {name for nodes in capacity.kinds for name in nodes.resources if name.startswith(_ACCELERATOR)}
    offered = sorted(name.removeprefix(_ACCELERATOR) for name in names)
    if wanted and wanted not in offered:
        has = f"only {', '.join(offered)}" if offered else "and names no type of GPU at all"
        raise InputError(
            f"resources.accelerator: {cluster} has no {wanted}, {has}.{did_you_mean(wanted, offered)}",
            key="resources.accelerator",
        )

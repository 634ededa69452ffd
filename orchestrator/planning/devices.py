"""The devices of a run: this machine's GPUs or CPUs, or workers on a cluster. No CUDA context is opened."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import counted
from orchestrator.machine import core_count, memory_bytes
from orchestrator.planning.gpus import (
    Gpu,
    installed_gpus,
    masked_names,
    named_gpu,
    numbers_of,
    slurm_gave_no_gpus,
    visible_gpus,
    why_none_is_listed,
)

MIG_TRAINS_ALONE = "MIG slices cannot train together, since a process may see only one and NCCL does not join them"
NO_GPUS_FROM_SLURM = (
    "Training on CPUs: SLURM gave this job no GPUs, though nvidia-smi lists some. Ask for them with --gpus-per-node. "
    "Where the site gives whole nodes and has no GRES for GPUs, export CUDA_VISIBLE_DEVICES=0,1,... to name them."
)

_WORKER_BYTES = 250 * 2**20  # the least that a process with torch and Ray takes
_ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class Devices:
    """The number of workers, and what they train on."""

    workers: int
    kind: Literal["cpu", "cuda"]
    gpus: tuple[Gpu, ...] = ()
    """This machine's chosen GPUs. A cluster assigns its own."""
    warnings: tuple[str, ...] = ()
    for_lone_trials: tuple[Gpu, ...] = ()
    """Where MIG slices keep some GPUs out of the run: all on which a search may still train one trial each."""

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
    gpus = visible_gpus(installed)
    if isinstance(resources.gpus, list):
        gpus = [_requested(str(number), installed, gpus) for number in resources.gpus]
    if not gpus:
        return _cpus(resources, *(() if installed else _missing_gpu_warnings(torch_has_cuda)))
    if not torch_has_cuda:
        problem = "this torch was built without CUDA. Install a CUDA build of torch"
        if resources.gpus == "auto":
            return _cpus(resources, f"Training on CPUs although there are GPUs: {problem}.")
        raise InputError(f"resources.gpus: {problem}, or set this to none.", key="resources.gpus")
    return _on_gpus(resources, gpus)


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


def _cpus(resources: ResourcesConfig, *warnings: str) -> Devices:
    workers, cores = resources.max_workers or 1, core_count()
    if workers > cores:
        warnings += (f"{workers} workers share {cores} cores, so this is slower than {cores} workers would be.",)
    return Devices(workers, "cpu", warnings=warnings)


def _missing_gpu_warnings(torch_has_cuda: bool) -> list[str]:
    """Where nvidia-smi lists no GPU, say so if there are signs that the user expects one."""
    mask, cause = os.environ.get("CUDA_VISIBLE_DEVICES"), why_none_is_listed()
    if masked_names():
        problem = f"CUDA_VISIBLE_DEVICES={mask} names GPUs, but {cause or 'there is no nvidia-smi to list them'}"
        if torch_has_cuda:
            raise InputError(f"{problem}. To train on CPUs, set resources.gpus=none.")
        return [f"Training on CPUs: {problem}."]
    return [f"Training on CPUs: {cause}."] if cause and mask is None else []


def _on_gpus(resources: ResourcesConfig, gpus: list[Gpu]) -> Devices:
    usable = [gpu for gpu in gpus if not gpu.is_mig] or gpus[:1]
    workers = max(min(resources.max_workers or len(usable), len(usable)), resources.min_workers or 1)
    if workers > len(usable):
        why = f" {MIG_TRAINS_ALONE}." if usable != gpus else ""
        raise InputError(
            f"resources.workers: {workers} workers need {workers} GPUs, but only {len(usable)} can be used: "
            f"{numbers_of(usable)}.{why} Use fewer workers, or resources.gpus=none for CPUs.",
            key="resources.workers",
        )
    chosen, warnings = usable[:workers], []
    spare = numbers_of([gpu for gpu in gpus if gpu not in chosen])
    if usable != gpus and workers != resources.max_workers:
        warnings.append(f"{MIG_TRAINS_ALONE}. A run takes GPU {numbers_of(chosen)}, and leaves GPU {spare}.")
    elif spare and isinstance(resources.gpus, list):
        warnings.append(f"resources.gpus lists more GPUs than there are workers, so it leaves GPU {spare}.")
    for_trials = gpus[: resources.max_workers] if usable != gpus else []
    return Devices(workers, "cuda", tuple(chosen), tuple(warnings), tuple(for_trials))


def _requested(number: str, installed: list[Gpu], visible: list[Gpu]) -> Gpu:
    gpu = named_gpu(number, installed)
    if gpu is None:
        cause = f"this machine's GPUs are {numbers_of(installed)}" if installed else why_none_is_listed()
        message = f"resources.gpus: there is no GPU {number}: {cause or 'this machine has no nvidia-smi'}."
        raise InputError(message, key="resources.gpus")
    if gpu not in visible:
        raise InputError(
            f"resources.gpus: GPU {number} is outside CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}. "
            f"Use nvidia-smi's numbers of the visible GPUs ({numbers_of(visible) or 'none'}), or unset the variable.",
            key="resources.gpus",
        )
    return gpu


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

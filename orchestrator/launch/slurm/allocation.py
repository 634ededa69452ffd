"""What SLURM allocated to this job's tasks, and the workers that follow from it."""

import os
import re
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.config.resources import ResourcesConfig
from orchestrator.environment import in_slurm_job
from orchestrator.errors import InputError
from orchestrator.formatting import counted
from orchestrator.installation import PACKAGE_FOLDER
from orchestrator.machine import memory_bytes
from orchestrator.planning.devices import MIG_TRAINS_ALONE, NO_GPUS_FROM_SLURM, Devices
from orchestrator.planning.gpus import Gpu, installed_gpus, masked_names, named_gpu, numbers_of, slurm_gave_no_gpus

_PER_NODE_HINT = "Ask for --gpus-per-node={0} --ntasks-per-node={0}, with no --gpus-per-task or --gpu-bind."
_MIN_CPUS_PER_GPU = 2  # one launches the kernels, and Ray, NCCL, the loader and the saving thread need another


@dataclass(frozen=True)
class JobStep:
    """One `srun` of several tasks, as one of them sees it."""

    name: str
    """Unique among running steps, and new after a requeue."""
    task: int
    tasks: int
    node: int
    nodes: int
    first_host: str
    is_first_on_host: bool


def current_step() -> JobStep | None:
    """The step that this process is one of several tasks of, if any."""
    variables = os.environ
    # A shell or a batch script has SLURM_NTASKS and SLURM_PROCID too, so those do not tell.
    if not in_slurm_job() or "SLURM_STEP_ID" not in variables or int(variables.get("SLURM_STEP_NUM_TASKS", 1)) < 2:
        return None
    if "SLURM_PTY_PORT" in variables and variables.get("SLURM_TASK_PID") != str(os.getpid()) and _has_a_terminal():
        return None  # typed into the shell of `srun -n 4 --pty bash`, whose other tasks run nothing
    return JobStep(
        name=f"{variables['SLURM_JOB_ID']}.{variables['SLURM_STEP_ID']}.{requeue_count()}",
        task=int(variables["SLURM_PROCID"]),
        tasks=int(variables["SLURM_STEP_NUM_TASKS"]),
        node=int(variables["SLURM_NODEID"]),
        nodes=int(variables["SLURM_STEP_NUM_NODES"]),
        first_host=re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables["SLURM_STEP_NODELIST"]).split(",")[0],
        is_first_on_host=variables["SLURM_LOCALID"] == "0",
    )


def _has_a_terminal() -> bool:
    # An `srun` that is typed into such a shell hands its variables on to the tasks, but not its terminal.
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def requeue_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def job_id() -> str:
    """The id that names this job and no other."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one task of an array has the id of the whole array
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


@dataclass(frozen=True)
class TaskResources:
    """What one task was allocated, as it reports to task 0."""

    task: int
    node: int
    host: str
    call_digest: str
    """A digest of what the task was asked to do."""
    installation: str
    cores: frozenset[int]
    """The task's CPU affinity."""
    gpus: tuple[Gpu, ...]
    reachable_gpus: tuple[Gpu, ...]
    """The GPUs that nvidia-smi lists for the task."""
    cpus_on_host: int
    gpus_on_host: int
    memory_on_host: int
    sees_unallocated_gpus: bool


@dataclass(frozen=True)
class HostResources:
    """The pooled resources of one host's tasks. Pooling lets the host's workers see each other's GPUs."""

    task: int
    """The task that runs the host's Ray node."""
    workers: int
    gpus: tuple[Gpu, ...]
    cores: frozenset[int]
    cpus: int
    memory: int
    sees_unallocated_gpus: bool

    @property
    def devices(self) -> Devices:
        return Devices(self.workers, "cuda" if self.gpus else "cpu", self.gpus)


def task_resources(step: JobStep, call_digest: str) -> TaskResources:
    try:
        installed = tuple(installed_gpus())
    except InputError:  # nvidia-smi hangs, which matters only if a worker then needs a GPU, and that one says so
        installed = ()
    gpus_on_host, cores = int(os.environ.get("SLURM_GPUS_ON_NODE", 0)), frozenset(os.sched_getaffinity(0))
    gpus = tuple(named_gpu(name, installed) or Gpu(name, "", "") for name in masked_names())
    if not gpus and len(installed) == gpus_on_host:  # --gpu-bind=none sets no mask
        gpus = installed
    return TaskResources(
        task=step.task,
        node=step.node,
        host=socket.gethostname(),
        call_digest=call_digest,
        installation=f"{PACKAGE_FOLDER} with {sys.executable}",
        cores=cores,
        gpus=gpus,
        reachable_gpus=installed,
        cpus_on_host=int(os.environ.get("SLURM_CPUS_ON_NODE", len(cores))),
        gpus_on_host=gpus_on_host,
        memory_on_host=memory_bytes(),
        sees_unallocated_gpus=bool(installed) and slurm_gave_no_gpus(),
    )


def pool_by_host(tasks: Sequence[TaskResources], resources: ResourcesConfig) -> list[HostResources]:
    """Give each host a worker for each GPU, or without GPUs for each task. Task 0's host comes first."""
    if resources.address:
        raise InputError(
            f"resources.address: the workers would run at {resources.address}, and SLURM's {len(tasks)} tasks would "
            "idle. Add resources.address=null to train on the tasks, or use one task.",
            key="resources.address",
        )
    hosts = []
    for node in sorted({task.node for task in tasks}):
        first, *_ = local = [task for task in tasks if task.node == node]
        pool = () if resources.gpus == "none" else _pooled_gpus(local)
        cores = frozenset().union(*(task.cores for task in local))
        cpus, memory = min(first.cpus_on_host, len(cores)), first.memory_on_host
        hosts.append(HostResources(first.task, len(local), pool, cores, cpus, memory, first.sees_unallocated_gpus))
    if 0 < (gpus := sum(len(host.gpus) for host in hosts)) < len(tasks):
        raise InputError(
            f"SLURM's {len(tasks)} tasks need {len(tasks)} GPUs, but it gave them {gpus}. Ask for a GPU for each "
            "task, as with --gpus-per-node=N --ntasks-per-node=N, or set resources.gpus=none for CPUs."
        )
    return [replace(host, workers=len(host.gpus)) for host in hosts] if gpus else hosts


def allocated_devices(hosts: Sequence[HostResources], resources: ResourcesConfig, torch_has_cuda: bool) -> Devices:
    """The run's devices. The allocation overrides the config, so one written for another machine needs no change."""
    workers, gpus = sum(host.workers for host in hosts), tuple(gpu for host in hosts for gpu in host.gpus)
    warnings = []
    if not (resources.min_workers or workers) <= workers <= (resources.max_workers or workers):
        warnings.append(
            f"resources.workers is set aside: SLURM gave {counted(workers, 'GPU' if gpus else 'task')}, so there are "
            f"{counted(workers, 'worker')}."
        )
    if isinstance(resources.gpus, list):
        warnings.append(f"resources.gpus is set aside: SLURM chooses the GPUs{'' if gpus else ', and gave none'}.")
    if not gpus and resources.gpus != "none" and any(host.sees_unallocated_gpus for host in hosts):
        warnings.append(NO_GPUS_FROM_SLURM)
    if gpus and not torch_has_cuda:
        warnings.append(
            "Training on CPUs although SLURM gave GPUs: this torch was built without CUDA. Install a CUDA build."
        )
    if any(len(host.gpus) > 1 and any(gpu.is_mig for gpu in host.gpus) for host in hosts):
        warnings.append(f"{MIG_TRAINS_ALONE}. A search can use several, but for a run ask SLURM for one.")
    cpus_each = max(resources.cpus_per_worker, _MIN_CPUS_PER_GPU if gpus else 1)
    if short := next((host for host in hosts if host.cpus < host.workers * cpus_each), None):
        warnings.append(
            f"{counted(short.workers, 'worker')} on one host must do with {counted(short.cpus, 'CPU')}. "
            "Ask SLURM for more with --cpus-per-task."
        )
    return Devices(workers, "cuda" if gpus and torch_has_cuda else "cpu", gpus, tuple(warnings))


def _pooled_gpus(tasks: Sequence[TaskResources]) -> tuple[Gpu, ...]:
    pool = tuple({gpu.number: gpu for task in tasks for gpu in task.gpus}.values())
    host, given = tasks[0].host, tasks[0].gpus_on_host
    # Under cgroups, each task's nvidia-smi lists only that task's GPUs, and every task calls its own GPU 0.
    if len({task.reachable_gpus for task in tasks}) > 1 or 0 < len(pool) < min(given, len(tasks)):
        raise InputError(
            f"SLURM hides the GPUs of the tasks on {host} from each other, and NCCL cannot work across them. "
            + _PER_NODE_HINT.format(given or len(tasks))
            + " Or, where SLURM has it, add --gres-flags=allow-task-sharing to srun."
        )
    listed = tasks[0].reachable_gpus
    if listed and not given and (absent := [gpu.number for gpu in pool if not gpu.uuid]):  # the user's own mask
        raise InputError(
            f"CUDA_VISIBLE_DEVICES names {absent[0]}, but the GPUs of {host} are {numbers_of(listed)}. Correct it."
        )
    if given and not pool:
        raise InputError(
            f"SLURM gave the tasks on {host} {counted(given, 'GPU')}, but CUDA_VISIBLE_DEVICES does not say which. "
            + _PER_NODE_HINT.format(given)
        )
    return pool


def predict_devices(resources: ResourcesConfig, torch_has_cuda: bool) -> Devices | None:
    """Predict the run's devices without a rendezvous, or return None outside a step of several tasks."""
    if (step := current_step()) is None:
        return None
    own, all_tasks = task_resources(step, call_digest=""), []
    counts = [
        int(tasks)
        for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(times or 1))
    ]
    # Each host is taken to have this one's GPUs, or as many for each task.
    is_per_task = 0 < len(own.gpus) < own.gpus_on_host or "SLURM_GPUS_PER_TASK" in os.environ
    for node, tasks in enumerate(counts):
        count = len(own.gpus) * tasks if is_per_task else own.gpus_on_host or len(own.gpus)
        cpus = max(own.cpus_on_host * tasks // counts[step.node], 1)
        gpus = tuple(Gpu(str(number), "", "") for number in range(count))
        task = replace(own, node=node, gpus=gpus, gpus_on_host=count, cpus_on_host=cpus, cores=frozenset(range(cpus)))
        all_tasks += [task] * tasks
    return replace(allocated_devices(pool_by_host(all_tasks, resources), resources, torch_has_cuda), gpus=())

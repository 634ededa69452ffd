"""Our use of Ray Train's `TorchTrainer`: where its workers go, and what its failures mean."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayActorError
from ray.train import FailureConfig, PreemptionError, RunConfig, ScalingConfig, WorkerGroupError
from ray.train.backend import Backend, BackendConfig
from ray.train.torch import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch.distributed import DistError

from orchestrator.config.resources import ResourcesConfig
from orchestrator.environment import on_private_ray
from orchestrator.errors import TrainingError
from orchestrator.launch.failures import is_lost_peer
from orchestrator.launch.ray_backend import compat
from orchestrator.launch.ray_backend.fork_client import FORK
from orchestrator.launch.ray_backend.restart_policy import NoRoom
from orchestrator.planning.devices import cluster_address, worker_needs


class _Backend(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True  # NCCL needs to see the node's other workers' GPUs


class _NoProcessGroupConfig(BackendConfig):  # type: ignore[misc]
    """Leaves the process group to the workers. Ray's own lets torch's store listen on every interface."""

    backend = "chosen by the workers"

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


@dataclass(frozen=True)
class WorkerResources:
    """What each worker takes, and how they are placed."""

    resources: Mapping[str, float]
    placement: str

    @classmethod
    def of(cls, resources: ResourcesConfig, on_gpus: bool) -> "WorkerResources":
        # A Ray of our own was started with just what the workers need, whatever the config would ask of a cluster.
        asked = resources if cluster_address(resources) else ResourcesConfig()
        return cls(worker_needs(asked, on_gpus), asked.placement.upper())


def start_here(actor_or_task: Any, *arguments: Any, **options: Any) -> Any:
    """Start an actor or a task on the driver's node, which outlives the workers'."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here, **options)(actor_or_task).remote(*arguments)


def torch_trainer(
    loop: Callable[[], Any],
    workers: int,
    needs: WorkerResources,
    storage: Path,
    may_fork: bool = True,
) -> Any:
    """One group of workers, which is not replaced. It fails where they have no room for a while."""
    trainer = TorchTrainer(
        loop,
        torch_config=_NoProcessGroupConfig(),
        scaling_config=ScalingConfig(
            num_workers=workers,
            use_gpu="GPU" in needs.resources,
            resources_per_worker=dict(needs.resources),
            placement_strategy=needs.placement,
        ),
        run_config=RunConfig(
            name=uuid4().hex,
            storage_path=str(storage),
            worker_runtime_env=None if may_fork else {"env_vars": {FORK: "0"}},
            # Ray's one limit is both for waiting for room and for workers that die while they are created.
            failure_config=FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0),
        ),
    )
    if on_private_ray():  # which has no dashboard
        compat.leave_out_cleaner(trainer)
    return trainer


@dataclass(frozen=True)
class Lost:
    """Ray Train gave a group up, because these ranks were lost."""

    ranks: list[int]
    """Empty where it cannot be told."""
    cause: str | None = None
    """Where there is more to say than that a process or a node has gone."""


def interpret_failure(error: Exception, workers: int) -> Lost | NoRoom | TrainingError:
    if isinstance(error, WorkerGroupError):
        return _lost(error.worker_failures, workers)
    cause = getattr(error, "controller_failure", error)
    if compat.is_error(cause, "startup timeout"):
        return NoRoom()
    if isinstance(cause, RayActorError | PreemptionError) or compat.is_error(cause, "startup failure"):
        return Lost([], _in_words(cause))
    return TrainingError(f"Ray Train failed: {error}")


def _lost(failures: dict[int, Exception], workers: int) -> Lost:
    if lost := sorted(rank for rank, cause in failures.items() if not is_lost_peer(cause)):
        cause = failures[lost[0]]
        return Lost(lost, None if compat.is_error(cause, "health check failure") else _in_words(cause))
    # NCCL reports a wrong set-up, such as a small /dev/shm, in the same way as a lost peer.
    if told := [cause for cause in failures.values() if isinstance(cause, DistError)]:
        return Lost([], _in_words(told[0]))
    # Its peers may notice before Ray does. Then it is the one that has not complained.
    quiet = [rank for rank in range(workers) if rank not in failures]
    return Lost(quiet if len(quiet) <= len(failures) else [])


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip()

"""Every private name of Ray that we use.

Each is looked up when it is needed, so a version of Ray that renames one loses only what rests on it. What only speeds
up or diagnoses is then off, and anything else is refused by name.
"""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray

from orchestrator.errors import InputError

NAMES = {
    "startup timeout": "ray.train.v2._internal.exceptions:WorkerGroupStartupTimeoutError",
    "startup failure": "ray.train.v2._internal.exceptions:WorkerGroupStartupFailedError",
    "health check failure": "ray.train.v2._internal.exceptions:WorkerHealthCheckFailedError",
    "visible accelerators": "ray._private.utils:get_visible_accelerator_ids",
    "accelerators at import": "ray._private.worker:global_worker.original_visible_accelerator_ids",
    "setup script": "ray._private.ray_constants:SETUP_WORKER_FILENAME",
    "cluster config": "ray._private.state:state.get_cluster_config",
    "free resources": "ray._private.state:available_resources_per_node",
    "draining nodes": "ray._private.state:state.get_draining_nodes",
    "shared actor": (
        "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator:get_or_create_autoscaling_coordinator"
    ),
    "default callbacks": "ray.train.torch:TorchTrainer._create_default_callbacks",
    "cleaner": "ray.train.v2._internal.callbacks.placement_group_callback:PlacementGroupCleanerCallback",
    "ray start": "ray.scripts.scripts:start.main",
    "providers": "ray.autoscaler._private.providers:_DEFAULT_CONFIGS",
    "prepare config": "ray.autoscaler._private.util:prepare_config",
    "validate config": "ray.autoscaler._private.util:validate_config",
    "group resources": "ray.autoscaler._private.kuberay.autoscaling_config:_get_ray_resources_from_group_spec",
    "quantity": "ray.autoscaler._private.kuberay.utils:parse_quantity",
    "jobs request": "ray.job_submission:JobSubmissionClient._do_request",
}


class MissingName(InputError):
    """The installed Ray lacks a private name that the command cannot do without."""


def find(name: str) -> Any:
    """What a key of `NAMES` stands for, or None where this Ray lacks it."""
    try:
        return pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError):
        return None


def require(name: str) -> Any:
    if (found := find(name)) is None:
        raise MissingName(f"Ray {ray.__version__} has no {NAMES[name]}. Install a version that orchestrator supports.")
    return found


def is_error(error: BaseException, name: str) -> bool:
    """Whether the error is of the class that a key of `NAMES` stands for."""
    kind = find(name)
    return kind is not None and isinstance(error, kind)


def private_init_options(scratch: Path, memory: int | None, address: str | None) -> dict[str, Any]:
    """`ray.init`'s arguments for its temporary folder, its memory and its node's address."""
    return {"_temp_dir": str(scratch), "_memory": memory, "_node_ip_address": address}


def ray_start(arguments: list[str]) -> None:
    """Run `ray start` in this process, which saves another one's imports."""
    require("ray start")(arguments, standalone_mode=False)


def can_fork_workers() -> bool:
    return find("visible accelerators") is not None and find("accelerators at import") is not None


def reread_visible_accelerators() -> None:
    """Ray numbers a worker's GPUs by the mask that it saw on import, and a fork does not import it again."""
    ray._private.worker.global_worker.original_visible_accelerator_ids = require("visible accelerators")()


def replace_setup_script(path: str) -> None:
    """Have a node that this process starts run that script, by its absolute path, before each worker."""
    if find("setup script"):
        ray._private.ray_constants.SETUP_WORKER_FILENAME = path


def start_shared_actor() -> bool:
    """Start the actor that Ray Train keeps for the whole cluster, and say whether that could be done."""
    if (start := find("shared actor")) is not None:
        start()
    return start is not None


def leave_out_cleaner(trainer: Any) -> None:
    """Have a trainer start no actor to free its places, which polls each second and works only beside a dashboard."""
    if (create := find("default callbacks")) and (cleaner := find("cleaner")):
        trainer._create_default_callbacks = lambda: [one for one in create(trainer) if not isinstance(one, cleaner)]


def autoscaler_limits() -> list[tuple[dict[str, float], int]]:
    """The resources of each node type that an autoscaler may add, and how many of them."""
    config = require("cluster config")()
    groups = config.node_group_configs if config else []
    return [(dict(group.resources), sys.maxsize if group.max_count < 0 else group.max_count) for group in groups]


def free_resources() -> list[dict[str, float]] | None:
    """What is free on each node, or None where that is not known."""
    read = find("free resources")
    return list(read().values()) if read else None


def draining_nodes() -> set[str]:
    """The nodes that have had notice to leave. Ray's public way to ask costs an actor for each group of workers."""
    read = find("draining nodes")
    return set(read()) if read else set()


def launcher_providers() -> list[str]:
    return list(require("providers"))


def check_launcher_config(values: dict[str, Any]) -> dict[str, Any]:
    """Fill in a `ray up` file's defaults and validate it, as Ray does."""
    config: dict[str, Any] = require("prepare config")(values)
    require("validate config")(config)
    return config


def kuberay_resources(group: Mapping[str, Any], is_head: bool) -> dict[str, float]:
    return dict(require("group resources")(group, is_head=is_head))


def parse_quantity(quantity: object) -> Any:
    """A Kubernetes quantity, such as 500m or 2Gi, as a `Decimal`."""
    return require("quantity")(quantity)


def jobs_client(address: str, timeout_for: Callable[[str, str], object]) -> tuple[Any, str]:
    """A Jobs client whose requests have time limits, by method and endpoint, and the server's version of Ray."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):  # type: ignore[misc]
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            # Ray sets no time limit, and would wait for ever on a port that a firewall drops.
            return super()._do_request(method, endpoint, timeout=timeout_for(method, endpoint), **options)

    client = Client(address)
    return client, client._server_ray_version

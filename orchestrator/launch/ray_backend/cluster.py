"""Starting a Ray of our own or joining the user's, and finding the room that it has for workers."""

import os
import shlex
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import AuthenticationError
from ray.util import placement_group, placement_group_table, remove_placement_group

from orchestrator.environment import in_ray_job
from orchestrator.errors import InputError
from orchestrator.formatting import counted
from orchestrator.installation import PACKAGE_FOLDER
from orchestrator.launch.ray_backend import compat
from orchestrator.launch.ray_backend.fork_client import SOCKET
from orchestrator.launch.ray_backend.fork_server import PY_EXECUTABLE
from orchestrator.launch.ray_backend.trainer import WorkerResources
from orchestrator.planning.devices import Capacity, Devices, Nodes

OBJECT_STORE_BYTES = 256 * 2**20  # no tensor of ours passes through it, and Ray's default is 30% of the memory
_ATTEMPTS, _CONNECT_SECONDS = 3, 5
_SETTLING_SECONDS = 10  # nodes come in batches, and each change of size costs a restart


def start_private(devices: Devices, scratch: Path, memory: int | None = None, address: str | None = None) -> str:
    """Start a head with just these devices. Return its address, which others can join if it is on `address`."""
    _retry_start(
        ray.init,
        address="local",
        num_cpus=devices.workers,
        num_gpus=len(devices.gpus),
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        runtime_env={"py_executable": PY_EXECUTABLE},
        **compat.private_init_options(scratch, memory, address),
    )
    return str(ray.get_runtime_context().gcs_address)


def add_node(devices: Devices, scratch: Path, memory: int, address: str, head: str) -> psutil.Process:
    """Join this host to a Ray of ours, and return its raylet."""
    options = {
        "address": head,
        "node-ip-address": address,
        "temp-dir": scratch,
        "num-cpus": devices.workers,
        "num-gpus": len(devices.gpus),
        "memory": memory,
        "object-store-memory": OBJECT_STORE_BYTES,
        # Any free ports, since another job may have a node on this host.
        "min-worker-port": 0,
        "max-worker-port": 0,
        "dashboard-agent-listen-port": 0,
    }
    _retry_start(compat.ray_start, [f"--{name}={value}" for name, value in options.items()])
    return next(child for child in psutil.Process().children() if _is_live_raylet(child))


def _is_live_raylet(process: psutil.Process) -> bool:
    return process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE


def _retry_start(start: Callable[..., object], *arguments: Any, **options: Any) -> None:
    # A raylet gives its agents a fixed 15 seconds for their imports, which a cold network disk can use up.
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            start(*arguments, **options)
            return
        except Exception as error:
            if attempt == _ATTEMPTS or "timed out during startup" not in str(error):
                raise


def join(address: str) -> Capacity:
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        # The cluster gets this package from us, so the two cannot differ.
        ray.init(address=address, runtime_env={"py_modules": [str(PACKAGE_FOLDER)]})
    except AuthenticationError:
        raise _cannot_join(
            address, "it refused the token. Set RAY_AUTH_TOKEN and RAY_AUTH_MODE as it has them"
        ) from None
    except (OSError, RuntimeError, OverflowError) as error:
        raise _cannot_join(address, " ".join(str(error).split()).rstrip(".")) from None
    return capacity()


def capacity() -> Capacity:
    """The nodes that the joined cluster has, and those that its autoscaler may add."""
    now = [Nodes(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    return Capacity(now, [Nodes(resources, count) for resources, count in compat.autoscaler_limits()])


def _cannot_join(address: str, reason: str) -> InputError:
    return InputError(
        f"resources.address: cannot join a Ray cluster at {address}: {reason}. Give the head's host and its "
        "--port, or null for a private Ray.",
        key="resources.address",
    )


class CapacityProbe:
    """A request for each worker. An autoscaler sees those that wait, and the rest hold their places."""

    def __init__(self, count: int, needs: WorkerResources) -> None:
        self._groups = [placement_group([dict(needs.resources)]) for _ in range(count)]
        self.placed, self._changed_at = 0, time.monotonic()

    def has_settled(self, seconds: float = _SETTLING_SECONDS) -> bool:
        """Count again, and say whether no more places are to be expected soon."""
        placed = sum(placement_group_table(group)["state"] == "CREATED" for group in self._groups)
        if placed != self.placed:
            self.placed, self._changed_at = placed, time.monotonic()
        return placed == len(self._groups) or time.monotonic() - self._changed_at > seconds

    def close(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())


def why_no_room(workers: int, needs: WorkerResources, held: int = 0) -> str | None:
    """Why this many workers cannot start yet, if that is known. We hold the places of `held` of them."""
    if (free := compat.free_resources()) is None:
        return None
    cluster = capacity()
    room = held + sum(Nodes(resources).workers_on_each(needs.resources) for resources in free)
    if room >= workers:
        return None
    in_all = sum(nodes.workers_on_each(needs.resources) * nodes.count for nodes in cluster.now)
    if in_all >= workers:
        why = "Other jobs hold the rest"
    elif cluster.maximum:
        why = (
            "The autoscaler has been asked for more nodes, which can take some minutes; `ray status` shows how it goes"
        )
    else:
        why = "Add nodes, or give resources.workers a range"
    each = ", ".join(f"{amount:g} {name}" if amount >= 1 else name for name, amount in needs.resources.items())
    return f"Waiting for room for {counted(workers, 'worker')} ({each} each): the cluster has it for {room}. {why}."


def why_group_waits(workers: int, needs: WorkerResources) -> str | None:
    """Why Ray Train's workers have no place yet. Its request holds nothing until it holds all."""
    waiting = (group for group in placement_group_table().values() if group["state"] == "PENDING")
    return why_no_room(workers, needs) if any(len(group["bundles"]) == workers for group in waiting) else None


def every(seconds: float, after: float = 0) -> Callable[[], bool]:
    """A function that is true at most so often."""
    due = time.monotonic() + after

    def is_due() -> bool:
        nonlocal due
        if is_time := time.monotonic() >= due:
            due = time.monotonic() + seconds
        return is_time

    return is_due


def own_raylets() -> list[str]:
    """The command lines of the raylets whose workers would have our user, our Python, and our view of the machine."""
    if sys.platform != "linux" or in_ray_job():  # a job brings its own environment
        return []
    found = []
    for process in psutil.process_iter(["name", "uids"]):
        with suppress(OSError, psutil.Error, ValueError):
            if process.info["name"] == "raylet" and process.info["uids"].real == os.getuid():
                words = process.cmdline()
                workers = [word.partition("=")[2] for word in words if word.startswith("--python_worker_command=")]
                if _is_our_python(shlex.split(" ".join(workers))) and _namespaces(process.pid) == _namespaces("self"):
                    found.append(" ".join(words))
    return found


def forking_environment(workers: int, needs: WorkerResources) -> dict[str, Any] | None:
    """The runtime environment that forks a group on the user's own Ray, if it is certain to start on this machine."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if SOCKET not in os.environ or len(nodes) != 1 or capacity().maximum or compat.free_resources() is None:
        return None
    if why_no_room(workers, needs) or not any(nodes[0]["RayletSocketName"] in raylet for raylet in own_raylets()):
        return None
    if not compat.start_shared_actor():  # it outlives us, so it must not be our fork
        return None
    ours = {name: value for name, value in os.environ.items() if name == SOCKET or name.startswith("RAY_TRAIN_")}
    return {"py_executable": PY_EXECUTABLE, "env_vars": ours}


def _is_our_python(command: list[str]) -> bool:
    # By its folder too, since the Pythons of all virtual environments are links to one.
    ours = Path(sys.executable)
    return any(Path(first).parent == ours.parent and ours.samefile(first) for first in command[:1])


def _namespaces(process: int | str) -> list[Path]:
    return [Path(f"/proc/{process}/ns/{kind}").readlink() for kind in ("mnt", "net", "pid")]

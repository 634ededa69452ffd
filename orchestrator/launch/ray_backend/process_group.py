"""How a worker claims its device and joins torch's process group."""

import os
import secrets
import socket
import threading
from concurrent import futures
from dataclasses import dataclass
from datetime import timedelta

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from orchestrator.engine.distributed import World
from orchestrator.engine.heartbeat import Heartbeat
from orchestrator.errors import InputError, TrainingError
from orchestrator.formatting import abbreviated_list
from orchestrator.launch.stalls import describe_time
from orchestrator.planning.devices import installed_gpus, named_gpu

_TIMEOUT = timedelta(hours=1)  # the other ranks wait in a collective while rank 0 saves; NCCL would allow 10 minutes
_JOINING_SECONDS = 120  # at least
_ELEMENTS = 1 << 22  # enough for NCCL to use the paths that gradients take
_ADVICE = {
    "gloo": "GLOO_SOCKET_IFNAME chooses another interface.",
    "nccl": "NCCL_SOCKET_IFNAME chooses another interface, and NCCL_DEBUG=INFO says more in ray.log. If "
    "NCCL_P2P_DISABLE=1 helps, turn off PCI ACS or the IOMMU, or keep that variable.",
}


@dataclass(frozen=True)
class Master:
    """Where rank 0 serves torch's store."""

    address: str
    port: int
    secret: str

    def connect(self) -> PrefixStore:
        return PrefixStore(self.secret, TCPStore(self.address, self.port, timeout=_TIMEOUT))


def join_world(device_kind: str, heartbeat: Heartbeat, hang_seconds: float | None) -> World:
    """Claim this worker's device and join torch's process group: NCCL on GPUs, gloo on CPUs."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    device, device_name = claim_device(device_kind)
    node_address = ray.util.get_node_ip_address()
    # Left alone, gloo listens where the host's name points, which on Debian no other host can reach.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == node_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    heartbeat.current_phase = "forming the process group"
    store = serve_store(node_address, size) if rank == 0 else None
    # The store takes no token. Its keys get a secret prefix, so that a stranger cannot simply sign in as a rank.
    address, port, secret = broadcast_from_rank_zero((node_address, store.port, secrets.token_hex()) if store else None)
    group = f"{_backend(device)}, master address {address}, port {port}"
    world = World(rank, size, device, device_name, group, heartbeat)
    form_group(world, Master(address, port, secret), store, hang_seconds and max(hang_seconds / 2, _JOINING_SECONDS))
    heartbeat.current_phase = "starting"
    as_under_torchrun = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": context.get_local_rank() if device.index is None else device.index,
        "LOCAL_WORLD_SIZE": context.get_local_world_size(),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in as_under_torchrun.items()})
    return world


def form_group(world: World, master: Master, served: TCPStore | None, limit: float | None) -> None:
    """Form the group and do one all-reduce. A wrong set-up hangs in these, and would again after a restart."""
    backend, is_gpu = _backend(world.device), world.device.type == "cuda"
    variable = f"{backend.upper()}_SOCKET_IFNAME"
    place = f"{socket.gethostname()}, {variable}={os.environ.get(variable, f'(unset, so {backend} chooses)')}"
    formed: futures.Future[None] = futures.Future()

    def form() -> None:
        try:
            store = PrefixStore(master.secret, served) if served else master.connect()
            store.set(f"place of {world.rank}", place)
            if is_gpu:
                torch.cuda.set_device(world.device)  # each thread has its own
            dist.init_process_group(
                backend,
                store=store,
                rank=world.rank,
                world_size=world.size,
                timeout=_TIMEOUT,
                device_id=world.device if is_gpu else None,
            )
            if world.size > 1:
                world.all_reduce(torch.ones(_ELEMENTS, device=world.device))[0].item()
            formed.set_result(None)
        except Exception as error:
            formed.set_exception(error)

    threading.Thread(target=form, daemon=True).start()
    # Only rank 0 is sure to reach the store, so the others give it time to speak first.
    if futures.wait([formed], limit and (limit if world.is_rank_zero else 1.5 * limit)).done:
        return formed.result()
    # Over a new connection, since one that waits for a key answers nothing else.
    ranks = _describe_ranks(master.connect(), world.size) if served else f"  rank {world.rank}: {place}"
    raise TrainingError(
        f"The workers could not form their process group ({world.group}) and add up 16 MiB in "
        f"{describe_time(limit or 0)}. They must reach each other on all TCP ports. {_ADVICE[backend]} "
        f"`orchestrator doctor` checks one host, and a larger resources.hang_timeout waits longer.\n{ranks}"
    )


def _describe_ranks(store: PrefixStore, size: int) -> str:
    by_place: dict[str, list[str]] = {}
    for rank in range(size):
        key = f"place of {rank}"
        place = store.get(key).decode() if store.check([key]) else "has not reached the master's port"
        by_place.setdefault(place, []).append(str(rank))
    return "\n".join(f"  rank {abbreviated_list(ranks)}: {place}" for place, ranks in by_place.items())


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def serve_store(address: str, size: int) -> TCPStore:
    # Given a socket, torch's store listens on that one address, and on a port that no one else can take.
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(address, port, size, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def claim_device(kind: str) -> tuple[torch.device, str]:
    """Make this worker's GPU the current device before anything can open a context on another."""
    assigned = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not assigned:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return torch.device("cpu"), "CPU"
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    visible = os.environ["CUDA_VISIBLE_DEVICES"]
    device = torch.device("cuda", visible.split(",").index(assigned[0]))
    gpu = named_gpu(assigned[0], installed_gpus()) or f"GPU {assigned[0]}"
    name = f"{gpu}, which is {device} under CUDA_VISIBLE_DEVICES={visible}"
    if kind == "cpu":  # Ray's logical GPUs, with no card behind them
        return torch.device("cpu"), name
    if not torch.cuda.is_available():
        raise InputError(
            f"resources.gpus: torch {torch.__version__} on {socket.gethostname()} cannot use {gpu}. Install a "
            "CUDA build that suits the driver, or set this to none.",
            key="resources.gpus",
        )
    torch.cuda.set_device(device)
    return device, name

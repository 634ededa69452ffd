"""How a worker joins torch's process group, and tries it before training."""

import os
import re
import secrets
import socket
import threading
import time
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from orchestrator.engine.distributed import COLLECTIVE_TIMEOUT, World
from orchestrator.engine.heartbeat import Heartbeat
from orchestrator.engine.memory import is_out_of_memory
from orchestrator.errors import TrainingError
from orchestrator.formatting import abbreviated_list
from orchestrator.launch.failures import is_lost_peer
from orchestrator.launch.ray_backend.device import claim_device
from orchestrator.launch.stalls import describe_time

_JOINING_SECONDS = 120  # or a fifth of a longer hang_timeout, and one more for each rank
_SIGNING_IN_SECONDS = 2
_HUNG = TimeoutError()
_SITES_NCCL_CONF = "/etc/nccl.conf"
# Any other error of NCCL or gloo may come of a peer that was lost just now.
_SET_UP_FAULT = re.compile("nccl(System|Internal|UnhandledCuda)Error|ncclInvalid|Unable to find address")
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

    def connect(self, seconds: float = COLLECTIVE_TIMEOUT.total_seconds()) -> PrefixStore:
        return PrefixStore(self.secret, TCPStore(self.address, self.port, timeout=timedelta(seconds=seconds)))


def join_world(device_kind: str, heartbeat: Heartbeat, hang_seconds: float | None) -> World:
    """Claim this worker's device and join torch's process group: NCCL on GPUs, gloo on CPUs."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    device, device_name = claim_device(device_kind)
    node_address = ray.util.get_node_ip_address()
    choose_interface(node_address)

    heartbeat.current_phase = "forming the process group"
    store = serve_store(node_address, size) if rank == 0 else None
    # The store takes no token. Its keys get a secret prefix, so that a stranger cannot simply sign in as a rank.
    address, port, secret = broadcast_from_rank_zero((node_address, store.port, secrets.token_hex()) if store else None)
    group = f"{_backend(device)}, master address {address}, port {port}"
    world = World(rank, size, device, device_name, group, heartbeat)
    limit = max(_JOINING_SECONDS, (hang_seconds or 0) / 5) + size
    form_group(world, Master(address, port, secret), store, limit, node_address)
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


def choose_interface(node_address: str) -> None:
    """Have gloo and NCCL use the interface by which Ray's nodes reach each other, unless another was chosen."""
    interfaces = psutil.net_if_addrs()
    own = next((name for name, entries in interfaces.items() if node_address in (one.address for one in entries)), None)
    if own is None:
        return
    # Left alone, gloo listens where the host's name points, which on Debian no other host can reach.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", own)
    # NCCL prefers InfiniBand, which is right. Without it, it takes the first interface, which may be a bridge.
    has_infiniband = any(
        name.startswith("ib") and entry.family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in interfaces.items()
        for entry in entries
    )
    if not (has_infiniband or _is_in_a_nccl_conf("NCCL_SOCKET_IFNAME")):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={own}")  # without the =, eth1 would mean eth10 too


def _is_in_a_nccl_conf(variable: str) -> bool:
    """Whether one of NCCL's files sets a variable. The environment would override it."""
    for file in (os.environ.get("NCCL_CONF_FILE") or Path.home() / ".nccl.conf", _SITES_NCCL_CONF):
        with suppress(OSError):
            if any(line.startswith(f"{variable}=") for line in Path(file).read_text(errors="replace").splitlines()):
                return True
    return False


def form_group(world: World, master: Master, served: TCPStore | None, limit: float, address: str) -> None:
    """Form the group and do one all-reduce. A wrong set-up fails in these, and would again after a restart."""
    backend, is_gpu = _backend(world.device), world.device.type == "cuda"
    variable = f"{backend.upper()}_SOCKET_IFNAME"
    interface = os.environ.get(variable, f"(unset, so {backend} chooses)")
    place = f"{socket.gethostname()} at {address}, {variable}={interface}"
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
                timeout=COLLECTIVE_TIMEOUT,
                device_id=world.device if is_gpu else None,
            )
            if world.size > 1 and not world.all_reduce(torch.ones(_ELEMENTS, device=world.device)).eq(world.size).all():
                raise ArithmeticError("The sum is wrong.")
            formed.set_result(None)
        except Exception as error:
            formed.set_exception(error)

    threading.Thread(target=form, daemon=True).start()
    # Only rank 0 is sure to reach the store, so the others give it time to speak first.
    error = formed.exception() if futures.wait([formed], limit if world.is_rank_zero else 1.5 * limit).done else _HUNG
    if error is None:
        return
    if is_out_of_memory(error):
        raise error
    ranks = f"  rank {world.rank}: {place}"
    if served or error is not _HUNG:
        time.sleep(_SIGNING_IN_SECONDS)
        with suppress(dist.DistError):  # over a new connection, since one that waits for a key answers nothing else
            ranks = _describe_ranks(master.connect(_SIGNING_IN_SECONDS), world.size)
    outcome = f" in {describe_time(limit)}." if error is _HUNG else f": {' '.join(str(error).split()).rstrip('.')}."
    message = (
        f"The workers could not form their process group ({world.group}) and add up 16 MiB{outcome} They must reach "
        f"each other on all TCP ports. {_ADVICE[backend]} `orchestrator doctor` checks one host, and a larger "
        f"resources.hang_timeout waits longer.\n{ranks}"
    )
    may_pass = is_lost_peer(error) and not _SET_UP_FAULT.search(str(error))
    raise dist.DistError(message) if may_pass else TrainingError(message)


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

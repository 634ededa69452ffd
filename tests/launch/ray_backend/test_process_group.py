import socket

import torch

from orchestrator import TrainingError
from orchestrator.engine.distributed import World
from orchestrator.launch.ray_backend.process_group import Master, form_group, serve_store
from tests.support.parental import FORK


def rank_zero_of_three():
    """Rank 1 reaches the store and gets no further, and rank 2 never comes."""
    served = serve_store("127.0.0.1", 3)
    master = Master("127.0.0.1", served.port, "secret")
    (other := master.connect()).set("place of 1", "node2, GLOO_SOCKET_IFNAME=eth7")
    assert other.check(["place of 1"])
    try:
        form_group(World(0, 3, torch.device("cpu")), master, served, limit=2)
    except TrainingError as error:
        return str(error)


def test_a_group_that_cannot_form_fails_with_each_ranks_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback := socket.if_indextoname(1))
    with FORK.Pool(1) as pool:  # the thread that waits for the others never ends
        _, *ranks = pool.apply_async(rank_zero_of_three).get(60).splitlines()
    assert ranks[0] == f"  rank 0: {socket.gethostname()}, GLOO_SOCKET_IFNAME={loopback}"
    assert ranks[1] == "  rank 1: node2, GLOO_SOCKET_IFNAME=eth7"
    assert ranks[2].startswith("  rank 2: has not reached")

import os
import socket
from types import SimpleNamespace

import pytest
import torch

from orchestrator import TrainingError
from orchestrator.engine.distributed import World
from orchestrator.launch.ray_backend.process_group import Master, choose_interface, form_group, serve_store
from tests.support.parental import FORK


def rank_zero_of_three():
    """Rank 1 reaches the store and gets no further, and rank 2 never comes."""
    served = serve_store("127.0.0.1", 3)
    master = Master("127.0.0.1", served.port, "secret")
    (other := master.connect()).set("place of 1", "node2, GLOO_SOCKET_IFNAME=eth7")
    assert other.check(["place of 1"])
    try:
        form_group(World(0, 3, torch.device("cpu")), master, served, 2, "127.0.0.1")
    except TrainingError as error:
        return str(error)


def test_a_group_that_cannot_form_fails_with_each_ranks_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback := socket.if_indextoname(1))
    with FORK.Pool(1) as pool:  # the thread that waits for the others never ends
        _, *ranks = pool.apply_async(rank_zero_of_three).get(60).splitlines()
    assert ranks[0] == f"  rank 0: {socket.gethostname()} at 127.0.0.1, GLOO_SOCKET_IFNAME={loopback}"
    assert ranks[1] == "  rank 1: node2, GLOO_SOCKET_IFNAME=eth7"
    assert ranks[2].startswith("  rank 2: has not reached")


def alone():
    served = serve_store("127.0.0.1", 1)
    try:
        form_group(World(0, 1, torch.device("cpu")), Master("127.0.0.1", served.port, "s"), served, 60, "127.0.0.1")
    except TrainingError as error:
        return str(error)


def test_an_interface_that_is_not_there_is_named_and_not_tried_again(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with FORK.Pool(1) as pool:
        assert pool.apply_async(alone).get(60).endswith("at 127.0.0.1, GLOO_SOCKET_IFNAME=absent0")


@pytest.mark.parametrize(
    ("other", "variables", "conf", "expected"),
    [
        ("bmc0", {}, "NCCL_DEBUG=WARN", "=eth1"),
        ("ib0", {}, "", None),
        ("bmc0", {"NCCL_SOCKET_IFNAME": "^docker"}, "", "^docker"),
        ("bmc0", {}, "NCCL_SOCKET_IFNAME=hsn", None),
    ],
    ids=["by default", "InfiniBand", "the user's", "the site's"],
)
def test_nccl_is_given_the_nodes_interface_unless_there_is_a_better(
    tmp_path, monkeypatch, other, variables, conf, expected
):
    (tmp_path / "nccl.conf").write_text(conf)
    addresses = {other: "169.254.0.2", "eth1": "10.0.0.2"}
    interfaces = {name: [SimpleNamespace(family=socket.AF_INET, address=one)] for name, one in addresses.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.setattr("os.environ", variables | {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    choose_interface("10.0.0.2")
    assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ.get("NCCL_SOCKET_IFNAME")) == ("eth1", expected)

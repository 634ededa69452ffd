"""A Ray cluster of a head and three nodes, each node a host with a network link that can be cut."""

import subprocess

import psutil

from tests.support.clusters import Cluster

NODES = ("node1", "node2", "node3")
_HEAD = "10.88.0.254"
_ONE_MACHINE = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def connect():
    ip("link add hub type bridge")
    ip(f"address add {_HEAD}/24 dev hub")
    ip("link set hub up")
    for number, name in enumerate(NODES, 1):
        ip(f"netns add {name}")
        ip(f"link add {name} master hub up type veth peer name eth0 netns {name}")
        ip(f"-n {name} address add 10.88.0.{number}/24 dev eth0")
        ip(f"-n {name} link set eth0 up")
        ip(f"-n {name} link set lo up")


class Hosts(Cluster):
    def __init__(self):
        super().__init__(dict.fromkeys(_ONE_MACHINE))
        self.by_name = {}

    def start(self):
        self.start_head(f"--node-ip-address={_HEAD}", cpus=0, host=_HEAD)
        for name in NODES:
            self.bring_up(name)

    def bring_up(self, name):
        """In place of whatever is left of the node that was there."""
        if name in self.by_name:
            self.kill(self.by_name[name])
        ip(f"link set {name} up")
        on_the_host = ["nsenter", f"--net=/run/netns/{name}", "unshare", "--uts"]
        on_the_host += ["sh", "-c", 'hostname "$0" && exec "$@"', name]
        address = f"--node-ip-address=10.88.0.{NODES.index(name) + 1}"
        self.by_name[name] = self.add_node(address, cpus=1, prefix=on_the_host)

    def actors_left(self):
        titles = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
        return [title for title in titles if title.startswith(("ray::RayTrainWorker", "ray::Train", "ray::Mailbox"))]

"""A real Ray cluster with token authentication, which reaches out to nothing."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from orchestrator.environment import private_environment
from orchestrator.launch.ray_backend.process import end_session
from tests.support.command import wait_until
from tests.support.free_ports import free_port

_TO_JOIN = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
_NODE = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]


class Cluster:
    """`variables` are set on every node, or with None unset. A node's `prefix` is a command that runs its Ray."""

    def __init__(self, variables=None):
        self.scratch, self.nodes = Path(tempfile.mkdtemp(dir="/tmp")), []
        # A cluster knows nothing of the run that will use it.
        ours = {name: value for name, value in private_environment(self.scratch).items() if "_USERS_" not in name}
        self._variables = {name: value for name, value in (ours | (variables or {})).items() if value is not None}
        paths = (self._variables.get("PYTHONPATH"), str(Path(__file__).with_name("node_site")))
        self._variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self.environment = {name: self._variables[name] for name in _TO_JOIN if name in self._variables}
        """What a command needs to join it."""

    def start_head(self, *options, cpus, host="127.0.0.1", prefix=()):
        port = free_port()
        self.address = f"{host}:{port}"
        own = ["--head", f"--port={port}", f"--temp-dir={self.scratch}", f"--ray-client-server-port={free_port()}"]
        return self._start([*own, "--include-dashboard=false", *options], cpus, prefix)

    def add_node(self, *options, cpus, prefix=()):
        return self._start([f"--address={self.address}", *options], cpus, prefix)

    def kill(self, node):
        end_session(node.pid)
        node.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            self.kill(node)
        shutil.rmtree(self.scratch)

    def _start(self, options, cpus, prefix):
        log = self.scratch / f"node{len(self.nodes)}.log"
        start = [*prefix, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *_NODE]
        with log.open("w") as file:
            node = subprocess.Popen(
                [*start, f"--num-cpus={cpus}", "--num-gpus=0", f"--object-store-memory={2**27}", *options],
                cwd=self.scratch,
                env=self._variables,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

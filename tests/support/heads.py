"""A Ray head that takes jobs as a real cluster's does: it has neither this package nor the user's folder."""

import shlex
import socket
import subprocess
import sysconfig
import threading
import venv
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

from tests.support.command import wait_until
from tests.support.free_ports import free_port
from tests.support.runs import ROOT


def python_without_us(folder):
    """An environment of links to all other packages, which is quick for Ray to clone."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "orchestrator" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin/python"
    assert subprocess.run([python, "-I", "-c", "import orchestrator"], capture_output=True).returncode == 1
    return python


def blind_to(folders, python):
    """A node's prefix, which runs its Ray with that Python, and with empty folders over these and this package."""
    mounts = [f"mount -t tmpfs none {shlex.quote(str(folder))}" for folder in (*folders, ROOT / "orchestrator")]
    return ["unshare", "--mount", "sh", "-c", " && ".join([*mounts, f'exec {python} "$@"'])]


def start_with_dashboard(cluster, prefix, cpus=2):
    port = free_port()
    cluster.start_head("--include-dashboard=true", f"--dashboard-port={port}", cpus=cpus, prefix=prefix)
    cluster.dashboard_port, cluster.url = port, f"http://127.0.0.1:{port}"
    logs = cluster.scratch / "session_latest/logs"
    wait_until(lambda: any("agent http address" in log.read_text() for log in logs.glob("dashboard_agent*.log")))


def build_wheel(folder, name, source, requires=()):
    folder.mkdir(exist_ok=True)
    with ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        needs = "".join(f"Requires-Dist: {one}\n" for one in requires)
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{needs}")
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")


class Tunnel:
    """A forwarded port, which can be cut as an ssh tunnel is."""

    def __init__(self, port):
        self._port, self._listener, self._sockets = port, socket.create_server(("127.0.0.1", 0)), []
        self.url, self.is_cut = f"http://127.0.0.1:{self._listener.getsockname()[1]}", False
        threading.Thread(target=self._serve, daemon=True).start()

    def cut(self):
        self.is_cut = True
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as one:
                one.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._sockets.append(self._listener)
        self.cut()

    def _serve(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.is_cut:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=_pass_on, args=pair, daemon=True).start()


def _pass_on(source, target):
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)

"""A real SLURM with two hosts, and its commands as a user on its login host runs them."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.command import wait_until
from tests.support.programs import need, need_namespaces
from tests.support.runs import ROOT

ORCHESTRATOR = (sys.executable, "-m", "orchestrator")
PRINT_STATUS = ("bash", "-c", '"$@"; status=$?; echo "task $SLURM_PROCID: $status"; exit $status', "-")
"""Put before a task's command."""


class Slurm:
    def __init__(self):
        need("slurmctld", "SLURM")
        need("munged", "MUNGE")
        need_namespaces()
        self._folder = tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")
        self._keeper = subprocess.Popen(
            [Path(__file__).with_name("with-slurm"), self._folder.name, "sh", "-c", "echo ready; cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline() == b"ready\n"
        (self._first_process,) = psutil.Process(self._keeper.pid).children()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._keeper.communicate()
        self._folder.cleanup()

    def start(self, folder, *command, environment=None):
        inside = ["nsenter", f"--target={self._first_process.pid}", "--net", "--mount", "--uts", "--pid"]
        ours = {"SLURM_CONF": f"{self._folder.name}/slurm.conf", "TMPDIR": "/run/own", "PYTHONPATH": str(ROOT)}
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "OMP_"))}
        return subprocess.Popen(
            [*inside, "env", f"--chdir={folder}", *map(str, command)],
            env=variables | ours | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, folder, *command, status=0, environment=None):
        """Return all that it printed."""
        return finish(self.start(folder, *command, environment=environment), status)

    def job(self, job):
        shown = self.run("/", "scontrol", "--oneliner", "show", "job", job)
        return dict(field.split("=", 1) for field in shown.split() if "=" in field)

    def wait_until(self, job, *states):
        deadline = time.monotonic() + 300
        while (shown := self.job(job))["JobState"] not in states:
            assert time.monotonic() < deadline, shown
            time.sleep(0.5)
        return shown

    def wait_for_an_empty_queue(self):
        wait_until(lambda: not self.run("/", "squeue", "--noheader"))

    def leftovers(self):
        """Processes that are not SLURM's own, and the hosts' temporary files."""
        own = {"slurmctld", "slurmscriptd", "slurmd", "slurmstepd", "munged", "sh", "cat"}
        processes = [child for child in self._first_process.children(recursive=True) if _name(child) not in own | {""}]
        files = self.run("/", "srun", "--nodes=2", "find", "/run/own", "-name", "orch*", "-prune").split()
        return processes + files


def finish(process, status=0):
    printed, _ = process.communicate(timeout=380)
    assert process.returncode == status, printed
    return printed


def _name(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""

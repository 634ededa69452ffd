import os
import shlex
import subprocess
import sys
import tempfile

import psutil
import pytest

from orchestrator.launch.ray_backend.fork_client import SOCKET
from orchestrator.launch.ray_backend.fork_server import PY_EXECUTABLE
from orchestrator.launch.ray_backend.process import end_session
from tests.support.command import wait_until
from tests.support.runs import ROOT

SERVER = (
    "import sys, pathlib; from orchestrator.launch.ray_backend import fork_server; "
    "fork_server.start(pathlib.Path(sys.argv[1]), [])"
)
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
WORKER = """
import os, sys
print(os.getpid(), "torch" in sys.modules, __name__, sys.argv[1], os.environ["GIVEN"], os.getcwd(), flush=True)
sys.stdin.read()
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")


@pytest.fixture(scope="module")
def socket():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        starter = subprocess.Popen(
            [sys.executable, "-c", SERVER, folder], cwd=ROOT, env=os.environ | ASCII, start_new_session=True
        )
        assert starter.wait() == 0
        yield f"{folder}/fork"
        end_session(starter.pid)


def start(folder, **variables):
    """Return the client, the worker's process, and what that says of itself."""
    (folder / "worker.py").write_text(WORKER)
    command, pipes = [*shlex.split(PY_EXECUTABLE), "worker.py", "word"], {"stdin": -1, "stdout": -1, "text": True}
    client = subprocess.Popen(command, cwd=folder, env={"GIVEN": "value"} | variables, **pipes)
    process, *said = client.stdout.readline().split()
    return client, int(process), said


def test_a_fork_has_its_imports_done_and_the_clients_arguments_variables_folder_and_streams(socket, tmp_path):
    client, _, said = start(tmp_path, **{SOCKET: socket}, NOT_ASCII="é")
    assert said == ["True", "__main__", "word", "value", str(tmp_path)]
    client.communicate(timeout=30)


@pytest.mark.parametrize("first", ["client", "worker"])
def test_a_worker_and_its_client_end_together(socket, tmp_path, first):
    client, worker, _ = start(tmp_path, **{SOCKET: socket})
    psutil.Process(client.pid if first == "client" else worker).kill()
    client.wait(30)
    wait_until(lambda: not psutil.pid_exists(worker), seconds=30)


@pytest.mark.parametrize("variables", [{}, {SOCKET: "gone"}])
def test_without_a_server_the_client_becomes_the_worker(tmp_path, variables):
    client, worker, said = start(tmp_path, **variables)
    assert (worker, said[0]) == (client.pid, "False")
    client.communicate(timeout=30)

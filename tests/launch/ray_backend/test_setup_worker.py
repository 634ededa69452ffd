import subprocess
import sys

import pytest
from ray._private.runtime_env.context import RuntimeEnvContext
from ray._private.workers import setup_worker as rays

from orchestrator.launch.ray_backend import setup_worker
from orchestrator.launch.ray_backend.fork_server import PY_EXECUTABLE

WORKER = "import os, sys; print(sys.argv[1:], os.environ.get('GIVEN'), os.getcwd(), sys.flags.isolated)"


@pytest.mark.parametrize(
    ("context", "imports_ray"),
    [
        ({"py_executable": PY_EXECUTABLE, "env_vars": {"GIVEN": "a b"}}, False),
        ({"py_executable": f"{sys.executable} -I"}, False),
        ({"env_vars": {"GIVEN": "${HOME}/a"}}, True),
        ({"command_prefix": ["cd", "/", "&&"]}, True),
    ],
)
def test_a_worker_starts_as_under_rays_own_script(tmp_path, monkeypatch, context, imports_ray):
    def start(script):
        options = [f"--serialized-runtime-env-context={RuntimeEnvContext(**context).serialize()}", "--language=PYTHON"]
        command = [sys.executable, script.__file__, tmp_path / "worker.py", "--word=it's", *options, "--last"]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    (tmp_path / "worker.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    ours = start(setup_worker)
    assert ours.stdout == start(rays).stdout
    assert ("ray._private" in ours.stderr) == imports_ray

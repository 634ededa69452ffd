import os
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from tests.support.command import Command
from tests.support.ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_CACHE = tempfile.TemporaryDirectory(prefix="orchestrator-test-cache-")
os.environ |= {"ORCHESTRATOR_CACHE": _CACHE.name, "HF_HUB_OFFLINE": "1"}

GPUS = "\n".join(f"{number}, GPU-{str(number) * 8}-aaaa, Test Card" for number in range(8))


# Each group of tests runs in one process, which starts its servers once. Ray keeps both cores busy while it starts, so
# its tests are in just two groups, of about equal length. They come first, and the others fill the time that they wait.
_ON_CLUSTERS = ("test_chaos", "test_on_two_hosts", "test_submit_on_ray")
_SHARED_SERVERS = {"s3": "S3", "slurm": "SLURM"}


def _group_of(item):
    if item.get_closest_marker("ray"):
        return "ray-clusters" if item.path.stem in _ON_CLUSTERS else "ray-local"
    servers = (group for fixture, group in _SHARED_SERVERS.items() if fixture in item.fixturenames)
    return next(servers, f"{item.path.parent.name}-{item.path.stem}")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    items.sort(key=lambda item: not item.get_closest_marker("ray"))


@pytest.fixture(autouse=True)
def _default_compiler():
    """Some toy tasks force a backend on `torch.compile`, which would last for the rest of the process."""
    yield
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.set_stance("default")


@pytest.fixture(scope="session")
def ranks():
    started = Ranks(3)
    yield started
    started.close()


@pytest.fixture
def command(tmp_path):
    """Starts `python -m orchestrator ...` in `tmp_path`."""
    started = []

    def start(*arguments, environment=None):
        started.append(Command(tmp_path, *arguments, environment=environment))
        return started[-1]

    yield start
    for one in started:
        one.kill()


@pytest.fixture
def machine_with_gpus(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path that lists so many GPUs."""

    def install(count):
        script = tmp_path / "bin/nvidia-smi"
        script.parent.mkdir(exist_ok=True)
        script.write_text(f"#!/bin/sh\necho '{GPUS}' | head -n {count}\n")
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install

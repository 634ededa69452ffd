import os
import sys
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.command import Command
from tests.support.garbage import collect_and_freeze, collect_seldom
from tests.support.gpus import ARE_PRETEND
from tests.support.ranks import Ranks
from tests.support.runs import PRETEND_GPU

collect_seldom()
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_CACHE = tempfile.TemporaryDirectory(prefix="orchestrator-test-cache-")
os.environ |= {"ORCHESTRATOR_CACHE": _CACHE.name, "HF_HUB_OFFLINE": "1"}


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


def pytest_runtest_logstart():
    collect_and_freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("real_gpu" if ARE_PRETEND else "pretend_gpu"):
        pytest.skip(f"needs {'real' if ARE_PRETEND else 'pretend'} GPUs")


@pytest.fixture(autouse=True)
def _default_compiler():
    """Some toy tasks force a backend on `torch.compile`, which would last for the rest of the process."""
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("default")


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
def machine_with_gpus(monkeypatch):
    """Puts an nvidia-smi on the path that lists so many GPUs, with any other driver, capability or mig."""

    def install(count, **settings):
        monkeypatch.setenv("PATH", f"{PRETEND_GPU / 'bin'}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("PRETEND_GPUS", str(count))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, value in settings.items():
            monkeypatch.setenv(f"PRETEND_GPU_{name.upper()}", value)

    return install

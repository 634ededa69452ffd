"""A container's limits, in the files of both versions of cgroups."""

import psutil
import pytest
import torch

from orchestrator import InputError, machine
from orchestrator.config.resources import ResourcesConfig
from orchestrator.launch.sites import local_devices

GIB = 2**30
VERSION_1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n"
QUOTA, PERIOD, LIMIT = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us", "memory/memory.limit_in_bytes"


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """A host of 192 cores."""
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(192)))
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")

    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".strip() + "\n")

    return write


@pytest.mark.parametrize(
    ("own", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "800000 100000", "memory.max": GIB}, 8, GIB),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "max"}, 1, None),
        ("0::/pod/app", {"pod/cpu.max": "450000 100000", "pod/app/cpu.max": "max 100000", "pod/memory.max": 9}, 4, 9),
        ("0::/pod/app", {"other/cpu.max": "100000 100000"}, 192, None),
        (VERSION_1, {QUOTA: 3000, PERIOD: 1000, LIMIT: 9}, 3, 9),
        (VERSION_1, {QUOTA: -1, PERIOD: 1000, LIMIT: 2**63}, 192, None),
    ],
    ids=["a pod", "half a core", "a parent's", "another's", "version 1", "version 1 without limits"],
)
def test_the_tightest_limit_above_this_process_counts(confine, own, files, cores, memory):
    confine(own, files)
    assert (machine.core_count(), machine.memory_bytes()) == (cores, memory or psutil.virtual_memory().total)


def test_a_command_keeps_to_its_containers_cores_and_memory(confine, monkeypatch):
    confine("0::/", {"cpu.max": "200000 100000", "memory.max": GIB})
    monkeypatch.setattr("os.environ", {})
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        local_devices(ResourcesConfig(gpus="none"), owns_process=True)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    with pytest.raises(InputError, match=r"8 workers cannot start in .* 1\.0 GiB"):
        local_devices(ResourcesConfig(gpus="none", workers=8), owns_process=False)

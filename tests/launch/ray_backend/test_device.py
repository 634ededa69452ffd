import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import ray

from orchestrator import InputError, TrainingError
from orchestrator.environment import CHOSEN_GPUS
from orchestrator.launch.ray_backend.device import ProcessId, claim_device, end_predecessors


def test_an_earlier_worker_has_gone_before_the_next_starts_and_a_stranger_with_its_id_is_spared():
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        assert end_predecessors([ProcessId(child.pid, process.create_time() - 1)]) and child.poll() is None
        assert end_predecessors([ProcessId(child.pid, process.create_time())])
        assert process.status() == psutil.STATUS_ZOMBIE


def test_the_loader_processes_of_a_dead_worker_are_waited_for():
    script = "import os, time\nif loader := os.fork(): print(loader)\nelse: os.close(1), time.sleep(0.5)"
    with subprocess.Popen([sys.executable, "-S", "-c", script], stdout=subprocess.PIPE, process_group=0) as worker:
        loader = int(worker.stdout.read())
    assert end_predecessors([ProcessId(worker.pid, 0)])
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(loader).status() == psutil.STATUS_ZOMBIE


def test_a_card_that_is_not_the_runs_is_never_used(monkeypatch):
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [0])
    monkeypatch.setattr("os.environ", {CHOSEN_GPUS: "6,4", "CUDA_VISIBLE_DEVICES": "0,1"})
    with pytest.raises(TrainingError, match="GPU 0, though the run has GPU 6,4"):
        claim_device("cuda")


def test_a_gpu_that_ray_assigns_through_another_variable_is_refused_in_words(monkeypatch):
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [1])
    monkeypatch.setattr("torch.version.hip", "7.1")
    monkeypatch.setattr("os.environ", {"HIP_VISIBLE_DEVICES": "1"})
    with pytest.raises(InputError, match="Only NVIDIA's"):
        claim_device("cuda")

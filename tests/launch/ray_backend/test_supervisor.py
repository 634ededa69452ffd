"""Ray Train's own workers, on one private Ray that these tests share."""

from functools import partial

import pytest
import torch

from orchestrator import InputError, TrainingError
from orchestrator.config.resources import ResourcesConfig
from orchestrator.events import Note, Replanned, Restarting, Started
from orchestrator.launch.ray_backend.process import RayProcess
from orchestrator.launch.stalls import reporting_stalls
from orchestrator.planning.devices import Devices, choose_local
from orchestrator.search.pools import TunePool
from orchestrator.search.trial_spec import PoolSettings, Probe, Trial
from orchestrator.signals import StopSignals
from tests.support import plain
from tests.support.runs import ROOT, column, job_for, toy, weights
from tests.support.sharded import gap, plain_stack, stack

pytestmark = pytest.mark.ray


# While a file is there, Ray Train's workers die as they are created, as where their image lacks a package.
BREAKING = """
import os, sys

def fail(self):
    raise ImportError("no such package here")

def break_workers():
    if os.path.exists(os.path.join(os.path.dirname(__file__), "broken")):
        sys.modules["ray.train.v2._internal.execution.worker_group.worker"].RayTrainWorker.__init__ = fail

os.register_at_fork(after_in_child=break_workers)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(BREAKING)
    return folder


@pytest.fixture(scope="module")
def ray(site):
    with RayProcess(is_private=True, variables={"PYTHONPATH": f"{site}:{ROOT}"}) as process:
        process.start_private(Devices(3, "cpu"))
        yield process


def test_ray_workers_match_a_plain_single_batch_loop(ray, tmp_path):
    """The sentences have uneven lengths, and each epoch's last batch is one example."""
    training = {"duration": "3 epochs", "micro_batch_size": 3, "clip_grad_norm": 0.3}
    config = toy("Sentences", tmp_path, {"size": 33}, training=training, optimizer={"name": "adamw", "lr": 0.01})
    events = []
    ray.train(job_for(config, 3), events.append, StopSignals())

    expected, losses = plain.train_sentences(33, 8, 15, partial(torch.optim.AdamW, lr=0.01), clip=0.3)
    assert plain.largest_difference(weights(tmp_path), expected) < 1e-12
    assert column(tmp_path, "train_loss") == pytest.approx(losses, abs=1e-12)
    (started,) = (event for event in events if isinstance(event, Started))
    assert len({worker.process_id for worker in started.workers}) == 3


def test_a_rank_that_runs_out_of_memory_restarts_all_with_a_smaller_micro_batch(ray, tmp_path):
    saved = tmp_path / "checkpoints/step-000000004/manifest.json"
    options = {"room": 4, "cramped_from": 6, "on_rank": 1, "awaited": str(saved)}
    sections = {"training": {"global_batch_size": 12, "duration": "9 steps"}, "checkpoints": {"every": "2 steps"}}
    events = []
    ray.train(job_for(toy("cramped.py:Cramped", tmp_path, options, **sections), 2), events.append, StopSignals())

    expected, _ = plain.train_sentences(37, 12, 9, partial(torch.optim.SGD, lr=0.1))
    assert plain.largest_difference(weights(tmp_path), expected | {"steps": torch.tensor(9)}) < 1e-12
    assert [event.detail[:6] for event in events if isinstance(event, Restarting)] == ["Rank 1"]
    assert [event.plan.micro_batch_size for event in events if isinstance(event, Replanned)] == [3]
    assert [event.state.step for event in events if isinstance(event, Started)] == [0, 4]


def test_a_sharded_worker_that_is_killed_in_a_save_and_in_a_step_costs_only_time(ray, tmp_path):
    sections = {"options": {"markers": str(tmp_path)}, "checkpoints": {"every": "2 steps"}}
    events = []
    ray.train(job_for(stack(tmp_path / "run", "full", task="Mortal", **sections), 2), events.append, StopSignals())

    assert [event.cause for event in events if isinstance(event, Restarting)] == ["worker lost"] * 2
    assert [event.state.step for event in events if isinstance(event, Started)][:2] == [0, 2]
    assert gap(tmp_path / "run", plain_stack()[-1]) < 1e-10


def test_a_trial_on_two_workers_that_runs_out_of_memory_gets_new_ones_and_completes(ray, tmp_path):
    config = toy("cramped.py:Cramped", tmp_path, {"room": 2, "on_rank": 1})
    pool = TunePool(ray, PoolSettings(1, 2, False, False, None), lambda: None, StopSignals())
    (outcome,) = pool.time_steps([Trial(0, job_for(config, 2), Probe())])
    assert (outcome.status, outcome.steps, outcome.error) == ("completed", 6, None)


def waiting_job(tmp_path, *habits):
    """A job that does these things and a wait while it starts, and a function that ends the wait when told of it."""
    options = {"habits": ["wait", *habits], "during": "model", "gate": str(tmp_path / "gate")}
    job = job_for(toy("parental.py:Parent", tmp_path / "run", options, resources={"hang_timeout": "4 seconds"}), 1)
    return job, lambda text: "in wait\n" in text and (tmp_path / "gate").write_text(text)


def test_a_worker_is_shown_where_it_starts_slowly_can_end_its_children_and_is_refused_a_signal_handler(ray, tmp_path):
    job, hear = waiting_job(tmp_path, "fork", "use_event_loop", "set_alarm")
    with pytest.raises(InputError, match=r"^\S*parental.py:\d+: .*--in-process"):
        ray.train(job, lambda event: isinstance(event, Note) and hear(event.text), StopSignals())
    assert "starting" in (tmp_path / "gate").read_text()


def test_a_trial_is_shown_where_it_starts_slowly_and_can_end_its_children(ray, tmp_path):
    job, hear = waiting_job(tmp_path, "fork")
    with reporting_stalls(None, hear, "searching"):
        pool = TunePool(ray, PoolSettings(1, 1, False, False, None), lambda: None, StopSignals())
        (outcome,) = pool.time_steps([Trial(3, job, Probe())])
    assert (outcome.status, outcome.error) == ("completed", None)
    assert (tmp_path / "gate").read_text().startswith("Trial 3: Rank 0")


def test_a_worker_that_dies_while_it_is_created_counts_as_lost(ray, site, tmp_path):
    job = job_for(toy("Sentences", tmp_path, resources={"max_failures": 0}), 1)
    (site / "broken").touch()
    try:
        with pytest.raises(TrainingError, match=r"(?s)no such package here.*max_failures \(0\)"):
            ray.train(job, lambda _: None, StopSignals())
    finally:
        (site / "broken").unlink()


def test_workers_get_exactly_the_chosen_gpus_and_each_is_named(tmp_path, machine_with_gpus, monkeypatch):
    """Ray's GPUs are only numbers here, so the tensors stay on the CPU."""
    machine_with_gpus(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,4")
    gpus = choose_local(ResourcesConfig(workers=2), torch_has_cuda=True).gpus
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")  # as with resources.gpus, Ray's process starts before the choice
    events = []
    with RayProcess(is_private=True) as ray:
        ray.start_private(Devices(2, "cpu", gpus))
        ray.train(job_for(toy("Surroundings", tmp_path, {"folder": str(tmp_path)}), 2), events.append, StopSignals())

    (started,) = (event for event in events if isinstance(event, Started))
    assert sorted(worker.device for worker in started.workers) == [
        "GPU 4 (Pretend Card, GPU-44444444-aaaa), which is cuda:0 under CUDA_VISIBLE_DEVICES=4,6",
        "GPU 6 (Pretend Card, GPU-66666666-aaaa), which is cuda:1 under CUDA_VISIBLE_DEVICES=4,6",
    ]
    assert {(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)} == {"4,6"}

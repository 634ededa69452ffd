"""The refusals are torch's own, for a tensor larger than any memory."""

from functools import partial

import numpy as np
import pytest
import torch

import orchestrator
from orchestrator.engine.distributed import World
from orchestrator.engine.memory import is_out_of_memory, probe_memory
from orchestrator.launch.failures import is_lost_peer
from orchestrator.maths.batching import largest_even_part
from orchestrator.search.trial_spec import Probe, Trial
from orchestrator.search.trials import TrialRunner
from orchestrator.store.run_folder import RunFolder
from orchestrator.tasks.loading import LoadedTask
from tests.support import plain
from tests.support.runs import column, job_for, result, toy, weights


def cramped(output, training=None, evaluation=None, **options):
    training = {"global_batch_size": 12, "duration": "9 steps"} | (training or {})
    sections = {"training": training, "evaluation": evaluation or {}, "checkpoints": {"every": "2 steps"}}
    return toy("cramped.py:Cramped", output, options, **sections)


@pytest.mark.parametrize(
    ("size", "room", "expected"), [(64, 64, 64), (64, 63, 32), (64, 30, 22), (12, 5, 4), (7, 0, 1), (1, 0, 1)]
)
def test_a_share_is_cut_into_the_fewest_equal_parts_that_fit(size, room, expected):
    assert largest_even_part(size, lambda part: part <= room) == expected


@pytest.mark.parametrize("headroom", [1000, 2**60], ids=["with headroom", "where there is none to be had"])
def test_probing_shrinks_the_micro_batch_and_nothing_else(tmp_path, headroom):
    job = job_for(cramped(tmp_path, room=5), 1)
    plan = probe_memory(
        LoadedTask(job.config, job.folders), job.config, job.plan, World(0, 1, torch.device("cpu")), headroom
    )
    changed = {name: value for name, value in vars(plan).items() if value != getattr(job.plan, name)}
    assert changed == {"micro_batch_size": 4, "evaluation_batch_size": 4, "accumulation": 3}


def probed(job):
    loaded = LoadedTask(job.config, job.folders)
    return loaded, probe_memory(loaded, job.config, job.plan, World(0, 1, torch.device("cpu")), 0)


@pytest.mark.parametrize("kept", ["by the task", "in a global"])
def test_probing_leaves_no_trace_in_a_model_that_is_built_only_once(tmp_path, kept):
    loaded, _ = probed(job_for(toy("own_data.py:KeepsItsModel", tmp_path, {"kept": kept}), 1))
    norm = loaded.model()[1]
    assert (norm.num_batches_tracked, norm.running_var.tolist(), norm.weight.grad) == (0, [1], None)
    assert loaded.task.calls == 0


def test_a_gradient_that_overflows_float16_does_not_spoil_the_probe(tmp_path):
    sections = {"training": {"precision": "float16", "global_batch_size": 2048}, "optimizer": {"name": "adamw"}}
    _, plan = probed(job_for(toy("own_data.py:FarTargets", tmp_path, **sections), 1))
    assert plan.micro_batch_size == 1024


def test_a_batch_that_only_the_probe_takes_fails_nothing(tmp_path):
    job = job_for(toy("own_data.py:Gaps", tmp_path, {"missing": [0, 1, 2, 3]}, training={"global_batch_size": 4}), 1)
    assert probed(job)[1] == job.plan


@pytest.mark.parametrize("kept", ["by the task", "in a global"])
def test_a_trial_does_not_start_from_the_weights_of_the_one_before(tmp_path, kept):
    runner, job = TrialRunner(), job_for(toy("own_data.py:KeepsItsModel", tmp_path, {"kept": kept}), 1)
    trial = Trial(1, job, Probe(evaluations=(3, 6), validation_examples=4))
    first, second = (runner.run(trial, World(0, 1, torch.device("cpu")), None).curve for _ in range(2))
    assert first == second and first[0][1] != first[1][1]


@pytest.mark.parametrize(("draw", "is_shared"), [("numpy", False), ("a counter", False), (None, True)])
def test_trials_share_their_data_only_while_it_is_unchanged(tmp_path, draw, is_shared):
    task = ("own_data.py:Draws", tmp_path, {"draw": draw}) if draw else ("Points", tmp_path)
    job = job_for(toy(*task), 1)
    loaded = LoadedTask(job.config, job.folders)
    first = loaded.for_another_run(job.config).examples("train")
    batch = first.batch(np.arange(2), epoch=0)
    second = loaded.for_another_run(job.config).examples("train")
    assert (second is first) == is_shared
    assert torch.equal(second.batch(np.arange(2), epoch=0)[0], batch[0])


def test_running_out_later_goes_on_from_the_checkpoint_with_the_same_global_batch_and_steps(tmp_path):
    ended = orchestrator.run(cramped(tmp_path, room=4, cramped_from=6), in_process=True)

    expected, losses = plain.train_sentences(37, 12, 9, partial(torch.optim.SGD, lr=0.1))
    assert plain.largest_difference(weights(tmp_path), expected | {"steps": torch.tensor(9)}) < 1e-12
    assert column(tmp_path, "train_loss") == pytest.approx(losses, abs=1e-12)
    restarts = [(one["cause"], one["step"], one["micro_batch_size"]) for one in result(tmp_path)["restarts"]]
    assert restarts == [("out of memory", 4, 6), ("out of memory", 4, 3)]
    assert orchestrator.plan(tmp_path / "config.yaml").micro_batch_size == ended.restarts[-1].micro_batch_size


def test_a_whole_trial_that_runs_out_goes_on_as_a_run_does_and_records_its_smaller_batch(tmp_path):
    trial = Trial(1, job_for(cramped(tmp_path, room=4, cramped_from=6), 1), probe=None)
    assert TrialRunner().run(trial, World(0, 1, torch.device("cpu")), None).status == "completed"
    expected, _ = plain.train_sentences(37, 12, 9, partial(torch.optim.SGD, lr=0.1))
    assert plain.largest_difference(weights(tmp_path), expected | {"steps": torch.tensor(9)}) < 1e-12
    assert RunFolder(tmp_path).read_plan().micro_batch_size == 3


def test_a_probe_that_runs_out_begins_again_and_measures_the_curve_of_one_with_room(tmp_path):
    def curve(room):
        job = job_for(cramped(tmp_path, room=room, cramped_from=6, evaluation_room=99, validation=20), 1)
        probe = Probe(evaluations=(3, 9), validation_examples=20)
        return TrialRunner().run(Trial(1, job, probe), World(0, 1, torch.device("cpu")), None).curve

    assert curve(room=4) == [(step, pytest.approx(value, abs=1e-12)) for step, value in curve(room=99)]
    assert [step for step, _ in curve(room=4)] == [3, 9]


def test_running_out_in_an_evaluation_leaves_the_training_micro_batch_alone(tmp_path):
    orchestrator.run(cramped(tmp_path, room=12, evaluation_room=6, validation=20), in_process=True)
    plan = orchestrator.plan(tmp_path / "config.yaml")
    assert (plan.micro_batch_size, plan.evaluation_batch_size) == (12, 6)


@pytest.mark.parametrize(
    "settings",
    [
        {"training": {"micro_batch_size": 6}, "room": 4},
        {"evaluation": {"batch_size": 9}, "room": 12, "evaluation_room": 4, "validation": 20},
        {"room": 0},
    ],
)
def test_a_size_that_was_set_or_is_one_example_fails_with_the_way_out(tmp_path, settings):
    with pytest.raises(orchestrator.TrainingError, match=r"training\.micro_batch_size or evaluation\.batch_size"):
        orchestrator.run(cramped(tmp_path, **settings), in_process=True)


def caused_by(cause):
    error = RuntimeError("the compiler failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("CUDA driver error: out of memory"), True),
        (caused_by(torch.OutOfMemoryError()), True),
        (torch.distributed.DistBackendError("NCCL error\nLast error:\nCuda failure 2 'out of memory'"), True),
        (torch.distributed.DistBackendError("NCCL error\nLast error:\nFailed to CUDA calloc 10485760 bytes"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (caused_by(ValueError("the label is 'cuda out of memory'")), False),
    ],
    ids=str,
)
def test_running_out_is_known_in_each_librarys_words_and_is_no_lost_peer(error, expected):
    assert (is_out_of_memory(error), is_lost_peer(error)) == (expected, False)

import gc
import os
import resource

import numpy as np
import psutil
import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.data.examples import Examples
from orchestrator.data.loader import BatchLoader
from tests.support.parental import end_program
from tests.support.plain import largest_difference
from tests.support.runs import column, result, toy, weights, written
from tests.support.toys import Points


def loaded(tmp_path, name, processes, **options):
    (tmp_path / "readers").mkdir(exist_ok=True)
    training = {"loader_processes": processes, "micro_batch_size": 3}
    return toy("Loaded", tmp_path / name, {"folder": str(tmp_path / "readers"), **options}, training=training)


def readers(tmp_path):
    return [int(file.name) for file in (tmp_path / "readers").iterdir()]


def test_loader_processes_change_neither_augmentation_nor_a_resume_and_end_with_the_run(ranks, tmp_path):
    ranks.train(loaded(tmp_path, "direct", 0), 1)
    assert not readers(tmp_path)
    ranks.train(loaded(tmp_path, "ahead", 2), 3, stop_after=2)
    ranks.train(loaded(tmp_path, "ahead", 1), 2)
    assert largest_difference(weights(tmp_path / "direct"), weights(tmp_path / "ahead")) < 1e-12
    assert column(tmp_path / "ahead", "val_loss") == pytest.approx(column(tmp_path / "direct", "val_loss"), abs=1e-12)
    assert len(readers(tmp_path)) >= 8
    assert not any(map(psutil.pid_exists, readers(tmp_path)))


def test_bad_input_in_a_loader_process_is_one_line_and_leaves_no_process(tmp_path):
    with pytest.raises(InputError) as caught:
        orchestrator.run(loaded(tmp_path, "run", 2, bad=7), in_process=True)
    assert str(caught.value) == "example 7 is damaged."
    assert readers(tmp_path) and not any(map(psutil.pid_exists, readers(tmp_path)))


def test_a_signal_to_every_process_spares_the_loaders_so_the_run_saves(command, tmp_path):
    config = loaded(tmp_path, "run", 1)
    config["training"]["duration"] = "1M steps"
    run = command("run", written(config, tmp_path / "config.yaml"), "--in-process", "evaluation.every=100%")
    run.wait_until(lambda: "  lr " in run.stdout)
    for process in reversed(run.processes()):
        process.terminate()
    run.finish(143)
    assert "signal" in result(tmp_path / "run")["reason"]
    assert not run.processes()


def test_a_dataset_can_terminate_a_program_in_a_loader_process():
    class Converting(list):
        def __getitem__(self, index):
            return end_program()

    examples = Examples(Points(), Converting([0]), "train", seed=0)
    assert list(BatchLoader(processes=1).batches(examples, [(np.arange(1), 0)])) == [-15]


def with_no_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # shared memory is a file
    return torch.zeros(10_000)


@pytest.mark.parametrize(("batch", "words"), [(with_no_room, "--shm-size"), (lambda: lambda: 0, "cannot leave")])
def test_a_batch_that_cannot_be_handed_over_is_an_error_and_no_hang(batch, words):
    class Collating(Points):
        def collate(self, examples):
            return batch()

    with pytest.raises(InputError, match=words):
        next(BatchLoader(processes=1).batches(Examples(Collating(), [0], "train", 0), [(np.arange(1), 0)]))


def test_a_loader_process_never_frees_its_parents_garbage(tmp_path):
    class Garbage:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    class Collecting(list):
        def __getitem__(self, index):
            gc.collect()
            return torch.zeros(1)

    gc.disable()
    try:
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        examples = Examples(Points(), Collecting([0]), "train", seed=0)
        assert len(list(BatchLoader(processes=1).batches(examples, [(np.arange(1), 0)]))) == 1
    finally:
        gc.enable()
    gc.collect()
    assert [file.name for file in tmp_path.iterdir()] == [str(os.getpid())]

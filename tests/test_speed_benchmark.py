"""The benchmark's ratios mean something only if the peers do the work that our tasks do, and steps are counted once."""

import gzip
import random
import threading
from argparse import Namespace

import numpy as np
import pytest
import torch

from benchmarks.speed import clock
from benchmarks.speed.contestants.hand_tuned import epochs
from benchmarks.speed.workloads.fine_tune import FineTune
from benchmarks.speed.workloads.gpt import Gpt
from benchmarks.speed.workloads.images import Images
from benchmarks.speed.workloads.mlp import Mlp
from orchestrator.config.loading import load_config
from orchestrator.planning.task_info import load_new_task
from tests.support.command import wait_until


@pytest.fixture
def options(tmp_path):
    chance, words = random.Random(0), ["to", "be,", "or", "not", "that", "is", "the", "question:"]
    speeches = (" ".join(chance.choices(words, k=chance.randint(1, 40))) for _ in range(150))
    (tmp_path / "plays.txt").write_text("\n\n".join(speeches))
    labels = bytes(chance.choices(range(10), k=300))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + chance.randbytes(300 * 784)))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels))
    return Namespace(corpus=tmp_path / "plays.txt", fashion_mnist=tmp_path, photos=None)


@pytest.mark.parametrize(
    ("workload_class", "settings"), [(Mlp, {}), (Gpt, {}), (FineTune, {}), (Images, {"pictures": 16, "links": 4})]
)
def test_the_peers_get_our_tasks_loss_from_the_same_examples(workload_class, settings, options, tmp_path):
    workload = workload_class(tmp_path, options, "cpu", 2, **settings)
    opened = load_new_task(load_config(workload.config(), ["training.duration=1 step"])[0])
    ours, theirs = opened.model().eval(), workload.model().eval()
    for parameter in ours.parameters():  # large, so that a wrong example or mask shows in the loss
        torch.nn.init.normal_(parameter, std=0.3)
    theirs.load_state_dict(ours.state_dict())
    rows, dataset = [41, 3, 63, 20, 7], workload.dataset()

    expected = opened.task.loss(ours, opened.examples("train").batch(np.array(rows), epoch=0))
    as_in_a_tutorial = workload.collate_function()([dataset[row] for row in rows])
    (hand_tuned,) = workload.tuned_batches([torch.tensor([rows])], torch.device("cpu"))

    assert len(opened.examples("train")) == len(dataset) == workload.size
    assert workload.size % workload.global_batch_size == 0
    for batch in (as_in_a_tutorial, hand_tuned):
        torch.testing.assert_close(workload.loss(theirs, batch), expected.total / expected.count)


def test_sorting_leaves_each_of_the_hand_tuned_loops_global_batches_its_examples():
    workload = Namespace(size=32, global_batch_size=16, micro_batch_size=2, lengths=lambda: torch.arange(32))
    plain, by_length = (
        torch.cat([next(epochs(workload, rank, 2, sorts)).view(2, 8) for rank in (0, 1)], dim=1)
        for sorts in (False, True)
    )
    assert sorted(plain.flatten().tolist()) == list(range(32))
    for unsorted, dealt in zip(plain.tolist(), by_length.tolist(), strict=True):
        assert sorted(map(sorted, np.reshape(dealt, (8, 2)).tolist())) == np.sort(unsorted).reshape(8, 2).tolist()


def test_a_worker_takes_just_the_steps_that_it_is_granted(tmp_path, monkeypatch):
    monkeypatch.setenv(clock.PATH, str(tmp_path / "clock"))
    benchmarks_side, weight = clock.Clock(tmp_path / "clock", ranks=1), torch.zeros(())
    weight.grad, optimizer = -torch.ones(()), torch.optim.SGD([weight], lr=1)
    worker = threading.Thread(target=lambda: [optimizer.step() for _ in range(13)], daemon=True)
    benchmarks_side.grant(untimed=2, timed=3)
    with clock.count_steps():
        worker.start()
        for steps in (5, 12):
            wait_until(benchmarks_side.all_are_waiting)
            assert weight == steps
            benchmarks_side.grant(untimed=3, timed=4)
        worker.join()

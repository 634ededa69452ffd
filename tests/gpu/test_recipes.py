"""Logging, callbacks, phases, companions, unfreezing and a joint loss on GPUs."""

import pytest

from tests.support.gpus import step_without_waiting
from tests.support.plain import largest_difference
from tests.support.runs import hooked, job_for, rows, weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("task", "precision"), [("Everything", "float16"), ("Everything", "float32"), ("Terms", "float32")]
)
def test_a_logged_step_never_makes_the_host_wait(tmp_path, task, precision):
    options = {"is_plain": True} if task == "Everything" else {}
    result = step_without_waiting(hooked(tmp_path, task, options, training={"precision": precision}))
    expected = {"train_loss_a", "train_x", "train_temperature", "lr_b"} if options else {"train_loss_fit", "lr_1"}
    assert {"grad_norm", *expected} <= result.metrics.keys()


@pytest.mark.parametrize("task", ["Everything", "Thaws", "Sets"])
def test_two_cards_and_a_resume_on_one_give_the_cpus_weights_and_figures(ranks, tmp_path, task):
    on_cpus, on_cards = (
        hooked(tmp_path / name, task, {"is_plain": True} if task == "Everything" else {}) for name in "ab"
    )
    ranks.train(on_cpus, 1)
    ranks.run(job_for(on_cards, 2, "cuda"), stop_after=2)
    on_cards["training"]["micro_batch_size"] = "auto"  # so that the memory is probed too
    ranks.run(job_for(on_cards, 1, "cuda"))
    assert largest_difference(weights(tmp_path / "a"), weights(tmp_path / "b")) < 1e-12
    assert rows(tmp_path / "b") == [pytest.approx(row, abs=1e-12) for row in rows(tmp_path / "a")]

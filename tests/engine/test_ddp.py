from functools import partial

import pytest
import torch

from tests.support import plain
from tests.support.plain import largest_difference
from tests.support.runs import column, toy, weights

COMPRESSED = {"gradient_compression": "bf16"}


@pytest.mark.parametrize("options", [{}, {"unused_head": True}, {"sparse": True}])
def test_gradients_are_rounded_to_bfloat16_but_the_loss_and_the_count_are_not(ranks, tmp_path, options):
    training = COMPRESSED | {"global_batch_size": 301, "micro_batch_size": 50, "duration": "3 steps"}
    ranks.train(toy("Sentences", tmp_path, options | {"size": 700}, training=training), 3)
    expected, losses = plain.train_sentences(700, 301, 3, partial(torch.optim.SGD, lr=0.1), **options)
    assert column(tmp_path, "train_loss")[0] == pytest.approx(losses[0], abs=1e-12)
    assert 1e-7 < largest_difference(weights(tmp_path), expected) < 3 * 0.1 * 2**-8


def test_a_vote_to_stop_survives_compression(ranks, tmp_path):
    assert ranks.train(toy("Sentences", tmp_path, training=COMPRESSED), 2, stop_after=3).steps == 3


def test_a_compiled_model_with_dropout_is_one_graph_on_any_number_of_workers(ranks, tmp_path):
    """Each graph draws its seeds in one call, and on a GPU the seeds depend on how the calls divide them."""
    for workers in (1, 2):
        training, file = {"compile": True, "micro_batch_size": 4, "duration": "1 step"}, tmp_path / f"graphs{workers}"
        ranks.train(
            toy("on_cards.py:NotesItsGraphs", tmp_path / str(workers), {"file": str(file)}, training=training), workers
        )
        assert file.read_text().split() == ["3"]

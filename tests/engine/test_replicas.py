import pytest
import torch

from orchestrator import InputError
from orchestrator.engine.replicas import checksum
from tests.support import plain
from tests.support.recipes import Recipe
from tests.support.runs import last_weights, recipe, rows


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64])
def test_a_checksum_sees_one_bit_a_sign_and_a_doubling(dtype):
    values = torch.rand(32, 32).to(dtype) + 1
    nudged = values.clone()
    nudged.view(torch.uint8)[5, 0] ^= 1
    assert len({checksum(one) for one in (values, nudged, -values, 2 * values)}) == 4
    assert checksum(values.T.contiguous().T) == checksum(values)
    assert checksum(values[:1, 0]) == checksum(values[0, :1]) != 0


def test_a_parameter_that_the_forward_pass_writes_is_refused_before_anything_is_logged(ranks, tmp_path):
    with pytest.raises(InputError, match=r"copies of layer\.weight differ after step 1"):
        ranks.train(recipe(tmp_path, layer="bounded"), 2)
    assert rows(tmp_path) == []


def test_a_parameter_that_metrics_changes_is_refused_before_that_evaluation_is_logged_or_saved(ranks, tmp_path):
    with pytest.raises(InputError, match=r"copies of last\.bias differ after the evaluation at step 3"):
        ranks.train(recipe(tmp_path / "two", hook="metrics shrinks"), 2)
    assert not any("val_loss" in row for row in rows(tmp_path / "two"))
    assert not list((tmp_path / "two").rglob("*.safetensors"))
    ranks.train(recipe(tmp_path / "one", hook="metrics shrinks"), 1)
    assert "Evaluating changed last.bias" in ranks.warnings


def test_learning_rates_that_differ_are_refused_with_their_parameters(ranks, tmp_path):
    with pytest.raises(InputError, match=r"learning rates for first\.weight.* differ after step 6: 0\.05, 0\.1"):
        ranks.train(recipe(tmp_path, "Scheduled", kind="from metrics"), 2)


def test_an_optimizer_with_state_on_each_rank_resumes_exactly_and_only_on_as_many(ranks, tmp_path):
    config = recipe(tmp_path, optimizer="sharded")
    ranks.train(config, 2, stop_after=2)
    assert "only on 2 workers" in ranks.warnings
    with pytest.raises(InputError, match=r"Set resources\.workers to 2"):
        ranks.train(config, 3)
    ranks.train(config, 2)
    assert plain.largest_difference(last_weights(tmp_path), plain.train_recipe(Recipe())) < 1e-12


def test_a_model_that_gains_a_parameter_is_warned_of(ranks, tmp_path):
    ranks.train(recipe(tmp_path, hook="new parameter"), 1)
    assert "gained or lost late" in ranks.warnings

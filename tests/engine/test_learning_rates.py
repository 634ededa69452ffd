import pytest

from orchestrator import InputError
from tests.support import plain
from tests.support.recipes import OddOptimizer, Scheduled
from tests.support.runs import column, last_weights, recipe


@pytest.mark.parametrize(
    ("kind", "steps_logged"), [("warm-up", 0), ("one cycle", 0), ("late milestone", 0), ("by hand", 0), ("plateau", 3)]
)
@pytest.mark.parametrize("workers", [1, 2])
def test_a_learning_rate_set_between_steps_is_refused_at_once(ranks, tmp_path, kind, steps_logged, workers):
    with pytest.raises(InputError, match=r"optimizer\.warmup"):
        ranks.train(recipe(tmp_path, "Scheduled", kind=kind), workers)
    assert not steps_logged or len(column(tmp_path, "lr")) == steps_logged
    assert steps_logged or not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("kind", "used", "said"),
    [
        ("in a hook", [0.1 / step for step in range(1, 7)], "within a step"),
        ("constant", [0.03] * 6, "The first has 0.03"),
        ("never stepped", [0.1] * 6, ""),
    ],
)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_learning_rate_that_is_logged_is_the_one_used(ranks, tmp_path, kind, used, said, as_on_a_gpu):
    ranks.train(recipe(tmp_path, "Scheduled", kind=kind), 2, as_on_a_gpu=as_on_a_gpu)
    assert column(tmp_path, "lr") == used
    assert plain.largest_difference(last_weights(tmp_path), plain.train_recipe(Scheduled(kind))) < 1e-12
    assert said in ranks.notes if said else ranks.notes == ""


def test_an_optimizer_that_chooses_its_own_learning_rate_trains_unless_a_schedule_would_be_ignored(ranks, tmp_path):
    config = recipe(tmp_path, "OddOptimizer", kind="no learning rate")
    with pytest.raises(InputError, match="relative_step=False"):
        ranks.train(config | {"optimizer": {"warmup": "2 steps"}}, 1)
    ranks.train(config, 1)
    assert column(tmp_path, "lr") == [None] * 6
    expected = plain.train_recipe(OddOptimizer("no learning rate"))
    assert plain.largest_difference(last_weights(tmp_path), expected) < 1e-12

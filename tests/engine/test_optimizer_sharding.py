"""Each rank holds a part of the optimizer's state, and the result is the whole optimizer's."""

import json

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import InputError
from orchestrator.config.loading import load_config
from tests.support.plain import largest_difference, train_recipe
from tests.support.recipes import Recipe
from tests.support.runs import TOYS, recipe, weights
from tests.support.sharded import LR, gap, plain_stack, stack
from tests.support.stacks import Factored

FACTORED = f"{TOYS.parent}/stacks.py:Factored"


def muon_and_adamw(model):
    hidden = [one for name, one in model.named_parameters() if name.startswith("blocks") and one.ndim == 2]
    rest = [one for one in model.parameters() if one not in set(hidden)]
    return [torch.optim.Muon(hidden, LR, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, LR)]


@pytest.mark.parametrize(
    ("name", "options", "build"),
    [
        ("adamw", {}, torch.optim.AdamW),
        ("sgd", {"momentum": 0.9}, torch.optim.SGD),
        ("torch.optim:Adagrad", {}, torch.optim.Adagrad),
        ("torch.optim:Adafactor", {}, torch.optim.Adafactor),
        (FACTORED, {}, Factored),
        ("muon", {}, None),
    ],
)
def test_one_run_passes_through_every_sharding_and_matches_a_plain_loop(ranks, tmp_path, name, options, build):
    formats = []
    for sharding, workers, steps in (
        ("none", 1, 2),
        ("full", 2, 1),
        ("full", 3, 1),
        ("optimizer", 2, 1),
        ("none", 3, None),
    ):
        ranks.train(stack(tmp_path, sharding, optimizer={"name": name, "options": options}), workers, steps)
        formats.append(json.loads(max(tmp_path.glob("checkpoints/step-*/manifest.json")).read_text())["format_version"])
        assert not ranks.warnings
    optimizers = (lambda model: [build(model.parameters(), LR, **options)]) if build else muon_and_adamw
    assert gap(tmp_path, plain_stack(optimizers=optimizers)[-1]) < 1e-10
    assert formats == [1, 2, 2, 2, 2]


@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_no_rank_has_much_more_than_its_share(ranks, tmp_path, sharding):
    ranks.train(stack(tmp_path, sharding, "a block twice", options={"width": 30}), 3)
    sizes = [sum(map(torch.numel, load_file(file).values())) for file in tmp_path.glob("checkpoints/*/optimizer-*")]
    assert len(sizes) == 3 and max(sizes) < 0.45 * sum(sizes)


@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_an_optimizer_with_a_global_norm_is_refused(ranks, tmp_path, sharding):
    with pytest.raises(InputError, match=r"Factored steps a parameter by what it sees of the others.* it to none"):
        ranks.train(stack(tmp_path, sharding, optimizer={"name": FACTORED, "options": {"is_global": True}}), 2)


def test_an_optimizer_that_shards_itself_is_refused(ranks, tmp_path):
    with pytest.raises(InputError, match="Sharded talks to the other workers itself"):
        ranks.train(recipe(tmp_path, training={"sharding": "optimizer"}, optimizer="sharded"), 2)


@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_an_optimizer_that_evaluates_other_weights_matches_a_plain_loop(ranks, tmp_path, sharding):
    config = recipe(tmp_path, training={"sharding": sharding}, evaluation={"keep": "last"}, optimizer="averaged")
    ranks.train_in_parts(config, 2, 3)
    assert largest_difference(weights(tmp_path), train_recipe(Recipe(optimizer="averaged"))) < 1e-10


def test_an_optimizer_with_a_list_of_its_own_is_refused_under_full(ranks, tmp_path):
    with pytest.raises(InputError, match=r"Listing\.decayed refers to parameters"):
        ranks.train(stack(tmp_path, "full", optimizer={"name": f"{TOYS.parent}/stacks.py:Listing"}), 2)


@pytest.mark.parametrize("sharding", ["none", "optimizer"])
def test_a_hook_that_reads_the_state_is_warned_where_that_is_a_part(ranks, tmp_path, sharding):
    ranks.train(stack(tmp_path, sharding, "waits for rank 0", "ReadsMoments"), 2)
    assert ("reads the optimizer's state" in ranks.warnings) == (sharding != "none")
    assert gap(tmp_path, plain_stack()[-1]) < 1e-10


def test_a_collective_in_model_does_not_hang_the_measuring(ranks, tmp_path):
    assert ranks.train(stack(tmp_path, "auto", "waits for rank 0"), 2).is_finished


def test_a_forward_pass_that_changes_each_ranks_weights_is_refused(ranks, tmp_path):
    with pytest.raises(InputError, match=r"forward pass changes embedding\.weight"):
        ranks.train(stack(tmp_path, "optimizer", "max_norm"), 2)


def test_a_reproducible_run_has_the_same_bytes_with_a_sharded_optimizer_and_refuses_full(ranks, tmp_path):
    training, options = {"reproducible": True, "precision": "float32"}, {"dropout": 0.2}
    ranks.train(stack(tmp_path / "whole", "none", options=options, training=training), 1)
    ranks.train_in_parts(stack(tmp_path / "sharded", "optimizer", options=options, training=training), 3, 2)
    assert (tmp_path / "sharded/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    with pytest.raises(InputError, match="Choose optimizer"):
        load_config(stack(tmp_path, "full", training=training))

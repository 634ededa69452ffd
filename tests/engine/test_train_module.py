import pytest
import torch

from orchestrator import InputError
from orchestrator.engine.model_init import start_training
from orchestrator.events import Note
from tests.support import plain, toys
from tests.support.runs import toy, weights


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("trait", ["frozen norm", "slice", "unfrozen for the optimizer"])
def test_an_unusual_model_matches_a_plain_loop(ranks, tmp_path, trait, workers):
    ranks.train(toy("Unusual", tmp_path, {"trait": trait}, evaluation={"every": "1 step"}), workers)
    torch.manual_seed(0)
    model = toys.Unusual(trait).model().double().requires_grad_()
    inputs, targets = (tensor.double() for tensor in toys.points(40, seed=len("train")))
    plain.train(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        lambda rows: (model(inputs[rows]) - targets[rows]).square().mean(),
        plain.batches(40, 8, 6),
    )
    assert plain.largest_difference(weights(tmp_path / "checkpoints/step-000000006"), model.state_dict()) < 1e-12
    notes = [event.text for event in ranks.events if isinstance(event, Note)]
    assert notes == ["These parts stay in evaluation mode, as the task left them: 1"] * (trait == "frozen norm")


def test_a_model_that_comes_wholly_in_evaluation_mode_is_trained():
    model = toys.NextToken().eval()
    assert start_training(model) == []
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(("trait", "words"), [("sync norm", "SyncBatchNorm"), ("unfrozen in training", "was unfrozen")])
def test_what_would_break_the_promise_is_refused(ranks, tmp_path, trait, words):
    with pytest.raises(InputError, match=words):
        ranks.train(toy("Unusual", tmp_path, {"trait": trait}), 2)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_parameter_that_only_the_last_micro_batch_skips_is_noticed_at_once(ranks, tmp_path):
    training = {"duration": "1 step", "global_batch_size": 40, "micro_batch_size": 1, "find_unused_parameters": False}
    with pytest.raises(InputError, match="find_unused_parameters is false"):
        ranks.train(toy("Routed", tmp_path, {"validation": 0}, training=training), 2)


@pytest.mark.parametrize(
    "optimizer", [{"options": {"momentum": 0.9}}, {"name": "adamw", "scale_lr": {"from_batch_size": 2}}]
)
def test_settings_that_a_tasks_own_optimizer_would_ignore_are_refused(ranks, tmp_path, optimizer):
    with pytest.raises(InputError, match="returns its own SGD"):
        ranks.train(toy("OwnOptimizer", tmp_path, optimizer=optimizer), 1)


def test_a_compiled_loss_gives_the_plain_loops_weights_under_the_plain_keys(ranks, tmp_path):
    training = {"compile": True, "duration": "4 steps", "micro_batch_size": 4}
    ranks.train(toy("Compiled", tmp_path, {"validation": 0}, training=training), 2)
    torch.manual_seed(0)
    model, (inputs, targets) = toys.Points().model().double(), toys.points(40, seed=len("train"))
    plain.train(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        lambda rows: (model(inputs[rows].double()) - targets[rows]).square().mean(),
        plain.batches(40, 8, 4),
    )
    assert plain.largest_difference(weights(tmp_path), model.state_dict()) < 1e-12


def test_an_epochs_short_last_batch_causes_no_second_compilation(ranks, tmp_path):
    options = {"file": str(tmp_path / "compilations"), "size": 21, "validation": 0}
    ranks.train(toy("paced.py:CountsCompilations", tmp_path / "run", options, training={"compile": True}), 1)
    assert (tmp_path / "compilations").read_text() == "compiled\n"

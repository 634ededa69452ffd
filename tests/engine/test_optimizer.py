import pytest
import torch
from torch.optim import lr_scheduler

from orchestrator import InputError
from orchestrator.config.loading import load_config, source_folders
from orchestrator.engine.distributed import World
from orchestrator.engine.optimizer import OptimizerContainer, build_optimizers
from orchestrator.engine.optimizer_sharding import OptimizerSharding
from orchestrator.engine.strategy import SingleDevice
from orchestrator.tasks.loading import LoadedTask
from tests.support import plain, toys
from tests.support.plain import largest_difference
from tests.support.ranks import NeverWaits
from tests.support.runs import column, recipe, toy, weights


@pytest.mark.parametrize(
    ("name", "optimizer_class", "options"),
    [
        ("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", torch.optim.Adam, {"betas": [0.8, 0.9], "weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", torch.optim.AdamW, {"foreach": True}),
        ("torch.optim:Adagrad", torch.optim.Adagrad, {}),
        ("torch.optim:RMSprop", torch.optim.RMSprop, {"alpha": 0.9}),
    ],
)
def test_an_optimizer_with_its_own_options_matches_torchs(ranks, tmp_path, name, optimizer_class, options):
    ranks.train(toy("Sentences", tmp_path, optimizer={"name": name, "lr": 0.01, "options": options}), 2)
    expected, _ = plain.train_sentences(37, 8, 6, lambda weights: optimizer_class(weights, lr=0.01, **options))
    assert largest_difference(weights(tmp_path), expected) < 1e-12


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "torch.optim:Adagrad"])
def test_torchs_fused_kernels_are_used(tmp_path, name):
    config, _ = load_config(toy("Points", tmp_path, optimizer={"name": name}))
    task = LoadedTask(config, source_folders(config))
    assert build_optimizers(task, task.model(), config, 0.1).distinct[0].defaults["fused"] is True


@pytest.mark.parametrize("task", ["Grouped", "OwnOptimizer"])
def test_the_schedule_multiplies_each_groups_rate(ranks, tmp_path, task):
    ranks.train(toy(task, tmp_path, {"validation": 0}, optimizer={"schedule": "cosine"}), 2)
    torch.manual_seed(0)
    model = toys.Points().model().double()
    inputs, targets = (tensor.double() for tensor in toys.points(40, seed=len("train")))
    sgd = torch.optim.SGD([{"params": model[0].parameters(), "lr": 0.01}, {"params": model[3].parameters()}], lr=0.1)
    plain.train(
        model,
        sgd,
        lambda rows: (model(inputs[rows]) - targets[rows]).square().mean(),
        plain.batches(40, 8, 6),
        scheduler=lr_scheduler.CosineAnnealingLR(sgd, 6),
    )
    assert largest_difference(weights(tmp_path), model.state_dict()) < 1e-12


def test_a_warm_up_of_100_steps_peaks_at_step_100_on_several_workers(ranks, tmp_path):
    config = toy("Given", tmp_path, {"train": [[1, 1]] * 9}, training={"duration": "102 steps"})
    config["optimizer"]["warmup"] = "100 steps"
    ranks.train(config, 3)
    rates = [0.1 * min(step / 100, 1) for step in range(1, 103)]
    assert column(tmp_path, "lr") == pytest.approx(rates)
    assert weights(tmp_path)["weight"].item() == pytest.approx(1 - sum(rates))


@pytest.mark.parametrize("world", [World, NeverWaits])
def test_two_optimizers_step_on_one_clipped_mean_gradient_skip_together_and_resume(world):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1).double()
        return model, [
            torch.optim.AdamW([model.weight], 0.1, fused=True),
            torch.optim.Adam([model.bias], 0.3, fused=True),
        ]

    def contain(optimizers):
        alone = world(0, 1, torch.device("cpu"))
        return OptimizerContainer(
            optimizers, 0.5, None, SingleDevice(None, None, alone, None), OptimizerSharding(alone)
        )

    (expected, separate), (model, optimizers) = build(), build()
    container, inputs = contain(optimizers), torch.randn(4, 5, 3, dtype=torch.float64)
    for number, batch in enumerate(inputs):
        expected.zero_grad()
        expected(batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        for optimizer in separate:
            optimizer.step()
        for rows in (batch * torch.nan, batch):
            model.zero_grad()
            (total := model(rows).square().sum()).backward()
            assert bool(container.step(torch.stack([total.detach(), total.new_tensor(5)]), 1.0)[0]) == (
                rows is not batch
            )
        if number == 1:
            state, weights_then = container.state_dict(), model.state_dict()
            model, optimizers = build()
            model.load_state_dict(weights_then)
            (container := contain(optimizers)).load_state_dict(state)
    assert largest_difference(model.state_dict(), expected.state_dict()) < 1e-12


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("closure", "LBFGS evaluates the loss again"),
        ("by number", "must return"),
        ("with a scheduler", r"scheduler\(self, optimizer, total_steps\)"),
        ("nothing", "must return"),
        ("overlapping", "the same parameter"),
        ("unsafe state", "SimpleNamespace"),
    ],
)
def test_an_optimizer_that_cannot_be_stepped_is_refused_in_words(ranks, tmp_path, kind, words):
    with pytest.raises(InputError, match=words):
        ranks.train(recipe(tmp_path, "OddOptimizer", kind=kind), 1)
    assert not list(tmp_path.rglob("*.safetensors"))

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, MultiStepLR, OneCycleLR, ReduceLROnPlateau

from tests.ports import loop
from tests.ports.classifier import points
from tests.ports.loop import LR, STEPS
from tests.ports.schedules import SCHEDULERS

CLASSIFIER = "classifier.py:Classifier"


def scheduled(make, lr=LR):
    model = loop.built()
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    expected = loop.train(model, optimizer, scheduler=make(optimizer))
    assert len(set(expected.columns["lr"].values())) > 1
    return expected


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_tasks_scheduler_acts_as_in_a_plain_loop(port, kind):
    expected = scheduled(lambda optimizer: SCHEDULERS[kind](optimizer, STEPS))
    port.check("schedules.py:Scheduled", expected, options={"kind": kind})


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"schedule": "onecycle"}, lambda one: OneCycleLR(one, LR, total_steps=STEPS, cycle_momentum=False)),
        (
            {"schedule": "step", "milestones": ["2 steps", "1 epoch"], "factor": 0.3},
            lambda one: MultiStepLR(one, [2, 4], 0.3),
        ),
        (  # at a learning rate that makes the validation loss rise
            {"schedule": "plateau", "lr": 1.5, "patience": 0, "factor": 0.5},
            lambda one: ReduceLROnPlateau(one, factor=0.5, patience=0),
        ),
        ({"warmup": "4 steps"}, lambda one: LambdaLR(one, lambda done: min((done + 1) / 4, 1))),
    ],
    ids=["onecycle", "step", "plateau", "warmup"],
)
def test_a_schedule_in_the_config_is_torchs(port, settings, make):
    port.check(CLASSIFIER, scheduled(make, settings.get("lr", LR)), optimizer=settings)


def test_each_layer_has_its_own_scheduled_and_logged_learning_rate(port):
    model = loop.built()
    optimizer = loop.sgd(
        [
            {"name": "bottom", "params": model[0].parameters(), "lr": LR / 9},
            {"name": "middle", "params": model[2].parameters(), "lr": LR / 3},
            {"name": "head", "params": model[4].parameters()},
        ]
    )
    expected = loop.train(model, optimizer, scheduler=CosineAnnealingLR(optimizer, STEPS))
    expected.columns["lr"] = expected.columns["lr_head"]
    port.check("schedules.py:LayerWise", expected, optimizer={"schedule": "cosine"})


@pytest.mark.parametrize(
    ("task", "freezing"),
    [
        ("schedules.py:HeadFirst", None),
        (CLASSIFIER, {"freeze": ["0", "2"], "unfreeze": [{"after": "2 steps", "parts": ["2"]}, {"after": "6 steps"}]}),
    ],
    ids=["in code", "in the config"],
)
def test_layers_are_unfrozen_one_after_another(port, task, freezing):
    model = loop.built()
    model[:4].requires_grad_(False)

    def unfreeze(step):
        model[2].requires_grad_(step >= 2)
        model[0].requires_grad_(step >= 6)

    # AdamW counts each parameter's steps, and would decay a frozen one that had a gradient of zeros.
    expected = loop.train(model, torch.optim.AdamW(model.parameters(), LR), after_step=unfreeze)
    port.check(task, expected, freezing=freezing, optimizer={"name": "adamw", "options": {}})


def test_a_loss_weight_follows_the_step(port):
    def penalised(model, x, y, step, prefix):
        logits, weight = model(x.double()), 0.1 * min(step / 4, 1)
        loss = cross_entropy(logits, y) + weight * logits.square().sum(1).mean()
        return {f"{prefix}_loss": loss, f"{prefix}_penalty_weight": weight}

    expected = loop.train(
        loop.built(),
        forward=lambda model, batch, step: penalised(model, *batch, step, "train"),
        validate=lambda model, step: penalised(model, *points("validation"), step, "val"),
    )
    port.check("schedules.py:Annealed", expected)

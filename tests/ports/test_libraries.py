import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics.functional.classification import multiclass_f1_score

from tests.ports import loop
from tests.ports.classifier import CLASSES, network, points
from tests.ports.libraries import SCHEDULERS


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_lightning_module_keeps_its_scheduler_and_its_log_calls(port, schedule):
    def step_of(model, x, y, prefix):
        logits = model.net(x.double())
        return {f"{prefix}_loss": cross_entropy(logits, y), f"{prefix}_confidence": logits.softmax(1).amax(1).mean()}

    model = loop.built(lambda: nn.ModuleDict({"net": network()}))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    expected = loop.train(
        model,
        optimizer,
        scheduler=SCHEDULERS[schedule](optimizer),
        forward=lambda model, batch, step: step_of(model, *batch, "train"),
        validate=lambda model, step: step_of(model, *points("validation"), "val"),
    )
    port.check("libraries.py:FromLightning", expected, options={"schedule": schedule}, optimizer={"options": {}})


@pytest.mark.parametrize("task", ["F1OfOutputs", "F1Updated"])
def test_torchmetrics_sees_the_whole_split_once(port, task):
    x, y = loop.doubled(points("validation"))

    def validate(model, step):
        return {"val_loss": cross_entropy(model(x), y), "val_f1": multiclass_f1_score(model(x), y, CLASSES)}

    port.check(f"libraries.py:{task}", loop.train(loop.built(), validate=validate))

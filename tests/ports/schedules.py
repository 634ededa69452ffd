"""Scheduler objects, layer-wise learning rates, unfreezing, and a loss weight that follows the step."""

from torch.optim.lr_scheduler import LambdaLR, MultiStepLR, OneCycleLR, ReduceLROnPlateau

from orchestrator import Loss, context, log
from tests.ports.classifier import Classifier

SCHEDULERS = {
    "onecycle": lambda optimizer, steps: OneCycleLR(optimizer, 0.3, total_steps=steps),  # it cycles the momentum too
    "multistep": lambda optimizer, steps: MultiStepLR(optimizer, [2, 6], 0.3),
    "warmup": lambda optimizer, steps: LambdaLR(optimizer, lambda done: min(done / 3, (steps - done) / (steps - 3))),
    "plateau": lambda optimizer, steps: ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9),
}


class Scheduled(Classifier):
    def __init__(self, kind):
        self.kind = kind

    def scheduler(self, optimizer, total_steps):
        return SCHEDULERS[self.kind](optimizer, total_steps)


class LayerWise(Classifier):
    def optimizer(self, model, lr):
        return [
            {"name": name, "params": layer.parameters(), "lr": lr / slower}
            for name, layer, slower in zip(["bottom", "middle", "head"], model[::2], [9, 3, 1], strict=True)
        ]


class HeadFirst(Classifier):
    def model(self):
        model = super().model()
        model[:-1].requires_grad_(False)
        return model

    def after_step(self, model, step):
        if step == 2:
            model[2].requires_grad_(True)
        if step == 6:
            model.requires_grad_(True)


class Annealed(Classifier):
    def loss(self, model, batch):
        plain, now = super().loss(model, batch), context()
        weight = min(2 * now.step / now.total_steps, 1) / 10
        log("penalty_weight", weight)
        return Loss(plain.total + weight * plain.outputs["logits"].square().sum(), plain.count, plain.outputs)

"""A LightningModule behind a task, and torchmetrics."""

from functools import partial

import lightning
import torch
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassF1Score

from orchestrator import Loss, companion, context, log
from tests.ports.classifier import CLASSES, Classifier, network

SCHEDULERS = {
    "decay": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
    "warmup": lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=6),
}


class Existing(lightning.LightningModule):
    """Written for Lightning's Trainer, and left as it is."""

    def __init__(self, schedule):
        super().__init__()
        self.net, self.schedule = network(), schedule

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.log("confidence", logits.softmax(1).amax(1).mean(), prog_bar=True)
        return cross_entropy(logits, batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": SCHEDULERS[self.schedule](optimizer), "interval": "step"}]


def log_mean(count, name, mean, **_):
    log(name, mean * count, count=count)


class FromLightning(Classifier):
    def __init__(self, schedule):
        self.schedule = schedule

    def model(self):
        return Existing(self.schedule)

    def optimizer(self, model, lr):
        [optimizer], [self.configured] = model.configure_optimizers()
        return optimizer

    def scheduler(self, optimizer, total_steps):
        return self.configured["scheduler"]

    def loss(self, model, batch):
        count = len(batch[1])
        model.log = partial(log_mean, count)
        return Loss(model.training_step(batch, 0) * count, count)

    def metrics(self, outputs):
        return {}


class F1OfOutputs(Classifier):
    def metrics(self, outputs):
        return {"f1": MulticlassF1Score(CLASSES)(outputs["logits"], outputs["y"])}


class F1Updated(Classifier):
    def model(self):
        self.f1 = companion(MulticlassF1Score(CLASSES))
        return super().model()

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if context().split != "train":
            self.f1.update(loss.outputs["logits"], batch[1])
        return Loss(loss.total, loss.count)

    def metrics(self, outputs):
        f1 = self.f1.compute()
        self.f1.reset()
        return {"f1": f1}

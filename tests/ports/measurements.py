"""Logged sums, a loss of two terms, and named validation sets."""

from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from orchestrator import Loss, log
from tests.ports.classifier import Classifier, points


class Watched(Classifier):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        log("accuracy", (loss.outputs["logits"].argmax(1) == batch[1]).sum(), count=len(batch[1]))
        return loss

    def after_step(self, model, step):
        log("head_norm", model[-1].weight.norm())


class TwoTerms(Classifier):
    """Cross-entropy for the examples that have a label other than 0, and a z-loss for all."""

    def counts(self, batch):
        return {"label": (batch[1] != 0).sum(), "z": len(batch[1])}

    def loss(self, model, batch):
        x, y = batch
        logits, counts = model(x), self.counts(batch)
        labelled = cross_entropy(logits, y, ignore_index=0, reduction="sum")
        return {
            "label": Loss(labelled, counts["label"], {"logits": logits, "y": y}),
            "z": Loss(0.05 * logits.logsumexp(1).square().sum(), counts["z"]),
        }


class CleanAndNoisy(Classifier):
    def dataset(self, split):
        if split != "validation":
            return super().dataset(split)
        return {"clean": TensorDataset(*points(split, 7, noise=0.1)), "noisy": TensorDataset(*points(split, noise=2))}

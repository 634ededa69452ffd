"""Optimizers that step together, take turns, shard their state, or keep weights of their own for evaluation."""

import torch
from torch import nn
from torch.nn.functional import softplus

from orchestrator import Loss, context, log
from tests.ports.classifier import FEATURES, Classifier
from tests.support.recipes import Sharded

NOISE = 3


class MuonAndAdamW(Classifier):
    def optimizer(self, model, lr):
        matrices = [model[0].weight, model[2].weight]
        return [
            torch.optim.Muon(matrices, lr / 2),
            torch.optim.AdamW([model[0].bias, model[2].bias, *model[4].parameters()], lr),
        ]


class SelfSharding(Classifier):
    def optimizer(self, model, lr):
        return Sharded(model.parameters(), lr)


class ScheduleFreeSgd(torch.optim.Optimizer):
    """Defazio et al. 2024. It takes gradients between the iterate and the iterates' mean, and evaluates the mean."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "beta": 0.9, "steps": 0, "is_training": False})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        if not group["is_training"]:
            raise RuntimeError("Call train() before step().")
        group["steps"] += 1
        for parameter in group["params"]:
            iterate = self.state[parameter].setdefault("iterate", parameter.clone())
            mean = iterate.lerp(parameter, 1 / group["beta"])
            iterate -= group["lr"] * parameter.grad
            parameter.copy_(iterate.lerp(mean.lerp(iterate, 1 / group["steps"]), group["beta"]))

    @torch.no_grad()
    def train(self, is_training=True):
        [group] = self.param_groups
        if group["steps"] and group["is_training"] != is_training:
            for parameter in group["params"]:
                weight = group["beta"] if is_training else 1 / group["beta"]
                parameter.copy_(self.state[parameter]["iterate"].lerp(parameter, weight))
        group["is_training"] = is_training

    def eval(self):
        self.train(False)


class ScheduleFree(Classifier):
    def optimizer(self, model, lr):
        return ScheduleFreeSgd(model.parameters(), lr)


def adversaries():
    return nn.ModuleDict(
        {
            "generator": nn.Sequential(nn.Linear(NOISE, 8), nn.Tanh(), nn.Linear(8, FEATURES)),
            "critic": nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, 1)),
        }
    )


class Gan(Classifier):
    def model(self):
        return adversaries()

    def optimizer(self, model, lr):
        return {name: torch.optim.Adam(model[name].parameters(), lr, (0.5, 0.99)) for name in ("critic", "generator")}

    def loss(self, model, batch):
        real = batch[0]
        fake = model.generator(torch.randn(len(real), NOISE, dtype=real.dtype))
        if context().phase == "generator":
            return Loss(softplus(-model.critic(fake)).sum(), len(real))
        verdicts = model.critic(real)
        log("real_score", verdicts.sum(), count=len(real))
        total = softplus(-verdicts).sum() + softplus(model.critic(fake)).sum()
        return Loss(total, len(real), {"real": real, "fake": fake})

    def metrics(self, outputs):
        return {"distance": torch.dist(outputs["real"].mean(0), outputs["fake"].mean(0))}

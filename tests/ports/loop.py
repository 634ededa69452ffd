"""The oracle: an ordinary PyTorch loop. It has only the examples' order and the seeds from the orchestrator."""

import copy
import math
from collections import defaultdict

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import ReduceLROnPlateau

from orchestrator.data.seeding import seed_from
from tests.ports.classifier import network, points
from tests.support import plain

# An epoch is three full batches and a short one, which leaves a third rank idle. The micro-batches are unequal.
STEPS, BATCH, MICRO_BATCH, EVALUATE_EVERY, LR = 8, 12, 5, 2, 0.1


class History:
    """What a loop has logged, by name and step, and the weights of each evaluation."""

    def __init__(self):
        self.columns, self.weights = defaultdict(dict), {}

    def log(self, step, **values):
        for name, value in values.items():
            self.columns[name][step] = value.item() if torch.is_tensor(value) else value

    def evaluated(self, step, model, **values):
        self.log(step, **values)
        self.weights[step] = copy.deepcopy(model.state_dict())


def built(make=network):
    torch.manual_seed(0)
    return make().double()


def doubled(tensors):
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]


def batches_of(*tensors):
    return ([one[indices] for one in doubled(tensors)] for indices in plain.batches(len(tensors[0]), BATCH, STEPS))


def micro_batches(batch, *seed_parts, phase=(), size=MICRO_BATCH):
    """Seed the generators for each micro-batch in turn, for a recipe that draws random numbers."""
    for number, part in enumerate(zip(*(tensor.split(size) for tensor in batch), strict=True)):
        seed_from(0, *seed_parts, number, *phase)
        yield part


def mean_cross_entropy(model, batch, step):
    return {"train_loss": cross_entropy(model(batch[0]), batch[1])}


def scores(model, x, y, prefix="val"):
    logits = model(x.double())
    return {f"{prefix}_loss": cross_entropy(logits, y), f"{prefix}_accuracy": (logits.argmax(1) == y).double().mean()}


def validation_scores(model, step):
    return scores(model, *points("validation"))


def sgd(parameters):
    return torch.optim.SGD(parameters, LR, momentum=0.9)


def train(
    model,
    *optimizers,
    forward=mean_cross_entropy,
    validate=validation_scores,
    batches=None,
    scheduler=None,
    clip=math.inf,
    after_step=lambda step: None,
    evaluated=None,
):
    """`forward` and `validate` return what to log. `evaluated` is a model to validate in place of `model`."""
    history, optimizers = History(), optimizers or [sgd(model.parameters())]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    switched = [optimizer for optimizer in optimizers if hasattr(optimizer, "eval")]
    evaluated = evaluated or model
    for step, batch in enumerate(batches or batches_of(*points("train")), 1):
        for one in (model, *switched):
            one.train()
        model.zero_grad()
        logged = forward(model, batch, step)
        logged["train_loss"].backward()
        history.log(step, **logged, grad_norm=clip_grad_norm_(model.parameters(), clip))
        if len(groups) == 1:
            history.log(step, lr=groups[0]["lr"])
        else:
            history.log(step, **{f"lr_{one.get('name', number)}": one["lr"] for number, one in enumerate(groups)})
        for optimizer in optimizers:
            optimizer.step()
        if scheduler and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
        after_step(step)

        if step % EVALUATE_EVERY == 0:
            for one in (evaluated, *switched):
                one.eval()
            with torch.no_grad():
                history.evaluated(step, evaluated, **validate(evaluated, step))
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(history.columns["val_loss"][step])
    return history

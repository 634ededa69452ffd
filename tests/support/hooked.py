"""Tasks that use schedulers, logging, callbacks, phases and a joint loss, in the ways that are hardest to get right."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import orchestrator
from orchestrator import Callback, GlobalBatchTask, Loss, Task, WeightAverage, context, log

SIZE = 21  # so in batches of 8 an epoch ends with 5, and some ranks are idle


def table(split="train"):
    generator = torch.Generator().manual_seed(len(split))
    x = torch.randn(SIZE, 3, generator=generator, dtype=torch.float64)
    return x, x.sum(1, keepdim=True).sin(), torch.arange(SIZE)


class Fit(Task):
    def model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))

    def dataset(self, split):
        return TensorDataset(*table(split))

    def loss(self, model, batch):
        return Loss((model(batch[0]) - batch[1]).square().sum(), len(batch[0]))


class Logs(Fit):
    def collate(self, examples):
        log("fetched_in", context().step * len(examples), count=len(examples))
        return super().collate(examples)

    def loss(self, model, batch):
        x, _, rows = batch
        log("x", x[:, :1])
        log("rows", rows.sum(), count=len(rows))
        log("epoch", context().epoch)
        assert (context().total_steps, context().steps_per_epoch) == (6, 3)
        if context().step > 1 and (rows == 7).any():  # a name that is late, and that one rank has
            log("seventh", x[rows == 7], count=3)
        return super().loss(model, batch)

    def after_step(self, model, step):
        log("bias", model[4].bias)


class Shows(Fit):
    def loss(self, model, batch):
        log("rows", str(batch[2][0].item()))
        return super().loss(model, batch)

    def metrics(self, outputs):
        log("square", torch.ones(2, 2))
        return {}

    def after_step(self, model, step):
        log("note", f"after {step}")


class Compiled(Fit):
    def __init__(self, file):
        def backend(graph, inputs):
            with Path(file).open("a") as lines:
                lines.write("graph\n")
            return graph

        torch.compiler.reset()
        torch.compiler.set_stance(force_backend=backend)

    def loss(self, model, batch):
        log("x", batch[0][:, 0].sum(), count=len(batch[0]))
        return super().loss(model, batch)


class Misuses(Fit):
    def __init__(self, how):
        self.how = how

    def dataset(self, split):
        if self.how == "context in dataset":
            context()
        if self.how == "empty set" and split == "validation":
            return {"a": super().dataset(split), "b": []}
        return super().dataset(split)

    def model(self):
        model = super().model()
        if self.how == "companion inside":
            orchestrator.companion(model[0])
        model[0].requires_grad_("unfreeze" not in self.how)
        return model

    def optimizer(self, model, lr):
        return model[2:].parameters() if self.how == "unfreeze outside the optimizer" else model.parameters()

    def loss(self, model, batch):
        if self.how == "unfreeze in loss" and context().step == 2:
            model.requires_grad_(True)
        for how, call in {"log loss": ("loss", 1), "log a list": ("a", [1]), "log no name": (1.0, "a")}.items():
            if self.how == how:
                log(*call)
        return super().loss(model, batch)

    def after_step(self, model, step):
        if self.how == "unfreeze outside the optimizer":
            model.requires_grad_(True)
        if self.how == "steps its scheduler":
            self.own.step()

    def scheduler(self, optimizer, total_steps):
        self.own = lr_scheduler.StepLR(optimizer, 2)
        others = {
            "no scheduler": lambda: lambda step: 1,
            "other mode": lambda: lr_scheduler.ReduceLROnPlateau(optimizer, "max"),
            "other optimizer": lambda: lr_scheduler.StepLR(SGD([torch.zeros(1)]), 1),
        }
        return others.get(self.how, lambda: self.own)()

    def example_weights(self, dataset):
        return {"negative weight": [1, -1] + [1] * (SIZE - 2), "few weights": [1, 2]}.get(self.how)

    def callbacks(self):
        if self.how == "typo":
            return [WeightAverage(decai=0.9)]
        return {"a class": [WeightAverage], "other names": [OtherNames()], "unsafe": [Unsafe()]}.get(self.how, [])


class OtherNames(Callback):
    def evaluation_weights(self):
        return {"module.0.weight": torch.zeros(4, 3)}


class Unsafe(Callback):
    def state_dict(self):
        return {"generator": random.Random()}


class OwnNames(Fit):
    """Uses the hooks' names for its own ends."""

    log, evaluate, embed, state_dict = [], None, 3, "mine"

    def __init__(self):
        self.calls = 0

    def scheduler(self, step):
        return 1 / step

    def example_weights(self):
        raise AssertionError

    def callbacks(self):
        self.calls += 1
        return [self.scheduler]

    def after_step(self, model, step):
        assert self.callbacks()[0](step) and self.calls == step and self.example_weights


class NearMiss(Fit):
    def scheduler(self, optimizer):
        return lr_scheduler.StepLR(optimizer, 1)


class Stepped(Fit):
    def scheduler(self, optimizer, total_steps):
        return lr_scheduler.StepLR(optimizer, 1)


class OneCycle(Fit):
    def optimizer(self, model, lr):
        return SGD([{"params": model[0].parameters(), "name": "first"}, {"params": model[2:].parameters()}], lr, 0.9)

    def scheduler(self, optimizer, total_steps):
        return lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps)


class Witness(Callback):
    """Writes down each call, and counts the steps."""

    def __init__(self, file, saves):
        self.file, self.saves, self.steps = file, saves, 0

    def note(self, run, text):
        if run.is_rank_zero:
            with Path(self.file).open("a") as lines:
                lines.write(f"{text} {context().step}\n")

    def on_train_start(self, run):
        self.note(run, f"start with {self.steps} at")

    def on_step_end(self, run):
        self.steps += 1
        log("steps", self.steps)

    def on_evaluation_end(self, run, metrics):
        self.note(run, f"{', '.join(metrics)} at")
        log("twice", 2 * metrics["val_loss"])
        if context().step == 6:
            run.request_stop("enough")

    def on_checkpoint(self, run):
        self.note(run, "checkpoint at")

    def on_train_end(self, run):
        self.note(run, "end at")

    def state_dict(self):
        return {"steps": self.steps} if self.saves else {}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Witnessed(Fit):
    def __init__(self, file, saves=True):
        self.file, self.saves = file, saves

    def callbacks(self):
        return [Witness(self.file, self.saves)]


class Meddles(Callback):
    """Draws samples, as it may, and with `writes` changes a weight."""

    def __init__(self, writes):
        self.writes = writes

    def on_evaluation_end(self, run, metrics):
        run.model(table()[0])
        run.model.eval()

    def on_train_end(self, run):
        run.model[0].bias += self.writes


class Normed(Fit):
    def model(self):
        model = super().model()
        model[1] = nn.BatchNorm1d(4)
        return model


class Sampled(Normed):
    def __init__(self, writes=False):
        self.writes = writes

    def callbacks(self):
        yield Meddles(self.writes)


class Refreezes(Normed):
    def after_step(self, model, step):
        if step == 2:
            model[:2].requires_grad_(False).eval()


class ThawsInMetrics(Fit):
    def model(self):
        self.body = (model := super().model())[:4].requires_grad_(False)
        return model

    def metrics(self, outputs):
        self.body.requires_grad_(True)
        return {}


class Toggles(Fit):
    def optimizer(self, model, lr):
        return {"first": SGD(model[0].parameters(), lr), "rest": SGD(model[2:].parameters(), lr)}

    def loss(self, model, batch):
        if model.training:
            model[0].requires_grad_(context().phase == "first")
        return super().loss(model, batch)

    def callbacks(self):
        return {"average": WeightAverage(None)}


class Counting(SGD):
    """Keeps state in its group, and logs it."""

    def step(self):
        self.param_groups[0]["steps"] = self.param_groups[0]["steps"] + 1
        log("steps", self.param_groups[0]["steps"])
        super().step()


class CountsSteps(Fit):
    def optimizer(self, model, lr):
        return Counting([{"params": model.parameters(), "steps": 0}], lr)

    def scheduler(self, optimizer, total_steps):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 2 else np.cos(step / total_steps))


class Averaged(Normed):
    def __init__(self, decay=0.6, first_step=1):
        self.settings = decay, first_step

    def callbacks(self):
        return [WeightAverage(*self.settings)]


class Thaws(Fit):
    """Unfreezes the second layer after step 2 and the first after step 4, when it freezes the last."""

    def model(self):
        model = super().model()
        model[:4].requires_grad_(False)
        return model

    def after_step(self, model, step):
        for after, layer, trains in ((2, 2, True), (4, 0, True), (4, 4, False)):
            if step == after:
                model[layer].requires_grad_(trains)


class TakesTurns(Normed):
    """The phases a and b share a layer, and a comes twice. Each has terms, and b's loss is NaN in step 2."""

    def __init__(self, nests=False):
        self.nests = nests

    def optimizer(self, model, lr):
        first = torch.optim.AdamW(model[:3].parameters(), lr, eps=1e-3)
        return {"a": first, "b": [SGD(model[2].parameters(), lr, 0.9), SGD(model[4].parameters(), lr)], "again": first}

    def counts(self, batch):
        return {"fit": len(batch[0]), "size": 2 * len(batch[0])}

    def loss(self, model, batch, now=None):
        now, hidden = now or context(), model[:2](batch[0])
        guess = (
            checkpoint(model[2:], hidden, use_reentrant=True) if self.nests and model.training else model[2:](hidden)
        )
        sign = {"a": 1, "b": torch.nan if now.step == 2 else -1, "again": 2, None: 1}[now.phase]
        fit, counts = (guess - sign * batch[1]).square().sum(), self.counts(batch)
        return {"fit": Loss(fit, counts["fit"]), "size": Loss(guess.square().sum(), counts["size"])}


class Terms(Fit):
    counts = TakesTurns.counts

    def optimizer(self, model, lr):
        return [{"params": model[0].parameters(), "lr": lr / 2}, {"params": model[2:].parameters()}]

    def loss(self, model, batch):
        return {"fit": super().loss(model, batch), "size": Loss(model(batch[0]).sum(), 2 * len(batch[0]))}


class Pairs(GlobalBatchTask):
    """Has dropout, a temperature, a layer that both parts use, BatchNorm in both, and a queue of negatives."""

    def __init__(self, is_plain=False, how="", file=None):
        self.is_plain, self.how, self.file, self.generator = is_plain, how, file, random.Random(0)

    def model(self):
        noise = nn.Identity() if self.is_plain else nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3))
        parts = {"noise": noise, "first": nn.Linear(3, 4), "shared": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
        model = nn.ModuleDict(parts)
        model.temperature = nn.Parameter(torch.tensor(0.5))
        model.register_buffer("queue", torch.zeros(2, 4))
        model.register_buffer("constant", torch.ones(2))
        return model

    dataset = Fit.dataset

    def embed(self, model, batch):
        x, _, rows = batch
        x *= 0.5  # in place, which a second pass must not do twice
        log("x", x[:, 0])
        if self.file and model.training:
            with Path(self.file).open("a") as lines:
                lines.write(f"{len(x)}\n")
        hidden = model["first"](x) * (1 + self.generator.random() / 1e3 if self.how == "own generator" else 1)
        hidden = model["norm"](hidden) if self.how == "one norm" else hidden
        views = {name: model["shared"](model["noise"](hidden)) for name in "ab"}
        odd = {"temperature": {"t": model.temperature}, "ragged": {"wide": x[:, : len(x) % 3 + 1]}}
        return views | {"rows": rows, "weight": x[:, 0].sigmoid()} | odd.get(self.how, {})

    def joint_loss(self, model, embeddings):
        a, b = model["norm"](model["shared"](embeddings["a"])), embeddings["b"]
        logits = a @ torch.cat([b, model.queue]).T / model.temperature
        losses = cross_entropy(logits, torch.arange(len(a), device=a.device), reduction="none")
        log("size", len(a))
        if model.training:
            model.queue.copy_(b[:2].detach())
        by_place = torch.linspace(1, 2, len(a), dtype=a.dtype, device=a.device)  # so the order counts
        return Loss((losses * embeddings["weight"] * by_place).sum(), len(a), {"rows": embeddings["rows"]})

    def metrics(self, outputs):
        return {"in_order": float(outputs["rows"].tolist() == list(range(SIZE)))}


class Sets(Fit):
    def dataset(self, split):
        whole, few = super().dataset(split), TensorDataset(*(column[:4] for column in table("few")))
        return whole if split == "train" else {"whole": whole, "few": few, "costly": whole}

    def loss(self, model, batch):
        loss, rows = super().loss(model, batch), batch[2].tolist()
        outputs = {
            "lists": [torch.arange(row % 3 + 1) for row in rows],
            "padded": torch.ones(len(rows), max(rows) + 1),
            "texts": list(map(str, rows)),
        }
        return Loss(loss.total, loss.count, outputs if context().dataset == "costly" else {})

    def metrics(self, outputs):
        if not outputs:
            return {}
        assert [row.tolist() for row in outputs["lists"]] == [list(range(row % 3 + 1)) for row in range(SIZE)]
        assert outputs["texts"] == list(map(str, range(SIZE))) and len(outputs["padded"]) == SIZE
        return {"step": context().step}

    def predict(self, model, batch):
        return batch[2]


class Weighted(Fit):
    """Draws only example 3, which gets noise."""

    def dataset(self, split):
        return Noisy()

    def example_weights(self, dataset):
        return torch.arange(SIZE) == 3

    def loss(self, model, batch):
        if model.training:
            assert (batch[2] == 3).all() and len(set(batch[0][:, 0].tolist())) == len(batch[2])
        return super().loss(model, batch)


class Noisy(TensorDataset):
    def __init__(self):
        super().__init__(*table())

    def __getitem__(self, index):
        x, y, row = super().__getitem__(index)
        return x + torch.randn(3), y, row


class Lengths(Fit):
    def example_lengths(self, dataset):
        return dataset.tensors[2] + 1

    def loss(self, model, batch):
        log("too_large", len(batch[2]) > 1 and len(batch[2]) * int(batch[2].max() + 1) > 18)
        log("size", len(batch[2]))
        return super().loss(model, batch)


class Taught(Fit):
    def model(self):
        self.teachers = [orchestrator.companion(nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 1)))]
        return super().model()

    def loss(self, model, batch):
        assert self.teachers[0][1].weight.dtype == model[0].weight.dtype
        return super().loss(model, (batch[0], self.teachers[0](batch[0])))


class Everything(Pairs):
    """For the GPU's path: nothing in its step reads a tensor on the host."""

    def model(self):
        self.teacher = orchestrator.companion(nn.Linear(3, 3))
        return super().model()

    def embed(self, model, batch):
        return super().embed(model, (self.teacher(batch[0]), *batch[1:]))

    def optimizer(self, model, lr):
        first, rest = list(model["first"].parameters()), list(model["shared"].parameters())
        return {"a": SGD(first, lr, fused=True), "b": SGD([model.temperature, *rest], lr, 0.5, fused=True)}

    def scheduler(self, optimizer, total_steps):
        return lr_scheduler.CosineAnnealingLR(optimizer, total_steps)

    def callbacks(self):
        return [WeightAverage(0.5)]

    def after_step(self, model, step):
        log("temperature", model.temperature)


def start(task):
    torch.manual_seed(0)
    return task.model().double()


def mean_loss(model, rows, split="train"):
    x, y, _ = table(split)
    return (model(x[rows]) - y[rows]).square().mean()

"""Tasks that step outside one model with one loss, as people's own do. `Recipe` takes its parts by name."""

import collections
import dataclasses
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.checkpoint import checkpoint

from orchestrator import Loss, Task

WIDTH = 4


class Codebook(nn.Module):
    """Moves its codes towards the data in the forward pass, and uses them there."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(3, WIDTH))

    def forward(self, x):
        nearest = torch.cdist(x.detach(), self.codes).argmin(1)
        for code in nearest.unique() if self.training else ():
            self.codes[code] = self.codes[code].lerp(x[nearest == code].detach().mean(0), 0.2)
        return x + self.codes[nearest]


class Observer(nn.Module):
    """Scales by the largest value so far, in evaluation too. Its buffer gets a shape from the first batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(0))

    def forward(self, x):
        seen = x.detach().abs().amax(0)
        self.largest = seen.maximum(self.largest) if self.largest.numel() else seen
        return x / self.largest


class Bounded(nn.Embedding):
    """Its forward pass shortens the rows that it looks up."""

    def __init__(self):
        super().__init__(2**WIDTH, WIDTH, max_norm=0.5)

    def forward(self, x):
        return x + super().forward(((x > 0) * 2 ** torch.arange(WIDTH, device=x.device)).sum(1))


class Recomputed(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True) if x.requires_grad else super().forward(x)


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self[2].weight = self[0].weight


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.never, self.rarely = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        is_rare = x[:, :1] > 0.8
        return torch.where(is_rare, self.rarely(x), x) if is_rare.any() else x


class Clipping(nn.Module):
    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return x


LAYERS = {
    "plain": nn.Identity,
    "tied": Tied,
    "unused": Unused,
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "frozen norm": lambda: nn.BatchNorm1d(WIDTH).eval(),
    "recomputed": Recomputed,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "dropout": lambda: nn.Dropout(0.5),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "codebook": Codebook,
    "observer": Observer,
    "bounded": Bounded,
    "clipping": Clipping,
}

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Movable(types.SimpleNamespace):
    def to(self, device):
        self.x, self.y = self.x.to(device), self.y.to(device)


BATCHES = {
    "named tuple": Pair,
    "dataclass": Record,
    "movable": lambda x, y: Movable(x=x, y=y),
    "dict": lambda x, y: collections.UserDict(x=x, y=y, names=["a"] * len(x), nothing=None),
}


class Averaged(torch.optim.SGD):
    """Trains one set of weights and evaluates their running mean, as a schedule-free optimizer does."""

    @torch.no_grad()
    def step(self):
        assert self.param_groups[0]["is_training"]
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("mean", parameter.clone()).lerp_(parameter, 0.3)

    @torch.no_grad()
    def train(self, is_training=True):
        group = self.param_groups[0]
        for parameter in group["params"] if group.get("is_training", True) != is_training else ():
            if "mean" in self.state[parameter]:  # there and back, which rounds
                parameter.lerp_(self.state[parameter]["mean"], -9 if is_training else 0.9)
        group["is_training"] = is_training

    def eval(self):
        self.train(False)


class Sharded(torch.optim.Optimizer):
    """SGD with momentum, in which each rank keeps the momentum of its own parameters only."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            if parameter.grad is not None and number % size == rank:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter -= self.param_groups[0]["lr"] * momentum.mul_(0.9).add_(parameter.grad)
            if size > 1:
                dist.broadcast(parameter, number % size)


OPTIMIZERS = {
    "sgd": lambda weights, lr: [torch.optim.SGD(weights, lr, momentum=0.9)],
    "two": lambda weights, lr: [torch.optim.SGD(weights[:1], lr), torch.optim.Adam(weights[1:], lr / 10, eps=1e-3)],
    "averaged": lambda weights, lr: [Averaged(weights, lr)],
    "sharded": lambda weights, lr: [Sharded(weights, lr)],
}

HOOKS = ("none", "decay", "step in a buffer", "step on self", "counter", "in-batch", "scheduler", "metrics shrinks")


def rows_of(split, size):
    x = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(len(split)), dtype=torch.float64)
    return list(zip(x, x.roll(1, 1).sin(), strict=True))


class Recipe(Task):
    step = calls = 0

    def __init__(self, layer="plain", batch="named tuple", hook="none", optimizer="sgd", size=22):
        self.kinds, self.hook, self.size = (LAYERS[layer], BATCHES[batch], OPTIMIZERS[optimizer]), hook, size

    def model(self):
        parts = {"first": nn.Linear(WIDTH, WIDTH), "layer": self.kinds[0](), "last": nn.Linear(WIDTH, WIDTH)}
        self.built = nn.Sequential(collections.OrderedDict(parts))
        self.built.register_buffer("step", torch.tensor(0))
        return self.built

    def dataset(self, split):
        return None if split == "test" else rows_of(split, self.size if split == "train" else 5)

    def collate(self, examples):
        return self.kinds[1](*map(torch.stack, zip(*examples, strict=True)))

    def loss(self, model, batch):
        x, y = (batch["x"], batch["y"]) if isinstance(batch, collections.UserDict) else (batch.x, batch.y)
        self.calls += self.hook == "counter" and model.training
        predicted = model(x)
        total = (predicted - y).square().sum() / WIDTH
        if self.hook == "in-batch":
            similarities = normalize(predicted) @ normalize(y).T
            total = cross_entropy(5 * similarities, torch.arange(len(x), device=x.device), reduction="sum")
        return Loss(total * (1 + (self.step + self.calls + model.step) / 16), len(x))

    def optimizer(self, model, lr):
        optimizers = self.kinds[2]([parameter for parameter in model.parameters() if parameter.requires_grad], lr)
        if self.hook == "scheduler":
            self.scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [4])
        return optimizers

    def after_step(self, model, step):
        if self.hook == "decay":
            model.last.weight.mul_(0.9)
        if self.hook == "step in a buffer":
            model.step.fill_(step)
        if self.hook == "new parameter":
            model.late = nn.Parameter(torch.zeros(1), requires_grad=False)
        if self.hook == "step on self":
            self.step = step
        if self.hook == "scheduler":
            self.scheduler.step()

    def metrics(self, outputs):
        if self.hook == "metrics shrinks":
            self.built.last.bias.mul_(0.5)
        return {}


class Scheduled(Recipe):
    """Sets the learning rate in the way that `kind` names."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def optimizer(self, model, lr):
        self.own = own = torch.optim.SGD(model.parameters(), 0.03 if self.kind == "constant" else lr)
        schedulers = torch.optim.lr_scheduler
        self.scheduler = {
            "warm-up": lambda: schedulers.LambdaLR(own, lambda step: min(step / 2, 1)),
            "one cycle": lambda: schedulers.OneCycleLR(own, lr, total_steps=7),
            "late milestone": lambda: schedulers.MultiStepLR(own, [1000]),
            "never stepped": lambda: schedulers.StepLR(own, 1),
            "plateau": lambda: schedulers.ReduceLROnPlateau(own),
        }.get(self.kind, dict)()
        if self.kind in ("in a hook", "from metrics"):
            own.register_step_pre_hook(lambda *_: own.param_groups[0].update(lr=lr / (1 + self.step)))
        return own

    def after_step(self, model, step):
        if self.kind in ("warm-up", "one cycle", "late milestone"):
            self.scheduler.step()
        if self.kind == "by hand":
            self.own.param_groups[0]["lr"] /= 2
        if self.kind == "in a hook":
            self.step = step

    def metrics(self, outputs):
        if self.kind == "plateau":
            self.scheduler.step(1.0)
        self.step += self.kind == "from metrics"
        return {}


class OddOptimizer(Recipe):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def optimizer(self, model, lr):
        sgd = torch.optim.SGD(model.parameters(), lr)
        if self.kind == "unsafe state":
            sgd.state[model.last.bias]["seen"] = types.SimpleNamespace()
        if self.kind == "no learning rate":
            from transformers.optimization import Adafactor

            return Adafactor(model.parameters())
        return {
            "closure": torch.optim.LBFGS(model.parameters(), lr),
            "by number": {0: sgd},
            "with a scheduler": ([sgd], [torch.optim.lr_scheduler.StepLR(sgd, 1)]),
            "overlapping": [sgd, torch.optim.SGD([model.last.bias], lr)],
            "nothing": None,
        }.get(self.kind, sgd)


class Heads(Task):
    """Each row belongs to one head, and a batch has terms only for the heads in it. Each mean gradient is -1."""

    def model(self):
        return nn.ParameterDict({name: nn.Parameter(torch.zeros(())) for name in "abc"})

    def dataset(self, split):
        return None if split == "test" else [0, 0, 1, 1, 1, 2, 3, 3]

    def counts(self, batch):
        return {"abc"[head]: (batch == head).sum() for head in batch.unique().tolist() if head < 3}

    def loss(self, model, batch):
        return {name: Loss(-model[name] * count, count) for name, count in self.counts(batch).items()}


class Attach(torch.autograd.Function):
    """Passes `x` on, and gives `extra` the gradient that it would get as a part of the total."""

    @staticmethod
    def forward(context, x, extra):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.new_ones(())


class Injecting(Task):
    """The loss is -main, and -router is attached, each summed over the rows. Both mean gradients are -1."""

    def model(self):
        return nn.ParameterDict({name: nn.Parameter(torch.zeros(())) for name in ("main", "router")})

    def dataset(self, split):
        return list(torch.ones(8)) if split == "train" else None

    def loss(self, model, batch):
        return Loss(Attach.apply(-model["main"] * batch, -model["router"] * batch.sum()).sum(), len(batch))


class Measured(Recipe):
    """Adds up its validation inputs in the way that `kind` names."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.seen = kind, []
        if "torchmetrics" in kind:
            from torchmetrics import SumMetric

            self.metric = SumMetric().set_dtype(torch.float64)

    def loss(self, model, batch):
        loss, values = super().loss(model, batch), batch.x.sum(1)
        if not model.training and self.kind == "torchmetrics in loss":
            self.metric.update(values)
        if not model.training and self.kind == "a list on self":
            self.seen += values.tolist()
        return Loss(loss.total, loss.count, {"values": values, "texts": [repr(value) for value in values.tolist()]})

    def metrics(self, outputs):
        total = outputs["values"].sum()
        if self.kind == "torchmetrics in metrics":
            self.metric.update(outputs["values"])
        if "torchmetrics" in self.kind:
            total, _ = self.metric.compute(), self.metric.reset()
        if self.kind == "all_reduce":
            dist.all_reduce(total)
        if self.kind == "a list on self":
            total, self.seen = sum(self.seen), []
        return {"total": sum(map(float, outputs["texts"])) if self.kind == "texts" else total}


class LateBuffer(Recipe):
    """From its third step on, it writes a buffer that it also reads."""

    def model(self):
        model = super().model()
        model.register_buffer("centre", torch.zeros(WIDTH))
        return model

    def loss(self, model, batch):
        if model.training and model.step >= 2:
            model.centre.lerp_(batch.x.mean(0), 0.5)
        return super().loss(model, Pair(batch.x - model.centre, batch.y))


SHARED = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)).double()


class Logging(Recipe):
    """Trains a model that outlives it, and appends each training batch's size to a file."""

    def __init__(self, file):
        super().__init__()
        self.file = file

    def model(self):
        return SHARED

    def loss(self, model, batch):
        with Path(self.file).open("a") as log:
            log.write(f"{len(batch.x)} " * model.training)
        return Loss((model(batch.x) - batch.y).square().sum(), len(batch.x))


class ByLength(Recipe):
    def example_lengths(self, dataset):
        return [number * 7 % 11 + 1 for number in range(len(dataset))]


class Watchful(Recipe):
    """Its evaluations leave something behind, or its metrics need the whole split."""

    score = 0

    def __init__(self, keeps):
        super().__init__()
        self.keeps = keeps

    def dataset(self, split):
        return rows_of(split, 70) if split == "validation" and self.keeps == "all rows" else super().dataset(split)

    def loss(self, model, batch):
        self.step = self.step or int(self.keeps == "evaluations" and not model.training)
        loss = super().loss(model, batch)
        return Loss(loss.total, loss.count, {"x": batch.x})

    def metrics(self, outputs):
        self.score += self.keeps == "a score"
        assert self.keeps != "all rows" or len(outputs["x"]) == 70
        return {"score": self.score}


class Terms(Recipe):
    def counts(self, batch):
        return {"all": len(batch.x), "positive": (batch.y > 0).sum()}

    def loss(self, model, batch):
        errors, counts = (model(batch.x) - batch.y).square(), self.counts(batch)
        return {
            "all": Loss(errors.sum(), counts["all"]),
            "positive": Loss((errors * (batch.y > 0)).sum(), counts["positive"]),
        }

    def optimizer(self, model, lr):
        return model.parameters()


class Tabled(Recipe):
    """Has buffers and a frozen parameter of a type that quantised models use, which only rank 0 has filled."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = getattr(torch, dtype)

    def model(self):
        model, is_filled = super().model(), not (dist.is_initialized() and dist.get_rank())
        values = (torch.tensor([[1, 2], [3, 4]]) * is_filled).to(self.dtype)
        model.register_buffer("table", values.clone().T)
        model.register_buffer("corner", values.clone()[:1, 1])
        model.codes = nn.Parameter(values.T, requires_grad=False)
        return model


class Remembers(Recipe):
    """Keeps state on itself, of the kind that `kind` names."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.anchor, self.best, self.mistakes = kind, None, 0, torch.zeros(100, 100)

    def model(self):
        model = super().model()
        if self.kind == "weight norm":
            nn.utils.weight_norm(model.last)
        if self.kind == "expanded":
            model.register_buffer("grid", torch.zeros(1).expand(WIDTH), persistent=False)
        if self.kind == "graph":
            edges = torch.sparse_coo_tensor([[0], [1]], [1.0], (10**6, 10**6))
            model.register_buffer("edges", edges, persistent=False)
        if self.kind == "bank":
            model.register_buffer("bank", torch.zeros(0))
        return model

    def loss(self, model, batch):
        if self.kind == "bank" and model.training:
            model.bank = torch.cat([model.bank, batch.x[:, 0]])
        if self.kind == "mistakes" and not model.training:  # the probe's examples have none
            self.mistakes[99, 99] += sum(any(map(x.equal, batch.x)) for x, _ in rows_of("validation", 5)[2:])
        return super().loss(model, batch)

    def after_step(self, model, step):
        if self.kind == "anchor" and step == 2:
            self.anchor = [parameter.clone() for parameter in model.parameters()]

    def metrics(self, outputs):
        self.best += 1
        if self.kind == "annealed":
            self.step += 1
        return {"mistakes": self.mistakes.sum().item(), "reset": self.mistakes.zero_().sum()}

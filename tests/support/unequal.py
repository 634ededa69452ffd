"""Tasks that are hard, or impossible, to train to the same bits on any number of workers."""

import torch
import torch.distributed as dist
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.utils.checkpoint import checkpoint

from orchestrator import Loss
from orchestrator.compat import collectives_entered
from tests.support.recipes import WIDTH, Recipe
from tests.support.toys import rank


class Weighted(Recipe):
    """Terms whose counts are no whole numbers, and one that few batches have."""

    def counts(self, batch):
        rare = {"rare": batch.y[batch.y > 0.99].sum()} if (batch.y > 0.99).any() else {}
        return rare | {"all": batch.y.abs().sum(), "positive": batch.y.relu().sum()}

    def loss(self, model, batch):
        errors = (model(batch.x) - batch.y).square()
        weights = {"all": batch.y.abs(), "positive": batch.y.relu(), "rare": batch.y * (batch.y > 0.99)}
        return {name: Loss((errors * weights[name]).sum(), count) for name, count in self.counts(batch).items()}


class LateWrites(nn.Module):
    """From its third step on, writes a buffer in the way that raises no version counter."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if self.training and self.steps >= 2:
            self.centre.data.lerp_(x.detach().mean(0).to(self.centre), 0.5)
        return x - self.centre.clone()


class Twice(nn.Linear):
    """Gets its gradient in two nested backward passes."""

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(super().forward, x, use_reentrant=True) if x.requires_grad else super().forward(x)
        return x


class Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Ignored(nn.Linear):
    """Its weight is in the graph and yet gets no gradient, and its bias is not even there."""

    def forward(self, x):
        return Detour.apply(x, self.weight)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.phase, self.empty = nn.Parameter(torch.randn(WIDTH, dtype=torch.cfloat)), nn.Parameter(torch.zeros(0))

    def forward(self, x):
        return (x * self.phase).real.to(x.dtype) + self.empty.sum()


class Wide(nn.Module):
    """Fills several buckets, one of them with a matrix that is laid out by columns."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Parameter(torch.randn(270_000, WIDTH).T / 2), nn.Linear(270_000, WIDTH)

    def forward(self, x):
        return self.outer((x @ self.inner).tanh()) / 100


class Counting(nn.Module):
    rows = 0

    def forward(self, x):
        self.rows += len(x)
        return x

    def get_extra_state(self):
        return self.rows

    def set_extra_state(self, rows):
        self.rows = rows


class SeenInEvaluation(nn.Module):
    """Only a later batch of an evaluation writes its buffer, which the next then reads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros((), dtype=torch.int16))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.shift += not self.training and bool(self.steps)
        return x + self.shift


class Sparse(nn.Module):
    """One sparse gradient shares its values with the one that flows on, and the other is seldom there."""

    def __init__(self):
        super().__init__()
        self.always, self.seldom = (nn.Embedding(2, WIDTH, sparse=True) for _ in range(2))

    def forward(self, x):
        rows = (x[:, 0] > 0).long()
        is_rare = x[:, :1] > 0.8
        return x + self.always(rows) + (self.seldom(rows) * is_rare if is_rare.any() else 0)


LAYERS = {
    "extra state": Counting,
    "seen in evaluation": SeenInEvaluation,
    "sparse": Sparse,
    "late writes": LateWrites,
    "twice": lambda: Twice(WIDTH, WIDTH),
    "ignored": lambda: Ignored(WIDTH, WIDTH),
    "complex": Complex,
    "wide": Wide,
    "fake quantize": FakeQuantize,
}


class Odd(Recipe):
    def __init__(self, layer):
        super().__init__()
        self.kinds = (LAYERS[layer], *self.kinds[1:])

    def after_step(self, model, step):
        if hasattr(model.layer, "steps"):
            model.layer.steps.fill_(step)


class Dithering(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter += torch.randn_like(parameter) / 1000


class Rebinding(torch.optim.SGD):
    """Halves the gradients as old code does."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.data = parameter.grad.data / 2
        super().step()


class Rebound(Recipe):
    def __init__(self, layer):
        super().__init__()

    def optimizer(self, model, lr):
        return Rebinding(model.parameters(), lr)


class Dithered(Recipe):
    def optimizer(self, model, lr):
        return Dithering(model.parameters(), lr)


class Unequal(Recipe):
    """Has the fault that `fault` names."""

    seen = 0

    def __init__(self, fault):
        super().__init__()
        self.fault, self.first, self.generator = fault, None, torch.Generator().manual_seed(0)

    def loss(self, model, batch):
        total = super().loss(model, batch).total
        match self.fault:
            case "first batch":
                self.first = batch.x.mean() if self.first is None else self.first
                total = total * (2 + self.first)
            case "generator":
                total = total * torch.rand((), generator=self.generator)
            case "data":
                model.first.bias.data.add_(0.01)
            case "last batch":
                self.first = batch.x.mean()
            case "late counter":
                self.seen += 1
                total = total * (1 + (self.seen > 5000))
            case "data later" if model.step > 0:
                model.first.bias.data.add_(0.01)
            case "later" if model.step == 3:
                model.first.bias.detach().add_(0.01)
            case "harmless write":
                model.first.bias.detach().clamp_(-9, 9)
            case "collective" if dist.get_world_size() > 1:
                dist.all_reduce(total.detach().clone())
            case "rounding" if rank():
                total = total * (1 + 1e-6)
            case "kernel":
                torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
        return Loss(total, len(batch.x))

    def after_step(self, model, step):
        model.step.fill_(step + (self.fault == "rank") * rank())


class Frugal(Recipe):
    """Fails if the gradients of earlier micro-batches have memory of their own."""

    def loss(self, model, batch):
        held = {p.grad.untyped_storage().data_ptr() for p in model.parameters() if p.grad is not None}
        assert len(held) <= 1
        return super().loss(model, batch)


class Overlapping(Odd):
    """Fails unless a collective has begun by the time that the first layer's gradient is due, from step 2 on."""

    def __init__(self):
        super().__init__("wide")

    def model(self):
        model = super().model()
        model.last.unused = nn.Parameter(torch.zeros(1))  # which holds up every bucket, until it is moved to the end
        model.first.register_forward_hook(self._watch)
        return model

    def _watch(self, layer, inputs, output):
        def check(_):
            assert collectives_entered() > before

        if output.requires_grad and self.built.step > 0:
            before = collectives_entered()
            output.register_hook(check)

    def after_step(self, model, step):
        model.step.fill_(step)

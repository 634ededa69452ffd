"""Small tasks for the tests. Workers import this file as they would a user's."""

import os
import random
import signal
import time
import types
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from orchestrator import InputError, Loss, Task

VOCABULARY, PADDING = 11, -100


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def sentences(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 13, (count,), generator=generator)
    return [torch.randint(VOCABULARY, (length,), generator=generator) for length in lengths]


def pad(examples):
    inputs = pad_sequence([tokens[:-1] for tokens in examples], batch_first=True)
    return inputs, pad_sequence([tokens[1:] for tokens in examples], batch_first=True, padding_value=PADDING)


class NextToken(nn.Module):
    def __init__(self, dropout=0.0, unused_head=False, sparse=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 6, sparse=sparse)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, VOCABULARY))
        self.unused = nn.Linear(8, 2) if unused_head else None

    def forward(self, inputs):
        return self.layers(self.embed(inputs))


class Sentences(Task):
    """Next-token prediction on sentences of 1 to 11 targets each."""

    def __init__(self, size=37, validation=0, test=0, dropout=0.0, unused_head=False, sparse=False):
        self.sizes = {"train": size, "validation": validation, "test": test}
        self.model_options = (dropout, unused_head, sparse)

    def model(self):
        return NextToken(*self.model_options)

    def dataset(self, split):
        return sentences(self.sizes[split], seed=len(split)) or None

    def collate(self, examples):
        return pad(examples)

    def loss(self, model, batch):
        inputs, targets = batch
        total = cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
        return Loss(total, (targets != PADDING).sum())


class Troubled(Sentences):
    """Runs into the trouble written in a file, if that file is there, at a rank's `at`-th training batch."""

    def __init__(self, trouble_file, at, on_rank=0, **options):
        super().__init__(**options)
        self.trouble_file, self.at, self.on_rank, self.batches = Path(trouble_file), at, on_rank, 0

    def loss(self, model, batch):
        self.batches += model.training
        if self.batches == 1:
            print(f"hello from rank {rank()} [bold]at home in {Path.home()}")
        if self.batches >= self.at and rank() == self.on_rank and self.trouble_file.exists():
            trouble = self.trouble_file.read_text()
            self.trouble_file.with_suffix(".met").touch()
            if trouble == "raise":
                raise RuntimeError("a typo in the task")
            time.sleep({"dawdle": 0.2, "hang": 600}[trouble])
        return super().loss(model, batch)


class Given(Task):
    """One weight, which starts at 1. An example (value, tokens) has the loss value × weight on each token."""

    def __init__(self, train, validation=None):
        self.rows = {"train": train, "validation": validation}

    def model(self):
        return nn.ParameterDict({"weight": nn.Parameter(torch.ones(()))})

    def dataset(self, split):
        rows = self.rows.get(split)
        return rows and TensorDataset(torch.tensor([[float(cell) for cell in row] for row in rows], dtype=float))

    def loss(self, model, batch):
        values, tokens = batch[0].T
        return Loss((values * tokens).sum() * model["weight"], tokens.sum())


class Scripted(Given):
    """Each step raises the weight by 1, and the validation losses after step n are `script[n - 1]`."""

    def __init__(self, script):
        self.script = [row if isinstance(row, list) else [row] for row in script]
        super().__init__([[-1, 1]], [[index, 1] for index in range(len(self.script[0]))])

    def loss(self, model, batch):
        if model.training:
            return super().loss(model, batch)
        row = self.script[round(model["weight"].item()) - 2]
        losses = torch.tensor([float(row[int(index)]) for index in batch[0][:, 0]], dtype=float)
        return Loss(losses.sum(), len(losses), {"losses": losses})

    def metrics(self, outputs):
        return {"accuracy": outputs["losses"].mean(), "own": outputs["losses"].mean()}


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 3, generator=generator)
    return inputs, inputs.sum(1, keepdim=True).sin()


class Points(Task):
    def __init__(self, size=40, validation=9, batch_norm=False, magnitude=1.0):
        self.sizes, self.batch_norm, self.magnitude = {"train": size, "validation": validation}, batch_norm, magnitude

    def model(self):
        norm = nn.BatchNorm1d(8) if self.batch_norm else nn.Identity()
        model = nn.Sequential(nn.Linear(3, 8, bias=False), norm, nn.Tanh(), nn.Linear(8, 1))
        model.register_buffer("constant", torch.tensor([0.1, 1.7e9, -torch.inf]))
        return model

    def dataset(self, split):
        return TensorDataset(*points(self.sizes[split], seed=len(split))) if self.sizes.get(split) else None

    def loss(self, model, batch):
        inputs, targets = batch
        predicted = model(inputs)
        total = (predicted - targets).square().sum() * self.magnitude
        return Loss(total, len(targets), {"predicted": predicted[:, 0], "targets": targets[:, 0]})


class Ranked(Points):
    def metrics(self, outputs):
        """Changes with the order of the rows, and with any row left out or repeated."""
        return {"weighted": (outputs["targets"] * torch.arange(len(outputs["targets"]))).sum()}


class Grouped(Points):
    def optimizer(self, model, lr):
        return [{"params": model[0].parameters(), "lr": lr / 10}, {"params": model[3].parameters()}]


class OwnOptimizer(Grouped):
    def optimizer(self, model, lr):
        return torch.optim.SGD(super().optimizer(model, lr), lr=lr)


class TwoTerms(Points):
    """A loss per example, and one on the gradient of the model, per positive input."""

    def counts(self, batch):
        return {"value": len(batch[0]), "slope": (batch[0] > 0).sum()}

    def loss(self, model, batch):
        with torch.enable_grad():
            inputs = batch[0].requires_grad_()
            predicted = model(inputs)
            (slopes,) = torch.autograd.grad(predicted.sum(), inputs, create_graph=model.training)
        totals = {"value": (predicted - batch[1]).square().sum(), "slope": slopes[inputs > 0].square().sum()}
        return {name: Loss(totals[name], count) for name, count in self.counts(batch).items()}


class Routed(Points):
    """A second head that only the examples with a large first input reach."""

    def model(self):
        return nn.ModuleDict({"usual": nn.Linear(3, 1), "rare": nn.Linear(3, 1)})

    def loss(self, model, batch):
        errors = [model["rare" if x[0] > 1 else "usual"](x) - y for x, y in zip(*batch, strict=True)]
        return Loss(torch.cat(errors).square().sum(), len(errors))


class Noisy(torch.utils.data.Dataset):
    def __init__(self, noise):
        self.inputs, self.targets = points(20, seed=0)
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + self.noise(), self.targets[index]


class Augmented(Points):
    """Draws from all three global generators, both in the dataset and in the loss."""

    def dataset(self, split):
        return Noisy(self.noise) if split == "train" else None

    def loss(self, model, batch):
        return super().loss(model, (batch[0] + self.noise(), batch[1]))

    def noise(self):
        return random.random() + np.random.rand() + torch.rand(()).item()


class Careless(Points):
    """Breaks the promise in the way that `fault` names."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.own_generator, self.calls = fault, np.random.default_rng(0), 0

    def model(self):
        model = super().model()
        if self.fault == "unseeded model":
            model[0].weight.data += np.random.default_rng().normal()
        return model

    def dataset(self, split):
        noises = {"unseeded data": np.random.default_rng().normal, "own generator": self.own_generator.normal}
        return Noisy(noises.get(self.fault, float)) if split == "train" else None

    def loss(self, model, batch):
        self.calls += 1
        shifts = {"unseeded loss": np.random.default_rng().normal(), "counter": self.calls, "rank": rank()}
        return super().loss(model, (batch[0] + shifts.get(self.fault, 0), batch[1]))


class InSetOrder(Points):
    def dataset(self, split):
        rows = [int(name) for name in set(map(str, range(40)))]
        return torch.utils.data.Subset(super().dataset(split), rows) if split == "train" else None


class InfiniteSlope(Given):
    def loss(self, model, batch):
        return Loss((model["weight"] - 1).sqrt(), 1)


class Surroundings(Points):
    """Notes which GPUs each worker can see."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def loss(self, model, batch):
        (self.folder / f"rank{rank()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        return super().loss(model, batch)


class FixedLength(Points):
    tokens_per_example = 16


class TooLargeToBuild(Points):
    def model(self):
        raise MemoryError


class Signalled(Points):
    """Sends its own process these signals during its third step."""

    def __init__(self, signals=(), **options):
        super().__init__(**options)
        self.signals, self.batches = signals, 0

    def loss(self, model, batch):
        self.batches += model.training
        for number in self.signals if self.batches == 3 and model.training else ():
            signal.raise_signal(number)
            time.sleep(0.1)
        return super().loss(model, batch)


class Mistaken(Points):
    def __init__(self, returns):
        super().__init__()
        self.returns = returns

    def loss(self, model, batch):
        errors = (model(batch[0]) - batch[1]).square()
        wrong = {"a mean": errors.mean(), "rows": Loss(errors, len(errors)), "terms": {"a": Loss(errors.sum(), 1)}}
        return wrong[self.returns]


class Unusual(Points):
    """A model with the trait that `trait` names."""

    def __init__(self, trait):
        super().__init__(batch_norm=trait == "frozen norm")
        self.trait = trait

    def model(self):
        model = super().model()
        if self.trait == "frozen norm":
            model[1].eval()
        if self.trait == "slice":
            model[0].weight = nn.Parameter(torch.randn(8, 9, dtype=float)[:, :3])
        if self.trait == "sync norm":
            model[1] = nn.SyncBatchNorm(8)
        model[0].requires_grad_(not self.trait.startswith("unfrozen"))
        return model

    def optimizer(self, model, lr):
        if self.trait == "unfrozen for the optimizer":
            model.requires_grad_()
        return model.parameters()

    def loss(self, model, batch):
        if self.trait == "unfrozen in training":
            model.requires_grad_()
        return super().loss(model, batch)


class Leaky(Points):
    def dataset(self, split):
        return TensorDataset(torch.randn(32, 3), torch.randn(32, 1)) if split != "test" else None


class Ragged(Points):
    def dataset(self, split):
        return [torch.ones(1), torch.ones(2)]


class SizedByItsData(Points):
    def dataset(self, split):
        self.width = 3
        return super().dataset(split)

    def model(self):
        return nn.Linear(self.width, 1)


class Averaging(Points):
    def loss(self, model, batch):
        return Loss(nn.functional.mse_loss(model(batch[0]), batch[1]), len(batch[0]))


class Misnamed(Points):
    def __init__(self, hides=False, **options):
        super().__init__(**options)
        if hides:
            self.model = nn.Linear(3, 1)

    def collate_fn(self, examples):
        raise NotImplementedError


class Flow(torch.utils.data.IterableDataset):
    """The points, each with noise from a global generator, and then with `by_rank` only this rank's share."""

    def __init__(self, size, seed, by_rank=False):
        self.inputs, self.targets = points(size, seed)
        self.by_rank, self.epoch = by_rank, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for index in range(rank() if self.by_rank else 0, len(self.inputs)):
            yield self.inputs[index] + self.epoch + self.noise(), self.targets[index]

    def noise(self):
        return 0


class NoisyFlow(Flow):
    def noise(self):
        return random.random() + np.random.rand() + torch.rand(()).item()


class CountedFlow(Flow):
    length = 0

    def __len__(self):
        return self.length


class Streamed(Points):
    def __init__(self, size=21, length=None, noisy=False, by_rank=False):
        super().__init__(size)
        self.length, self.noisy, self.by_rank = length, noisy, by_rank

    def dataset(self, split):
        if split != "train":
            return Flow(9, len(split)) if split == "validation" else None
        kind = NoisyFlow if self.noisy else CountedFlow if self.length else Flow
        flow = kind(self.sizes[split], len(split), self.by_rank)
        flow.length = self.length
        return flow


class AsksToStop(Points):
    """Asks from the member `where`: at the example or the step `at`, or at the first evaluation."""

    def __init__(self, where, at=0):
        super().__init__()
        self.where, self.at = where, at

    def loss(self, model, batch):
        wanted = points(40, seed=len("train"))[0][self.at].double()
        if self.where == "loss" and (batch[0] == wanted).all(1).any():
            self.request_stop("seen it")
        return super().loss(model, batch)

    def after_step(self, model, step):
        if self.where == "after_step" and step == self.at:
            self.request_stop("seen it")

    def metrics(self, outputs):
        if self.where == "metrics":
            self.request_stop("seen it")
        return {}


class Layers(Points):
    """`body` and `head`, in a model of the given shape."""

    def __init__(self, width=8, outputs=1, extra=False, wrapped=False, tied=False):
        super().__init__()
        self.width, self.outputs, self.extra, self.wrapped, self.tied = width, outputs, extra, wrapped, tied

    def model(self):
        model = nn.Sequential()
        model.body = nn.Sequential(nn.Linear(3, self.width), nn.BatchNorm1d(self.width), nn.Tanh())
        if self.extra or self.tied:
            model.extra = nn.Linear(self.width, self.width)
        if self.tied:
            model.again = nn.Linear(self.width, self.width)
            model.again.weight = model.extra.weight
        model.head = nn.Linear(self.width, self.outputs)
        if not self.wrapped:
            return model
        outer = nn.Sequential()
        outer.inner = model
        return outer


class Where(torch.utils.data.Dataset):
    """Leaves a file named for each process that fetches from it, and refuses the example `bad`."""

    def __init__(self, folder, bad):
        self.folder, self.bad, self.points = Path(folder), bad, TensorDataset(*points(20, seed=0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            (self.folder / str(os.getpid())).touch()
        if index == self.bad:
            raise InputError(f"example {index} is damaged.")
        return self.points[index][0] + torch.rand(()), self.points[index][1]


class Loaded(Points):
    def __init__(self, folder, bad=None):
        super().__init__()
        self.folder, self.bad = folder, bad

    def dataset(self, split):
        return Where(self.folder, self.bad) if split != "test" else None


class Compiled(Points):
    """Traced as usual, but with no kernels built unless a backend is given: the CPU's take most of a minute."""

    def __init__(self, backend="aot_eager", **options):
        super().__init__(**options)
        torch.compiler.set_stance(force_backend=backend)

    def loss(self, model, batch):
        assert torch.compiler.is_compiling() or not model.training
        return super().loss(model, batch)


class StreamedAsObjects(Streamed):
    def collate(self, examples):
        return types.SimpleNamespace(tensors=super().collate(examples))

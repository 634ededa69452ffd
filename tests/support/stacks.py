"""A small model of blocks, whose sizes no worker count divides, and what tasks do that sharding may spoil."""

import copy
import io
import os
import signal
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import orchestrator
from orchestrator import Callback, Loss, Task, WeightAverage

VOCABULARY, WIDTH = 13, 7
SHARDS_UNUSED = torch.__version__ >= "2.13"
"""Whether `full` takes a parameter that a micro-batch leaves unused."""


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down, self.other = nn.Linear(width, 11), nn.Linear(11, width), nn.Linear(width, 11)
        self.gain = nn.Parameter(torch.ones(1))  # of which some ranks hold nothing

    def forward(self, hidden, takes_other=False):
        inner = (self.other if takes_other else self.up)(self.norm(hidden))
        output = (hidden + self.drop(self.down(inner.tanh())) * self.gain).view(hidden.shape)
        if hasattr(self, "penalties"):
            self.penalties.append(self.down.weight.square().sum())
        return output


class Table(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rows = nn.Parameter(torch.rand(9, width))

    def forward(self):
        return self.rows[:4]


class Net(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(3))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("positions", torch.rand(4, width), persistent=False)


def sequences(count, seed):
    return list(torch.randint(VOCABULARY, (count, 5), generator=torch.Generator().manual_seed(seed)))


class Stack(Task):
    """`does` names one thing that it does beside the ordinary."""

    def __init__(self, does="", width=WIDTH, dropout=0.0):
        self.does, self.width, self.dropout = does, width, dropout

    def dataset(self, split):
        return sequences({"train": 29, "validation": 7, "test": 5}[split], len(split))

    def model(self):
        model, does = Net(self.width, self.dropout), self.does
        for block in model.blocks if does != "other parameters" and not SHARDS_UNUSED else ():
            block.other = None
        first, second, _ = model.blocks
        if does == "tie across blocks":
            second.up.weight = first.up.weight
        elif does == "tie by data":
            second.up.weight.data = first.up.weight.data
        elif does == "weight in a list":
            model.kept = [model.embedding.weight]
        elif does == "view of a weight":
            model.kept = [model.embedding.weight.detach()[:]]
        elif does == "reads a value":
            model.scale = first.up.weight.std().item()
        elif does == "random attribute":
            model.scale = torch.rand(())
        elif does == "random closure":
            shift = torch.randn(self.width)
            first.register_forward_pre_hook(lambda _, inputs: (inputs[0] + shift, *inputs[1:]))
        elif does == "random order":
            order = torch.randperm(self.width).tolist()
            first.register_forward_pre_hook(lambda _, inputs: (inputs[0][..., order], *inputs[1:]))
        elif does == "old weight norm":
            with warnings.catch_warnings(action="ignore"):
                nn.utils.weight_norm(first.up)
        elif does == "waits for rank 0" and torch.distributed.is_initialized():
            torch.distributed.barrier()
        elif does == "returns a view":
            model.tables = nn.ModuleList([Table(self.width)])
        elif does == "returns an object":
            first.forward = lambda hidden, _: torch.distributions.Normal(first.norm(hidden), 1)
        elif does == "side result":
            first.penalties = []
        elif does == "gradient hook":
            first.up.weight.register_hook(lambda gradient: gradient * 2)
        elif does == "max_norm":
            model.embedding.max_norm = 1.0
        elif does == "integers":
            first.codes = nn.Parameter(torch.arange(8, dtype=torch.uint8), requires_grad=False)
        elif does == "sparse":
            model.embedding.sparse = True
        elif does == "batch norm":
            first.norm = nn.Sequential(nn.BatchNorm1d(4))
        elif does == "average in the model":
            model.average = copy.deepcopy(model.blocks).requires_grad_(False)
        elif does == "unfreezes":
            second.requires_grad_(False)
        return model

    def loss(self, model, batch):
        rows = batch.split(1) if self.does in ("other parameters", "skips a block", "skips blocks later") else [batch]
        logits = torch.cat([self.logits(model, one[:, :-1]) for one in rows])
        total = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum")
        block, count = model.blocks[0], batch[:, 1:].numel()
        if self.does == "norm in loss":
            total = total * block.up.weight.norm().item()
        elif self.does == "writes later" and orchestrator.context().step > 3 and model.training:
            model.embedding.weight.data.clamp_(-1, 1)
        elif self.does == "penalty":
            total = total + count * sum(one.square().sum() for one in model.parameters()) / 100
        elif self.does == "side result":
            total = total + count * block.penalties.pop() / 100
        elif self.does == "infinite gradient" and model.training and orchestrator.context().step == 2:
            total = total + (model.embedding.weight[-1, 0] * 0).abs().sqrt()  # in the last rank's rows alone
        return Loss(total, count, {"logits": logits})

    def logits(self, model, tokens):
        hidden = model.embedding(tokens) + (model.tables[0]() if self.does == "returns a view" else model.positions)
        if self.does == "forces":
            hidden = hidden.detach().requires_grad_()
            with torch.enable_grad():
                (hidden,) = torch.autograd.grad(model.blocks[0](hidden).square().sum(), hidden, create_graph=True)
        is_late = self.does == "skips blocks later" and orchestrator.context().step > 3
        for number, block in enumerate(model.blocks):
            if (self.does == "skips a block" or is_late) and number == tokens[0, 0] % 3:
                continue
            if self.does in ("checkpoints", "reentrant checkpoints") and model.training:
                hidden = checkpoint(block, hidden, use_reentrant=self.does != "checkpoints")
            else:
                hidden = block(hidden, self.does == "other parameters" and bool(tokens[0, 0] < 2))
            if self.does == "changes an output":
                hidden *= 0.9
        hidden = model.blocks[0](hidden) if self.does == "a block twice" else hidden
        weight = model.kept[0] if hasattr(model, "kept") else model.head.weight
        return functional.linear(hidden, weight) * model.temperature * getattr(model, "scale", 1)

    def after_step(self, model, step):
        weight = model.blocks[0].up.weight
        if self.does == "clamps":
            weight.clamp_(-0.2, 0.2)
        elif self.does == "normalises later" and step == 3:
            weight.div_(weight.norm().item())
        elif self.does == "assigns data":
            weight.data = weight.data.clamp(-0.2, 0.2)
        elif self.does == "saves the model":
            torch.save(model.state_dict(), io.BytesIO())
        elif self.does == "zeroes a row":
            weight[0].zero_()
        elif self.does == "adds noise":
            weight.add_(torch.randn_like(weight))
        elif self.does == "calls the model":
            model.blocks[0](torch.zeros(1, self.width, dtype=weight.dtype))
        elif self.does == "average in the model":
            for average, now in zip(model.average.parameters(), model.blocks.parameters(), strict=True):
                average.data.lerp_(now, 0.5)
        elif self.does == "unfreezes" and step == 3:
            model.blocks[1].requires_grad_(True)


class Mortal(Stack):
    """Rank 1 is killed between the two files of its part of step 4's checkpoint, and later in step 6."""

    def __init__(self, does, markers):
        super().__init__(does)
        self.markers = Path(markers)

    def after_step(self, model, step):
        if torch.distributed.get_rank() != 1:
            return
        if step == 4:
            sys.addaudithook(
                lambda event, paths: event == "os.rename" and "4/optimizer" in str(paths[1]) and self.die("a")
            )
        if step == 6 and (self.markers / "a").exists():
            self.die("b")

    def die(self, marker):
        if not (self.markers / marker).exists():
            (self.markers / marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)


class NeverWaiting(Stack):
    """Fails if step 5, in which every parameter is used, makes the host wait for its GPU."""

    def model(self):
        model = super().model()
        for block in model.blocks:
            block.other = None
        return model

    def after_step(self, model, step):
        torch.cuda.set_sync_debug_mode("error" if step == 4 else "default")


class RootOnly(Stack):
    def sharding_blocks(self, model):
        return []


class Averaged(Stack):
    def callbacks(self):
        return [WeightAverage(0.5), Counting()]


class ReadsMoments(Stack, Callback):
    def callbacks(self):
        return [self]

    def on_step_end(self, run):
        orchestrator.log("moment", sum(state["exp_avg"].sum() for state in run.optimizers[0].state.values()))


class Counting(Callback):
    def __init__(self):
        self.state = {"steps": torch.zeros(2), "seen": {(1, "a"): {3}}, "best": float("inf")}

    def on_step_end(self, run):
        self.state["steps"] += 1
        assert self.state["steps"][0] == orchestrator.context().step and self.state["seen"] == {(1, "a"): {3}}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Factored(torch.optim.Optimizer):
    """Of a class that the engine does not know. It needs a whole tensor, and with `is_global` all of them."""

    def __init__(self, params, lr, is_global=False):
        super().__init__(params, {"lr": lr, "is_global": is_global})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            used = [one for one in group["params"] if one.grad is not None]
            for parameter in used:
                norm = sum(one.grad.norm() for one in (used if group["is_global"] else [parameter]))
                average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
                parameter -= group["lr"] * average.lerp_(parameter.grad / (norm + 1e-3), 0.5)


class Listing(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.decayed = list(self.param_groups[0]["params"])


class Wide(Task):
    def __init__(self, width, layers):
        self.width, self.layers = width, layers

    def dataset(self, split):
        return torch.zeros(1, self.width).expand(8192, -1) if split == "train" else None

    def model(self):
        return nn.Sequential(*(nn.Linear(self.width, self.width, bias=False) for _ in range(self.layers)))

    def loss(self, model, batch):
        return Loss(model(batch).sum(), len(batch))

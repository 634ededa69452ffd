"""Contrastive learning, diffusion, distillation, a full-graph GCN and activation checkpointing."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div, normalize
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from orchestrator import GlobalBatchTask, Loss, companion, log
from tests.ports.classifier import CLASSES, FEATURES, SIZES, Classifier, network, points

TIMES = 20
NODES = {"train": slice(0, 14), "validation": slice(14, None)}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(2))
        self.log_scale = nn.Parameter(torch.ones(()))


class Clip(GlobalBatchTask):
    """Matches the two halves of a point."""

    def model(self):
        return Towers()

    def dataset(self, split):
        return TensorDataset(*points(split)[0].chunk(2, 1)) if split in SIZES else None

    def embed(self, model, batch):
        return {"left": normalize(model.left(batch[0])), "right": normalize(model.right(batch[1]))}

    def joint_loss(self, model, embeddings):
        logits = model.log_scale.exp() * embeddings["left"] @ embeddings["right"].T
        pairs = torch.arange(len(logits), device=logits.device)
        log("matched", (logits.argmax(1) == pairs).sum(), count=len(pairs))
        total = cross_entropy(logits, pairs, reduction="sum") + cross_entropy(logits.T, pairs, reduction="sum")
        return Loss(total / 2, len(pairs), embeddings)

    def metrics(self, outputs):
        similarity = outputs["left"] @ outputs["right"].T
        return {"recall": ((similarity > similarity.diag()[:, None]).sum(1) < 5).double().mean()}


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Embedding(TIMES, 8)
        self.first, self.last = nn.Linear(FEATURES, 8), nn.Linear(8, FEATURES)
        self.register_buffer("angles", torch.linspace(0.1, 1.5, TIMES), persistent=False)

    def forward(self, clean, noise, times):
        angles = self.angles[times, None]
        return self.last((self.first(angles.cos() * clean + angles.sin() * noise) + self.time(times)).tanh())


class Diffusion(Classifier):
    def model(self):
        return Denoiser()

    def loss(self, model, batch):
        clean = batch[0]
        noise, times = torch.randn_like(clean), torch.randint(TIMES, (len(clean),), device=clean.device)
        return Loss((model(clean, noise, times) - noise).square().sum(), noise.numel())

    def metrics(self, outputs):
        return {}


def teacher():
    """Its answers would change in training mode."""
    return nn.Sequential(nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, CLASSES))


class Distillation(Classifier):
    def model(self):
        student, self.teacher = network(), companion(teacher())
        return student

    def loss(self, model, batch):
        hard = super().loss(model, batch)
        wanted = (self.teacher(batch[0]) / 2).softmax(1)
        soft = kl_div((hard.outputs["logits"] / 2).log_softmax(1), wanted, reduction="sum")
        return Loss(hard.total + 4 * soft, hard.count, hard.outputs)


def graph():
    """The nodes' features, their labels, and a dense matrix that averages each node's three nearest."""
    x, y = points("train")
    nearest = torch.cdist(x, x).argsort(1)[:, :3]
    return x, y, torch.eye(len(x))[nearest].mean(1)


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.dropout, self.last = nn.Linear(FEATURES, 8), nn.Dropout(0.3), nn.Linear(8, CLASSES)

    def forward(self, x, adjacency):
        return adjacency @ self.last(self.dropout((adjacency @ self.first(x)).relu()))


class FullGraph(Classifier):
    """The only example is the graph. A split says which nodes count."""

    def model(self):
        return GraphNetwork()

    def dataset(self, split):
        x, y, adjacency = graph()
        return [(x, y, adjacency.to_sparse(), torch.arange(len(x))[NODES[split]])] if split in NODES else None

    def collate(self, examples):
        [only] = examples
        return only

    def loss(self, model, batch):
        x, y, adjacency, nodes = batch
        return super().loss(lambda x: model(x, adjacency)[nodes], (x, y[nodes]))


def with_dropout():
    return network().insert(2, nn.Dropout(0.2))


class Recomputed(Classifier):
    def __init__(self, reentrant):
        self.reentrant = reentrant

    def model(self):
        return with_dropout()

    def loss(self, model, batch):
        def forward(x):
            if not model.training:
                return model(x)
            return model[-1](checkpoint(model[1:-1], model[0](x), use_reentrant=self.reentrant))

        return super().loss(forward, batch)

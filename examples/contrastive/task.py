"""CLIP in small: match noisy pictures of four-digit numbers with their captions."""

import math

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import TensorDataset

import orchestrator
from orchestrator import GlobalBatchTask, Loss

DIGITS = 4
FONT = [
    "###  .#.  ###  ###  #.#  ###  ###  ###  ###  ###",
    "#.#  ##.  ..#  ..#  #.#  #..  #..  ..#  #.#  #.#",
    "#.#  .#.  ###  .##  ###  ###  ###  .#.  ###  ###",
    "#.#  .#.  #..  ..#  ..#  ..#  #.#  .#.  #.#  ..#",
    "###  ###  ###  ###  ..#  ###  ###  .#.  ###  ###",
]


def pairs():
    """Each number once, in a random order, as a picture and as a row of tokens."""
    generator = torch.Generator().manual_seed(0)
    glyphs = torch.tensor([[[float(dot == "#") for dot in part] for part in line.split()] for line in FONT])
    captions = torch.randperm(10**DIGITS, generator=generator)[:, None] // 10 ** torch.arange(DIGITS).flip(0) % 10
    pictures = glyphs[:, captions].transpose(0, 1).flatten(2)
    return pictures + 0.25 * torch.randn(pictures.shape, generator=generator), captions


class Towers(nn.Module):
    def __init__(self, width):
        super().__init__()

        def head(inputs):
            return nn.Flatten(), nn.Linear(inputs, 2 * width), nn.GELU(), nn.Linear(2 * width, width)

        self.image = nn.Sequential(*head(5 * 3 * DIGITS))
        self.text = nn.Sequential(nn.Embedding(10, 16), *head(16 * DIGITS))
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))  # the log of 1 / temperature


class Clip(GlobalBatchTask):
    def __init__(self, width=64):
        self.width = width

    def model(self):
        return Towers(self.width)

    def optimizer(self, model, lr):
        towers = {"name": "towers", "params": [*model.image.parameters(), *model.text.parameters()]}
        return [towers, {"name": "temperature", "params": [model.logit_scale], "weight_decay": 0.0}]

    def dataset(self, split):
        rows = {"train": slice(8000), "validation": slice(8000, 9000), "test": slice(9000, None)}[split]
        return TensorDataset(*(column[rows] for column in pairs()))

    def embed(self, model, batch):  # one micro-batch
        pictures, captions = batch
        return {"image": normalize(model.image(pictures)), "text": normalize(model.text(captions))}

    def joint_loss(self, model, embeddings):  # the whole global batch, on any number of workers
        logits = model.logit_scale.exp() * embeddings["image"] @ embeddings["text"].T
        labels = torch.arange(len(logits), device=logits.device)
        total = cross_entropy(logits, labels, reduction="sum") + cross_entropy(logits.T, labels, reduction="sum")
        orchestrator.log("temperature", (-model.logit_scale).exp())
        return Loss(total / 2, len(labels), outputs=embeddings)

    def after_step(self, model, step):
        model.logit_scale.clamp_(max=math.log(100))  # as CLIP does, to keep training stable

    def metrics(self, outputs):
        """How often a picture's own caption comes first, or among the first five, of all in the split."""
        nearest = (outputs["image"] @ outputs["text"].T).topk(5).indices
        is_own = nearest == torch.arange(len(nearest))[:, None]
        return {f"recall_at_{k}": is_own[:, :k].any(1).double().mean() for k in (1, 5)}

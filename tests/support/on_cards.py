"""Tasks that tell or need something that only a GPU shows."""

import os
import random
import signal
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import dropout, mse_loss
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task
from tests.support.toys import Sentences, rank


class Bulky(Sentences):
    """Each example holds this part of the GPU's memory."""

    def __init__(self, parts=12, **options):
        super().__init__(**options)
        self.parts = parts

    def loss(self, model, batch):
        device = batch[0].device
        share = torch.cuda.get_device_properties(device).total_memory // self.parts
        _held = torch.empty(len(batch[0]) * share, dtype=torch.uint8, device=device)
        return super().loss(model, batch)


class Observed(Sentences):
    """Notes the cards on which each rank has a context, and the type in which it computes."""

    def __init__(self, folder, **options):
        super().__init__(**options)
        self.folder = Path(folder)

    def loss(self, model, batch):
        cards = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
        uuids = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in cards]
        (self.folder / f"contexts{rank()}").write_text(",".join(uuids))
        (self.folder / f"dtype{rank()}").write_text(str(model(batch[0]).dtype))
        return super().loss(model, batch)

    def predict(self, model, batch):
        return model(batch[0])[:, 0].argmax(-1)


class Stopped(Sentences):
    """Asks to be stopped after its third step."""

    def after_step(self, model, step):
        if step == 3:
            os.kill(os.getpid(), signal.SIGINT)


class Noisy(Sentences):
    """Draws random numbers where no layer's settings show it."""

    def collate(self, examples):
        random.shuffle(examples)
        return super().collate(examples)

    def loss(self, model, batch):
        return super().loss(lambda inputs: dropout(model(inputs), 0.1), batch)


class RunningMean(nn.Linear):
    """Keeps a tensor as extra state."""

    mean = None

    def forward(self, inputs):
        if self.training:
            self.mean = inputs.mean(0) if self.mean is None else (self.mean + inputs.mean(0)) / 2
        return super().forward(inputs if self.mean is None else inputs - self.mean)

    def get_extra_state(self):
        return {"mean": self.mean}

    def set_extra_state(self, state):
        self.mean = state["mean"]


class GroupMomentum(torch.optim.SGD):
    """Keeps a tensor for the whole group."""

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        first = group["params"][0]
        first.grad = group.setdefault("average", torch.zeros_like(first)).lerp_(first.grad, 0.5).clone()
        super().step()


class OnTheCard(Task):
    """Draws its data and its weights on the GPU, and keeps state there that torch does not move back."""

    def model(self):
        return RunningMean(4, 1, device="cuda")

    def dataset(self, split):
        inputs = torch.randn(16, 4, device="cuda")
        return TensorDataset(inputs, inputs.sum(1, keepdim=True))

    def optimizer(self, model, lr):
        return GroupMomentum(model.parameters(), lr)

    def loss(self, model, batch):
        return Loss(mse_loss(model(batch[0]), batch[1], reduction="sum"), len(batch[0]))


class Forgetful(Sentences):
    """Leaves a tensor on the host, and keeps a log of its training batches."""

    def __init__(self, log, forgets):
        super().__init__()
        self.log, self.offsets = Path(log), torch.zeros(11) if forgets else 0

    def loss(self, model, batch):
        with self.log.open("a") as log:
            log.write("x")
        return super().loss(lambda inputs: model(inputs) + self.offsets, batch)


class Wide(Task):
    """Three dropouts around a layer that is larger than DDP's first bucket."""

    def model(self):
        drop, linear = nn.Dropout, nn.Linear
        return nn.Sequential(linear(4, 512), drop(), linear(512, 512), drop(), linear(512, 512), drop(), linear(512, 1))

    def dataset(self, split):
        inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
        return TensorDataset(inputs, inputs.sum(1, keepdim=True)) if split == "train" else None

    def loss(self, model, batch):
        return Loss(mse_loss(model(batch[0]), batch[1], reduction="sum"), len(batch[0]))


class NotesItsGraphs(Wide):
    """Writes down how many dropouts each compiled graph has."""

    def __init__(self, file):
        def backend(graph, inputs):
            if rank() == 0:
                with Path(file).open("a") as notes:
                    print(sum("dropout" in str(node.target) for node in graph.graph.nodes), file=notes)
            return graph

        torch.compiler.reset()
        torch.compiler.set_stance(force_backend=backend)


class OwnTransformer(Sentences):
    """A user's own task around a pretrained model."""

    def __init__(self, folder):
        super().__init__(validation=5)
        self.folder = folder

    def model(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.folder)

    def loss(self, model, batch):
        return super().loss(lambda inputs: model(inputs).logits, batch)

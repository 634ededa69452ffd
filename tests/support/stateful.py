"""Models with state of every kind that plain PyTorch saves, and a task that trains one of them."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task


class Counting(nn.Linear):
    """Its output depends on how many steps it has taken, which is no tensor."""

    def __init__(self):
        super().__init__(4, 4)
        self.notes = {"unit": "metres", "steps": 0, "history": []}

    def forward(self, x):
        return super().forward(x) / (1 + self.notes["steps"])

    def stepped(self):
        self.notes["steps"] += 1
        self.notes["history"].append(self.bias.detach().clone())

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) @ self.weight)


class Remembering(nn.Linear):
    """Its buffers start unset, grow, and come to be one tensor."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("first", None)
        self.register_buffer("bank", torch.zeros(0))
        self.register_buffer("newest", torch.zeros(4))
        self.register_buffer("kept", torch.zeros(4))

    def forward(self, x):
        return super().forward(x) + self.bank.sum() / 100 + self.kept

    def stepped(self):
        self.newest = self.kept = self.bias.detach().clone()
        self.first = self.newest.clone() if self.first is None else self.first
        self.bank = torch.cat([self.bank, self.newest])


class Versioned(nn.Linear):
    """Its first version kept the weight transposed."""

    _version = 2

    def __init__(self):
        super().__init__(4, 4)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


MODELS = {
    "extra state": Counting,
    "complex": Spectral,
    "buffers": Remembering,
    "versioned": Versioned,
    "parametrized": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(4, 4)),
}
INPUTS = torch.linspace(-1, 2, 32, dtype=torch.float64).view(8, 4).sin()


class Stateful(Task):
    def __init__(self, kind):
        self.kind = kind

    def model(self):
        return MODELS[self.kind]()

    def dataset(self, split):
        return TensorDataset(INPUTS) if split == "train" else None

    def loss(self, model, batch):
        return Loss((model(batch[0]) - batch[0]).square().sum(), len(batch[0]))

    def after_step(self, model, step):
        if hasattr(model, "stepped"):
            model.stepped()

"""Tasks that run out of memory, or meet bad numbers."""

import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from tests.support.toys import Points, Sentences, points, rank


class Cramped(Sentences):
    """A batch of more than `room` examples asks torch for more memory than there is, from step `cramped_from` on.

    It first waits for the file `awaited`, which may be that of a checkpoint that is still being written.
    """

    def __init__(self, room, evaluation_room=None, cramped_from=1, on_rank=0, awaited=None, **options):
        super().__init__(**options)
        self.awaited = awaited
        self.rooms, self.cramped_from, self.on_rank = (
            {True: room, False: evaluation_room or room},
            cramped_from,
            on_rank,
        )

    def model(self):
        model = super().model()
        model.register_buffer("steps", torch.zeros(()))
        return model

    def after_step(self, model, step):
        model.steps.fill_(step)

    def loss(self, model, batch):
        is_cramped = rank() == self.on_rank and model.steps + 1 >= self.cramped_from
        if is_cramped and len(batch[0]) > self.rooms[model.training]:
            while self.awaited and not Path(self.awaited).exists():
                time.sleep(0.05)
            torch.empty(2**60, dtype=torch.uint8)
        return super().loss(model, batch)


class Spoilt(Points):
    """These training examples have an input that is not a number."""

    def __init__(self, spoilt, **options):
        super().__init__(**options)
        self.spoilt = spoilt

    def dataset(self, split):
        if split != "train":
            return super().dataset(split)
        inputs, targets = points(self.sizes[split], seed=len(split))
        inputs[self.spoilt, 1] = torch.nan
        return TensorDataset(inputs, targets)

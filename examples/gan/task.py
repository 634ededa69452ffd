"""A GAN that draws rings. Its discriminator and its generator take turns in each step."""

import torch
from torch import nn
from torch.nn.functional import softplus

import orchestrator
from orchestrator import Loss, Task, WeightAverage

SIDE = 12


def rings(count, seed):
    """Made-up pictures, from 0 to 1, each of one ring with a random centre and radius."""
    y, x, radius = torch.rand(3, count, 1, 1, 1, generator=torch.Generator().manual_seed(seed))
    pixels = torch.arange(SIDE)
    distance = torch.hypot(pixels[:, None] - (4 + 3 * y), pixels - (4 + 3 * x))
    return torch.exp(-((distance - (2 + 2 * radius)) ** 2))


class Gan(nn.Module):
    def __init__(self, latent, width):
        super().__init__()

        def mlp(inputs, outputs):
            hidden = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
            return *hidden, nn.Linear(width, outputs)

        self.generator = nn.Sequential(*mlp(latent, SIDE**2), nn.Sigmoid(), nn.Unflatten(1, (1, SIDE, SIDE)))
        self.discriminator = nn.Sequential(nn.Flatten(), *mlp(SIDE**2, 1))


class Rings(Task):
    def __init__(self, latent=8, width=96, penalty=0.1, decay=0.99):
        self.latent, self.width, self.penalty, self.decay = latent, width, penalty, decay

    def model(self):
        return Gan(self.latent, self.width)

    def optimizer(self, model, lr):  # a dict names the phases, in their order
        return {
            "d": torch.optim.Adam(model.discriminator.parameters(), lr, betas=(0.5, 0.99)),
            "g": torch.optim.Adam(model.generator.parameters(), lr, betas=(0.5, 0.99)),
        }

    def callbacks(self):
        return [WeightAverage(self.decay)]  # a generator circles round its goal, and its average lies nearer

    def dataset(self, split):
        return {"train": rings(4096, seed=1), "validation": rings(512, seed=2)}.get(split)

    def loss(self, model, real):
        phase = orchestrator.context().phase
        # The noise is new in each training pass, and the same in each evaluation.
        fake = model.generator(torch.randn(len(real), self.latent, dtype=real.dtype, device=real.device))
        if phase == "d":
            real = real.detach().requires_grad_()
            on_real, on_fake = model.discriminator(real), model.discriminator(fake.detach())
            # The R1 penalty keeps the discriminator smooth. Without it, the generator often draws only a few rings.
            (slopes,) = torch.autograd.grad(on_real.sum(), real, create_graph=True)
            total = softplus(-on_real).sum() + softplus(on_fake).sum() + self.penalty * slopes.square().sum()
            return Loss(total, len(real))
        if phase is None:  # an evaluation
            orchestrator.log("samples", fake)
            orchestrator.log("real", real)
        return Loss(softplus(-model.discriminator(fake)).sum(), len(real), {"real": real, "fake": fake})

    def metrics(self, outputs):
        """A GAN's losses say little, so measure how far each picture is from the nearest one of the other kind."""
        distances = torch.cdist(outputs["fake"].flatten(1), outputs["real"].flatten(1))
        return {
            "fake_to_real": distances.amin(1).mean(),  # low if the samples look real
            "real_to_fake": distances.amin(0).mean(),  # low if they also cover the data
        }

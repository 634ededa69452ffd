"""An interatomic potential: energy per structure and force per atom, the forces being the energy's gradient."""

import torch
from torch import nn

from orchestrator import Loss, Task

CUTOFF = 3.0


def neighbours(positions):
    """Each pair of atoms within the cut-off, once."""
    return (torch.cdist(positions, positions) < CUTOFF).triu(1).nonzero()


def cluster(generator):
    """From 2 to 12 atoms near the sites of a grid, labelled by a Morse potential."""
    size = int(torch.randint(2, 13, (), generator=generator))
    sites = torch.cartesian_prod(*[torch.arange(3.0, dtype=torch.float64)] * 3)
    sites = sites[torch.randperm(len(sites), generator=generator)[:size]]
    positions = (sites + 0.05 * torch.randn(size, 3, generator=generator)).requires_grad_()
    with torch.enable_grad():
        decay = torch.exp(-2.5 * (torch.pdist(positions) - 1))
        energy = (decay**2 - 2 * decay).sum()
        (gradient,) = torch.autograd.grad(energy, positions)
    positions = positions.detach()
    return {"positions": positions, "pairs": neighbours(positions), "energy": energy.detach(), "forces": -gradient}


class Potential(nn.Module):
    """Each atom sums smooth features of its neighbours' distances, and a network turns those into its energy."""

    def __init__(self, features, width):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.6, CUTOFF, features))
        self.energy = nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, positions, pairs, structure, structures):
        """Return each structure's energy, and the force on each atom."""
        with torch.enable_grad():  # evaluation runs without gradients, and forces need them
            positions = positions.detach().requires_grad_()
            distances = (positions[pairs[:, 0]] - positions[pairs[:, 1]]).norm(dim=1, keepdim=True)
            features = torch.exp(-(((distances - self.centres) / 0.2) ** 2)) * (1 - (distances / CUTOFF) ** 2) ** 2
            around = features.new_zeros(len(positions), len(self.centres))
            around = around.index_add(0, pairs[:, 0], features).index_add(0, pairs[:, 1], features)
            per_atom = self.energy(around)[:, 0]
            energies = per_atom.new_zeros(structures).index_add(0, structure, per_atom)
            (gradient,) = torch.autograd.grad(energies.sum(), positions, create_graph=self.training)
        return energies, -gradient


class Clusters(Task):
    def __init__(self, size=1000, features=16, width=32, force_weight=10.0):
        self.size, self.features, self.width, self.force_weight = size, features, width, force_weight

    def model(self):
        return Potential(self.features, self.width)

    def dataset(self, split):
        if split == "test":
            return None
        generator = torch.Generator().manual_seed(1 if split == "train" else 2)
        return [cluster(generator) for _ in range(self.size if split == "train" else self.size // 5)]

    def collate(self, examples):
        """One long list of atoms, with no padding."""
        sizes = torch.tensor([len(example["positions"]) for example in examples])
        starts = sizes.cumsum(0) - sizes
        return {
            "positions": torch.cat([example["positions"] for example in examples]),
            "pairs": torch.cat([example["pairs"] + start for example, start in zip(examples, starts, strict=True)]),
            "structure": torch.repeat_interleave(sizes),
            "sizes": sizes.tolist(),
            "energy": torch.stack([example["energy"] for example in examples]),
            "forces": torch.cat([example["forces"] for example in examples]),
        }

    def counts(self, batch):
        return {"energy": len(batch["energy"]), "forces": len(batch["forces"])}

    def loss(self, model, batch):
        energies, forces = model(batch["positions"], batch["pairs"], batch["structure"], len(batch["sizes"]))
        energy_errors, force_errors = energies - batch["energy"], forces - batch["forces"]
        return {
            "energy": Loss(energy_errors.square().sum(), len(energies), {"energy": energy_errors}),
            "forces": Loss(self.force_weight * force_errors.square().sum(), len(forces), {"forces": force_errors}),
        }

    def metrics(self, outputs):
        return {f"{name}_mae": errors.abs().mean() for name, errors in outputs.items()}

    def predict(self, model, batch):
        energies, forces = model(batch["positions"], batch["pairs"], batch["structure"], len(batch["sizes"]))
        return {"energy": energies, "forces": forces.split(batch["sizes"])}

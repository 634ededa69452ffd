"""The rows of the one table, and the machine that they were measured on."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

import numpy as np
import psutil

from orchestrator.machine import processor_name

HEADER = "| what | ours | theirs | ratio | quartiles | target | verdict |\n" + "| --- " * 7 + "|"


@dataclass(frozen=True)
class Ratio:
    what: str
    ours: list[float]
    theirs: list[float]
    """Both have one figure for each round."""
    form: str
    at_least: float | None = None
    at_most: float | None = None
    raw: dict[str, list[float]] | None = None
    """What the figures were worked out from, unless they were measured directly."""

    def __str__(self):
        low, median, high = np.percentile(np.divide(self.ours, self.theirs), [25, 50, 75])
        target, is_met = "", None
        if self.at_least:
            target, is_met = f"≥ {self.at_least}", median >= self.at_least
        if self.at_most:
            target, is_met = f"≤ {self.at_most}", median <= self.at_most
        ours, theirs = (self.form.format(np.median(figures)) for figures in (self.ours, self.theirs))
        spread = f"{low:.2f} to {high:.2f}" if len(self.ours) > 1 else "one round"
        return _line(self.what, ours, theirs, f"{median:.3f}", spread, target, is_met=is_met)


@dataclass(frozen=True)
class Imports:
    what: str
    seconds: list[float]
    imported: list[str]

    def __str__(self):
        found = f"{np.median(self.seconds):.2f} s, imports {' and '.join(self.imported) or 'neither'}"
        return _line(self.what, found, "", "", "", "no torch or Ray", is_met=not self.imported)


def _line(*cells, is_met):
    return f"| {' | '.join(cells)} | {'' if is_met is None else 'met' if is_met else 'missed'} |"


def machine(device):
    hardware = [
        f"{len(os.sched_getaffinity(0))} cores of {processor_name()}",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    ]
    if device == "cuda":
        import torch

        hardware.append(f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}")
    versions = [f"Python {platform.python_version()}"]
    for package in ("torch", "ray", "accelerate", "lightning", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{', '.join(hardware)}. {', '.join(versions)}."

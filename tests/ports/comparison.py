"""Running a recipe on real ranks, and comparing what it leaves with a plain loop's `History`."""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch

from orchestrator.events import Warned
from tests.ports.loop import BATCH, EVALUATE_EVERY, LR, MICRO_BATCH, STEPS
from tests.support.plain import largest_difference
from tests.support.ranks import Ranks
from tests.support.reproducible import bits
from tests.support.runs import job_for, last_weights, rows, toy, weights

TOLERANCE = 1e-10

# A route is the workers of each part of a run, and the step after which that part is stopped.
ROUTES = [[(3, None)], [(1, 3), (2, None)]]
REPRODUCIBLE_ROUTES = [[(1, None)], [(2, 5), (3, None)]]


@dataclass
class Comparison:
    """Takes a task as file.py:Class, and sections of a config that replace the defaults."""

    ranks: Ranks
    folder: Path
    warning: str | None = None
    """A pattern for the only warning that the runs may give."""
    _numbers: itertools.count = field(default_factory=itertools.count)

    def check(self, task, expected, **sections):
        """Assert the plain loop's result in float64, and equal bits in float32."""
        for route in ROUTES:
            self.check_route(route, task, expected, **sections)
        self.check_bits(REPRODUCIBLE_ROUTES, task, **sections)

    def check_route(self, route, task, expected, **sections):
        config = self.config(task, **sections)
        self.run(config, route)
        found = differences(config, expected)
        assert not {name: gap for name, gap in found.items() if not gap < TOLERANCE}, route

    def check_bits(self, routes, task, **sections):
        sections["training"] = sections.get("training", {}) | {"reproducible": True, "precision": "float32"}
        first, *others = (bits(self.run(self.config(task, **sections), route)) for route in routes)
        assert all(other == first for other in others)

    def config(self, task, options=None, freezing=None, **sections):
        defaults = {
            "training": {"duration": f"{STEPS} steps", "global_batch_size": BATCH, "micro_batch_size": MICRO_BATCH},
            "optimizer": {"lr": LR, "options": {"momentum": 0.9}},
            "evaluation": {"every": f"{EVALUATE_EVERY} steps"},
        }
        merged = {name: settings | sections.get(name, {}) for name, settings in defaults.items()}
        config = toy(task, self.folder / str(next(self._numbers)), options, **merged)
        config["task"] |= {"name": str(Path(__file__).parent / task)} | (freezing or {})
        return config

    def run(self, config, route):
        done = 0
        for workers, stop in route:
            job = job_for(config, workers)
            done = self.ranks.run(job, stop_after=stop and stop - done).steps
            assert done == (stop or STEPS)
            warnings = job.plan.warnings + [event.text for event in self.ranks.events if isinstance(event, Warned)]
            assert [text for text in warnings if not (self.warning and re.search(self.warning, text))] == []
        return config


def differences(config, expected):
    """The largest difference in each logged column, in the last weights, and in those that the run has kept."""
    output, found = config["output"], {}
    logged = rows(output)
    for name, wanted in expected.columns.items():
        column = {row["step"]: row[name] for row in logged if name in row}
        assert column.keys() == wanted.keys(), (name, logged[-2:])
        found[name] = torch.tensor([column[step] - wanted[step] for step in wanted], dtype=float).abs().max().item()
    losses = expected.columns["val_loss"]
    kept = STEPS if config["evaluation"].get("keep") == "last" else min(losses, key=losses.get)
    return found | {
        "last weights": largest_difference(last_weights(output), expected.weights[STEPS]),
        "kept weights": largest_difference(weights(output), expected.weights[kept]),
    }

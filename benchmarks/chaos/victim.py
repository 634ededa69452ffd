"""A run on the command line, and what its output says of it."""

import re
from pathlib import Path

from tests.support.command import Command, wait_until
from tests.support.runs import written

SAVE_EVERY = 10


def config_for(folder, output, steps, sharding, workers=3):
    exact = {"precision": "float64"} if sharding == "full" else {"reproducible": True}
    return {
        "task": {
            "name": f"{Path(__file__).with_name('task.py')}:Paced",
            "options": {"slow_while": f"{folder}/slow", "steps": steps},
        },
        "training": {
            "duration": f"{steps} steps",
            "global_batch_size": 12,
            "micro_batch_size": 2,
            "sharding": sharding,
            **exact,
            "log_every": "1 step",
        },
        "optimizer": {"lr": 0.003, "warmup": "20 steps", "schedule": "cosine"},
        "evaluation": {"every": "50 steps"},
        "checkpoints": {"every": f"{SAVE_EVERY} steps"},
        "resources": {"workers": workers, "gpus": "none", "max_failures": 100, "hang_timeout": "15 seconds"},
        "output": str(output),
    }


class Victim:
    def __init__(self, folder, config, hosts=None):
        self.folder, self.output, self.hosts = folder, Path(config["output"]), hosts
        self._config = written(config, folder / "config.yaml")
        self.commands = []
        self.start()

    def start(self):
        """Always the same command."""
        cluster = [f"resources.address={self.hosts.address}"] if self.hosts else []
        environment = self.hosts.environment if self.hosts else None
        self.command = Command(self.folder, "run", self._config, *cluster, "--verbose", environment=environment)
        self.commands.append(self.command)

    @property
    def said(self):
        return "".join(command.stdout for command in self.commands)

    @property
    def groups(self):
        """What was said from each start of the workers on."""
        return self.said.split("Training on ")[1:]

    @property
    def workers(self):
        """Each rank's host and process."""
        return [(host, int(pid)) for host, pid in re.findall(r"rank \d+: host (\S+), process (\d+)", self.groups[-1])]

    @property
    def steps(self):
        """Those that the newest workers have taken."""
        return _steps_in(self.groups[-1])

    @property
    def steps_repeated(self):
        """By the newest workers, of those that were reported before."""
        return max(max(_steps_in("".join(self.groups[:-1]))) - self.steps[0] + 1, 0)

    @property
    def checkpoints(self):
        """The whole ones, oldest first."""
        return sorted(manifest.parent for manifest in self.output.glob("checkpoints/step-*/manifest.json"))

    def wait_for_new_workers(self, known_groups, count=None):
        self.command.wait_until(
            lambda: len(self.groups) > known_groups and self.steps and count in (None, len(self.workers))
        )

    def wait_until_all_have_gone(self):
        wait_until(lambda: not any(command.processes() for command in self.commands), seconds=30)


def _steps_in(text):
    return [int(step.replace(",", "")) for step in re.findall(r"step +([\d,]+)/.* lr ", text)]

"""Toy tasks that do ordinary things with processes, signals and time."""

import asyncio
import multiprocessing
import signal
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task

FORK = multiprocessing.get_context("fork")


def end_children():
    """Raise unless children end as they do in a plain script."""
    child = FORK.Process(target=time.sleep, args=[20])
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM
    with FORK.Pool(2) as pool:
        assert pool.apply(end_program) == -signal.SIGTERM


def end_program():
    with subprocess.Popen(["sleep", "20"]) as program:
        program.terminate()
    return program.returncode


class Parent(Task):
    """Does each of `habits` in the hook `during`, except on the driver of a run on Ray."""

    def __init__(self, habits=(), during="metrics", gate=None):
        self.habits, self.during, self.gate, self.executor = habits, during, gate, None

    def model(self):
        self.act("model")
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        self.act("dataset")
        return None if split == "test" else TensorDataset(torch.linspace(0, 1, 16)[:, None])

    def loss(self, model, batch):
        self.act("loss")
        return Loss(model(batch[0]).square().sum(), len(batch[0]), {"predicted": model(batch[0])})

    def after_step(self, model, step):
        self.act("after_step")

    def metrics(self, outputs):
        self.act("metrics")
        return {}

    def predict(self, model, batch):
        self.act("predict")
        return model(batch[0])

    def act(self, hook):
        for habit in self.habits if hook == self.during else ():
            getattr(self, habit)()

    def fork(self):
        end_children()

    def wait(self):
        deadline = time.monotonic() + 120
        while not Path(self.gate).exists():
            assert time.monotonic() < deadline, "no one opened the gate"
            time.sleep(0.05)

    def use_executor(self):
        self.executor = self.executor or ProcessPoolExecutor(1, FORK)
        self.executor.submit(time.sleep, 0.02).result()

    def chatter(self):
        print("größe ✓", flush=True)

    def use_event_loop(self):
        asyncio.get_event_loop().run_until_complete(asyncio.sleep(0))

    def set_alarm(self):
        signal.signal(signal.SIGALRM, print)

    def allocate(self):
        torch.empty(2**60, dtype=torch.uint8)

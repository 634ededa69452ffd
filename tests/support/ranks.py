"""Real processes joined by real gloo, kept between tests, so that a run on three ranks takes milliseconds."""

import multiprocessing
import os
import socket
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from orchestrator.engine.distributed import World
from orchestrator.engine.entry import default_callbacks, train
from orchestrator.events import Note, Warned
from orchestrator.launch.worker_setup import load_job_task
from tests.support.runs import job_for


class NeverWaits(World):
    """Takes the GPU's path, which decides on the device and reads each result a step late."""

    may_wait = False


@dataclass
class Driver:
    """Asks to stop during its `stop_after`-th step."""

    stop_after: int | None = None
    events: list = field(default_factory=list)
    steps: int = 0

    def report(self, event):
        self.events.append(event)

    def stop_requested(self):
        self.steps += 1
        return self.stop_after is not None and self.steps >= self.stop_after


def _serve(rank, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    while True:
        job, store, stop_after, world_class = pipe.recv()
        size, driver = job.plan.workers, Driver(stop_after if rank == 0 else None)
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), size, rank)
        try:
            world = world_class(rank, size, torch.device("cuda:0" if job.plan.device == "cuda" else "cpu"))
            answer = train(
                load_job_task(job),
                job.config,
                job.plan,
                world,
                driver,
                default_callbacks(job.output),
            )
        except Exception as error:
            answer = error.with_traceback(None)
        dist.destroy_process_group()
        pipe.send((answer, driver.events))


class Ranks:
    def __init__(self, size):
        context = multiprocessing.get_context("spawn")
        self._pipes, ends = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self._processes = [context.Process(target=_serve, args=pair) for pair in enumerate(ends)]
        for process in self._processes:
            process.start()  # not as a daemon, which could start no loader processes
        self.events = []
        """What rank 0 reported in the last run."""

    def train(self, config, workers, stop_after=None, as_on_a_gpu=False):
        """Return the result, having checked that every rank came to the same one."""
        return self.run(job_for(config, workers), stop_after, as_on_a_gpu)

    def run(self, job, stop_after=None, as_on_a_gpu=False):
        workers = job.plan.workers
        with tempfile.TemporaryDirectory() as folder:
            for pipe in self._pipes[:workers]:
                pipe.send((job, f"{folder}/store", stop_after, NeverWaits if as_on_a_gpu else World))
            answers, events = zip(*(pipe.recv() for pipe in self._pipes[:workers]), strict=True)
        self.events = events[0]
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        assert len({repr((one.status, one.steps, one.best, one.final, one.test)) for one in answers}) == 1
        return answers[0]

    @property
    def notes(self):
        return " ".join(event.text for event in self.events if isinstance(event, Note))

    @property
    def warnings(self):
        return " ".join(event.text for event in self.events if isinstance(event, Warned))

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()

"""Real processes joined by real gloo or NCCL, kept between tests, so that a run on three ranks takes milliseconds."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import traceback
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from orchestrator.engine.distributed import World
from orchestrator.engine.entry import default_callbacks, train
from orchestrator.events import Note, Warned
from orchestrator.launch.failures import is_lost_peer
from orchestrator.launch.worker_setup import load_job_task
from tests.support.garbage import collect_and_freeze, collect_seldom
from tests.support.planting import planted
from tests.support.runs import job_for


class NeverWaits(World):
    """Takes the GPU's path, which decides on the device and reads each result a step late."""

    may_wait = False


class TwoOnEachHost(World):
    @property
    def worker(self):
        return replace(super().worker, host=f"host {self.rank // 2}")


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


def _device_and_backend(kind, rank, size):
    """NCCL needs a card for each rank. With fewer, the ranks share the first, and gloo joins them."""
    if kind == "cpu":
        return torch.device("cpu"), "gloo"
    has_own = torch.cuda.device_count() >= size
    torch.cuda.set_device(device := torch.device("cuda", rank if has_own else 0))
    return device, "nccl" if has_own else "gloo"


@contextmanager
def _starting_batch_threads():
    """Where ranks outnumber cores, gloo's polling thread would pre-empt the holder of its lock, and then spin."""
    with suppress(OSError):  # some sandboxes have only the usual policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    yield
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _serve(rank, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    collect_seldom()
    while True:
        job, store, stop_after, world_class, fault, variables = pipe.recv()
        os.environ.update(variables)
        size, driver = job.plan.workers, Driver(stop_after if rank == 0 else None)
        device, backend = _device_and_backend(job.plan.device, rank, size)
        with _starting_batch_threads():
            dist.init_process_group(backend, f"file://{store}", timedelta(seconds=60), size, rank)
        try:
            with planted(*fault) if fault else nullcontext():
                world = world_class(rank, size, device)
                answer = train(load_job_task(job), job.config, job.plan, world, driver, default_callbacks(job.output))
        except Exception as error:
            error.add_note(traceback.format_exc(-8))
            answer = pickle.loads(pickle.dumps(error))  # which holds no frame, and so no model
        # Were DDP's reducer the last to let go of the group, it would wait for gloo's threads while it holds the GIL,
        # which they may need to free a tensor. Python's own reference gives the GIL up.
        group = dist.group.WORLD
        dist.destroy_process_group()
        collect_and_freeze()  # FSDP's group closes its sockets only with the model
        del group
        pipe.send((answer, driver.events))


class Ranks:
    def __init__(self, size):
        self._pipes, self._processes = [], []
        self._grow_to(size)
        self.events = []
        """What rank 0 reported in the last run."""
        self.fault = None
        """The arguments of `planted`, for each rank."""
        self.world = World

    def _grow_to(self, size):
        context = multiprocessing.get_context("spawn")
        for rank in range(len(self._pipes), size):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(rank, theirs)))
            self._processes[-1].start()  # not as a daemon, which could start no loader processes

    def train(self, config, workers, stop_after=None, as_on_a_gpu=False):
        """Return the result, having checked that every rank came to the same one."""
        return self.run(job_for(config, workers), stop_after, as_on_a_gpu)

    def train_in_parts(self, config, *workers, steps=2, **options):
        """Take so many steps on each number of workers, and the rest on the last."""
        for count in workers[:-1]:
            assert self.train(config, count, stop_after=steps, **options).status == "interrupted"
        return self.train(config, workers[-1], **options)

    def run(self, job, stop_after=None, as_on_a_gpu=False):
        self._grow_to(workers := job.plan.workers)
        of_s3 = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        with tempfile.TemporaryDirectory() as folder:
            for pipe in self._pipes[:workers]:
                pipe.send(
                    (job, f"{folder}/store", stop_after, NeverWaits if as_on_a_gpu else self.world, self.fault, of_s3)
                )
            answers, events = zip(*(pipe.recv() for pipe in self._pipes[:workers]), strict=True)
        self.events = events[0]
        if errors := [answer for answer in answers if isinstance(answer, Exception)]:
            raise min(errors, key=is_lost_peer)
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

"""What each of Ray Train's workers runs: it joins the process group, trains, and reports through a mailbox actor."""

import asyncio
import io
import os
import queue
import secrets
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from orchestrator import compat
from orchestrator.engine.distributed import Heartbeat, World
from orchestrator.engine.entry import OutOfMemory, default_callbacks, train
from orchestrator.errors import InputError
from orchestrator.events import Printed, Started
from orchestrator.launch.failures import describe_failure, from_the_tasks_code, is_lost_loader, is_lost_peer
from orchestrator.launch.job import Job
from orchestrator.launch.ray_backend.watchdog import HeartbeatReport
from orchestrator.launch.worker_setup import load_job_task, set_up_process
from orchestrator.planning.devices import installed_gpus, named_gpu
from orchestrator.store.records import Plan

_TIMEOUT = timedelta(hours=1)  # the other ranks wait in a collective while rank 0 saves; NCCL would allow 10 minutes
_MAX_FRAMES = 20
_POST_SECONDS = 1.0
_REPORTS_IN_A_TIMEOUT = 5


@dataclass(frozen=True)
class Arrived:
    """A worker's first message."""

    rank: int
    host: str
    node: str
    actor: Any
    placement_group: Any


@dataclass(frozen=True)
class RanOutOfMemory:
    """A worker's last message, where smaller batches can be tried."""

    rank: int
    plan: Plan


@dataclass(frozen=True)
class Finished:
    rank: int


class Mailbox:
    """The actor through which events leave one group of workers, and a stop request reaches it.

    `ray.train.report` would make all ranks wait for each other and for Ray's controller at every call.
    """

    def __init__(self) -> None:
        self._messages: list[object] = []
        self._has_mail, self._stop = asyncio.Event(), asyncio.Event()

    async def post(self, messages: list[object]) -> None:
        self._messages += messages
        self._has_mail.set()

    async def take(self) -> list[object]:
        await self._has_mail.wait()
        self._has_mail.clear()
        messages, self._messages = self._messages, []
        return messages

    async def request_stop(self) -> None:
        self._stop.set()

    async def wait_for_stop(self) -> None:
        await self._stop.wait()


def join_world(device_kind: str, heartbeat: Heartbeat) -> World:
    """Claim this worker's device and join torch's process group: NCCL on GPUs, gloo on CPUs."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    device, device_name = claim_device(device_kind)
    node_address = ray.util.get_node_ip_address()
    # Left alone, gloo listens where the host's name points, which on Debian no other host can reach.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == node_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    store = _serve_store(node_address, size) if rank == 0 else None
    # The store takes no token. Its keys get a secret prefix, so that a stranger cannot simply sign in as a rank.
    address, port, secret = broadcast_from_rank_zero((node_address, store.port, secrets.token_hex()) if store else None)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend,
        store=PrefixStore(secret, store or TCPStore(address, port, size)),
        rank=rank,
        world_size=size,
        timeout=_TIMEOUT,
        device_id=device if backend == "nccl" else None,
    )
    as_under_torchrun = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": context.get_local_rank() if device.index is None else device.index,
        "LOCAL_WORLD_SIZE": context.get_local_world_size(),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in as_under_torchrun.items()})
    return World(rank, size, device, device_name, f"{backend}, master address {address}, port {port}", heartbeat)


def _serve_store(address: str, size: int) -> TCPStore:
    # Given a socket, torch's store listens on that one address, and on a port that no one else can take.
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(address, port, size, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def claim_device(kind: str) -> tuple[torch.device, str]:
    """Make this worker's GPU the current device before anything can open a context on another."""
    assigned = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not assigned:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return torch.device("cpu"), "CPU"
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    visible = os.environ["CUDA_VISIBLE_DEVICES"]
    device = torch.device("cuda", visible.split(",").index(assigned[0]))
    gpu = named_gpu(assigned[0], installed_gpus()) or f"GPU {assigned[0]}"
    name = f"{gpu}, which is {device} under CUDA_VISIBLE_DEVICES={visible}"
    if kind == "cpu":  # Ray's logical GPUs, with no card behind them
        return torch.device("cpu"), name
    if not torch.cuda.is_available():
        raise InputError(
            f"resources.gpus: torch {torch.__version__} on {socket.gethostname()} cannot use {gpu}. Install a "
            "CUDA build that suits the driver, or set this to none.",
            key="resources.gpus",
        )
    torch.cuda.set_device(device)
    return device, name


@contextmanager
def printing_as_events(report: Callable[[Printed], None]) -> Iterator[None]:
    sinks = [_Lines(report, descriptor) for descriptor in (1, 2)]
    out, err = (io.TextIOWrapper(sink, "utf-8", "replace", write_through=True) for sink in sinks)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        for sink in sinks:
            sink.finish_line()


class _Lines(io.RawIOBase):
    """Reports each line written. Of one that redraws itself, as a progress bar does, only the last state counts."""

    name = "<rank 0>"

    def __init__(self, report: Callable[[Printed], None], descriptor: int) -> None:
        self._report, self._descriptor, self._unfinished = report, descriptor, b""

    def write(self, data: Any) -> int:
        *lines, unfinished = (self._unfinished + bytes(data)).split(b"\n")
        self._unfinished = unfinished[max(unfinished.rstrip(b"\r").rfind(b"\r"), 0) :]
        for line in lines:
            self._report(Printed(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")))
        return len(data)

    def finish_line(self) -> None:
        if self._unfinished:
            self.write(b"\n")

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor


def heartbeat_report(rank: int, heartbeat: Heartbeat, thread: int) -> HeartbeatReport:
    """Read the heartbeat and the stack of the thread that trains, from another, so that a step pays nothing."""
    frames = sys._current_frames()
    stack = from_the_tasks_code(traceback.extract_stack(frames[thread])) if thread in frames else []
    return HeartbeatReport(
        rank=rank,
        host=socket.gethostname(),
        step=heartbeat.step,
        beats=heartbeat.beats,
        phase=heartbeat.current_phase or ("compiling" if any(map(_is_compiling, frames.values())) else None),
        collectives=compat.collectives_entered(),
        stack="".join(traceback.format_list(stack[-_MAX_FRAMES:])).rstrip(),
    )


def _is_compiling(frame: FrameType) -> bool:
    return any(compat.is_compiler_frame(caller) for caller, _ in traceback.walk_stack(frame))


def work(job: Job, mailbox: Any, hang_seconds: float | None) -> None:
    """Train as one rank. Its own exception goes by the mailbox, so that it is not taken for a loss and retried."""
    rank, context = ray.train.get_context().get_world_rank(), ray.get_runtime_context()
    driver, heartbeat, thread = _MailboxLink(mailbox), Heartbeat(), threading.get_ident()
    group = ray.util.get_current_placement_group()
    driver.post(Arrived(rank, socket.gethostname(), context.get_node_id(), context.current_actor, group))
    try:
        with ExitStack() as stack:
            if hang_seconds:
                interval = hang_seconds / _REPORTS_IN_A_TIMEOUT
                stack.callback(_repeating(lambda: driver.post(heartbeat_report(rank, heartbeat, thread)), interval).set)
            if rank == 0:
                stack.callback(_repeating(driver.exchange, 0).set)
                stack.enter_context(printing_as_events(driver.report))
            set_up_process(job, sharing=job.plan.workers)
            world, task = join_world(job.plan.device, heartbeat), load_job_task(job)
            callbacks = default_callbacks(job.output, job.profile)
            result = train(task, job.config, job.plan, world, driver, callbacks, is_restartable=True)
        driver.post(result if rank == 0 else Finished(rank))
    except OutOfMemory as error:
        driver.post(RanOutOfMemory(rank, error.plan))
    except BaseException as error:
        if is_lost_peer(error) or is_lost_loader(error) or isinstance(error, ray.exceptions.RayError):
            raise
        driver.post(describe_failure(error, rank))


def _repeating(action: Callable[[], None], seconds: float) -> threading.Event:
    """Repeat an action in a thread, from now until the event is set."""
    done = threading.Event()

    def repeat() -> None:
        action()
        while not done.wait(seconds):
            action()

    threading.Thread(target=repeat, daemon=True).start()
    return done


class _MailboxLink:
    """A worker's `DriverLink`. A thread posts events in bundles and awaits the stop, so no step waits for Ray."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox
        self._waiting: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._posting = threading.Lock()
        self._stop = threading.Event()
        self._stop_request: Any = None

    def report(self, event: object) -> None:
        if isinstance(event, Started):  # from here on, a stop request must wait for a checkpoint
            self.post(event)
        else:
            self._waiting.put(event)

    def stop_requested(self) -> bool:
        return self._stop.is_set()

    def post(self, *last: object) -> None:
        with self._posting:
            if messages := [*(self._waiting.get() for _ in range(self._waiting.qsize())), *last]:
                ray.get(self._mailbox.post.remote(messages))

    def exchange(self) -> None:
        """Wait a while for the stop request, and post what has gathered."""
        self._stop_request = self._stop_request or self._mailbox.wait_for_stop.remote()
        if self._stop.is_set():
            time.sleep(_POST_SECONDS)
        elif ray.wait([self._stop_request], timeout=_POST_SECONDS)[0]:
            self._stop.set()
        self.post()

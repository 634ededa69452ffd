"""What each of Ray Train's workers runs: it joins the process group, trains, and reports through a mailbox actor."""

import asyncio
import io
import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from dataclasses import dataclass
from types import FrameType
from typing import Any

import ray

from orchestrator import compat
from orchestrator.engine.entry import OutOfMemory, default_callbacks, train
from orchestrator.engine.heartbeat import Heartbeat
from orchestrator.environment import preload
from orchestrator.events import Note, Printed, Started
from orchestrator.launch.failures import describe_failure, is_lost_loader, is_lost_peer
from orchestrator.launch.job import Job
from orchestrator.launch.ray_backend.device import ProcessId, end_predecessors
from orchestrator.launch.ray_backend.process_group import join_world
from orchestrator.launch.ray_backend.watchdog import HeartbeatReport
from orchestrator.launch.stalls import LOOKS_IN_A_TIMEOUT, repeating, stack_of
from orchestrator.launch.worker_setup import load_job_task, set_up_process
from orchestrator.store.records import Plan

_POST_SECONDS = 1.0

Predecessors = Sequence[tuple[str, ProcessId]]
"""The workers of the job's earlier groups, each with its node."""


@dataclass(frozen=True)
class Arrived:
    """A worker's first message."""

    rank: int
    host: str
    node: str
    actor: Any
    placement_group: Any
    error_log: str
    """The file on its host that Ray has made its standard error."""
    process: ProcessId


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
    return HeartbeatReport(
        rank=rank,
        host=socket.gethostname(),
        step=heartbeat.step,
        beats=heartbeat.beats,
        phase=heartbeat.current_phase or ("compiling" if any(map(_is_compiling, frames.values())) else None),
        collectives=compat.collectives_entered(),
        stack=stack_of(thread),
    )


def _is_compiling(frame: FrameType) -> bool:
    return any(compat.is_compiler_frame(caller) for caller, _ in traceback.walk_stack(frame))


def sending_heartbeats(
    rank: int, heartbeat: Heartbeat, send: Callable[[HeartbeatReport], None], hang_seconds: float | None
) -> AbstractContextManager[None]:
    if not hang_seconds:
        return nullcontext()
    thread = threading.get_ident()
    return repeating(lambda: send(heartbeat_report(rank, heartbeat, thread)), hang_seconds / LOOKS_IN_A_TIMEOUT)


def work(job: Job, mailbox: Any, hang_seconds: float | None, predecessors: Predecessors) -> None:
    """Train as one rank. Its own exception goes by the mailbox, so that it is not taken for a loss and retried."""
    rank, context = ray.train.get_context().get_world_rank(), ray.get_runtime_context()
    driver, heartbeat = _MailboxLink(mailbox), Heartbeat()
    group = ray.util.get_current_placement_group()
    error_log = os.path.realpath("/proc/self/fd/2")
    host, node = socket.gethostname(), context.get_node_id()
    driver.post(Arrived(rank, host, node, context.current_actor, group, error_log, ProcessId.own()))
    try:
        with sending_heartbeats(rank, heartbeat, driver.post, hang_seconds), ExitStack() as stack:
            if rank == 0:
                stack.enter_context(repeating(driver.exchange, 0))
                stack.enter_context(printing_as_events(driver.report))
            if not end_predecessors(process for where, process in predecessors if where == node):
                driver.post(Note(f"An earlier worker on {host} does not exit, and may still hold its device's memory."))
            set_up_process(job, sharing=job.plan.workers)
            with suppress(ImportError):
                preload(compat.COMPILER)  # as torch's first optimizer is about to
            world, task = join_world(job.plan.device, heartbeat, hang_seconds), load_job_task(job)
            callbacks = default_callbacks(job.output, job.profile)
            result = train(task, job.config, job.plan, world, driver, callbacks, is_restartable=True)
        driver.post(result if rank == 0 else Finished(rank))
    except OutOfMemory as error:
        driver.post(RanOutOfMemory(rank, error.plan))
    except BaseException as error:
        if is_lost_peer(error) or is_lost_loader(error) or isinstance(error, ray.exceptions.RayError):
            raise
        driver.post(describe_failure(error, rank, heartbeat))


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

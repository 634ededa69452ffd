"""The process that keeps one tracker up to date. Only it imports the tracker, and only it ever waits for one.

It reads lines of JSON: its `Assignment`, the step of each start, and last the status with which the command ends.
It answers with lines of `[kind, text]`.

Bringing a tracker up to date with a folder. Following a live run and catching up are the same.

`tracking/TRACKER.json`: which run a folder is in a tracker, and how much of it has been sent.
"""

import importlib
import json
import os
import queue
import secrets
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, TextIO

from pydantic import BaseModel, TypeAdapter, ValidationError

from orchestrator.config.tracking import TrackerName, TrackingConfig
from orchestrator.reporting.trackers.tracker import (
    Ending,
    Row,
    Source,
    Subject,
    Tail,
    Target,
    TrackedRun,
    destination_of,
    position_of,
)
from orchestrator.storage.buckets import is_uri
from orchestrator.store.formats import DamagedFile, read_versioned, write_versioned
from orchestrator.store.run_folder import RunFolder

_LEDGER_SECONDS = 2.0  # a long catch-up may be cut off

Opener = Callable[[Target, Subject, int], TrackedRun]

Answer = Literal["where", "progress", "problem", "up to date", "done"]

QUIET_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a retry of ours first asks what has arrived
    "OMP_NUM_THREADS": "1",
}

_POLL_SECONDS, _BUCKET_POLL_SECONDS, _LONGEST_PAUSE = 2.0, 15.0, 60.0
_ORPHAN_SECONDS = 3.0
_LAST_RETRIES = 2  # one lost request at the end must not leave the run open


@dataclass
class Sent:
    position: int = 0
    """Of the last row: twice its step, and one more for an evaluation."""
    ending: str | None = None
    """How the tracker has been told that it ended."""


@dataclass
class Ledger:
    destination: str
    """A digest of the server and the project. In another there is nothing to go on with."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    sent: dict[str, Sent] = field(default_factory=dict)
    """By trial. The run or the search itself has the empty key."""


def read_ledger(folder: RunFolder, tracker: str, destination: str) -> Ledger:
    """A new one where there is none for this destination."""
    with suppress(DamagedFile, ValidationError):
        ledger = TypeAdapter(Ledger).validate_python(read_versioned(folder.tracking / f"{tracker}.json"))
        if ledger.destination == destination:
            return ledger
    return Ledger(destination)


def write_ledger(folder: RunFolder, tracker: str, ledger: Ledger) -> None:
    folder.tracking.mkdir()
    write_versioned(folder.tracking / f"{tracker}.json", asdict(ledger))


def opener_of(tracker: TrackerName) -> Opener:
    opener: Opener = importlib.import_module(f"{__package__}.{tracker}").Run
    return opener


class Copy:
    def __init__(self, source: Source, tracker: TrackerName, config: TrackingConfig) -> None:
        destination = destination_of(tracker, config)
        self._source, self._tracker = source, tracker
        self._ledger, self._kept = read_ledger(source.folder, tracker, destination.digest), object()
        self._target = Target(destination, source.folder, self._ledger.id, config.tags)
        self._open: dict[str, TrackedRun] = {}
        self._tails: dict[str, Tail] = {}
        self._kept_at = 0.0
        self._checkpoint: int | None = None
        self.where: str | None = None
        self.on_progress: Callable[[], object] = bool

    @property
    def is_complete(self) -> bool:
        return all(map(self._is_closed, self._source.subjects()))

    def go_back_to(self, step: int) -> None:
        """The run has started from this step, and what came after it will come again."""
        self._checkpoint = step if self._checkpoint is None else min(self._checkpoint, step)

    def update(self, last_status: str | None = None) -> None:
        """With a `last_status` the command is ending, and what has no ending of its own gets that one."""
        self._keep_ledger()  # the id first, or a kill could leave a run that is never found again
        for subject in self._source.subjects():
            if not (subject.ending or _has_begun(subject)):
                continue
            if last_status and not subject.ending:
                subject = replace(subject, ending=Ending(last_status))
            if subject.key in self._open or not self._is_closed(subject):
                self._update(subject)

    def _update(self, subject: Subject) -> None:
        sent = self._ledger.sent.setdefault(subject.key, Sent())
        if subject.key not in self._open:
            self._open[subject.key] = opener_of(self._tracker)(self._target, subject, sent.position)
            sent.ending, self.where = None, self.where or self._open[subject.key].where
        run = self._open[subject.key]
        if self._checkpoint is not None:
            if run.position() > (position := 2 * self._checkpoint + 1):
                run.go_back_to(position)
                self._tails.clear()
            self._checkpoint = None
        tail = subject.metrics and self._tails.setdefault(subject.key, Tail(subject.metrics))
        for rows in tail.batches() if tail else [subject.curve]:
            self._log(run, rows)
            if time.monotonic() > self._kept_at + _LEDGER_SECONDS:
                self._note(run, sent)
        self._note(run, sent)
        if subject.ending:
            run.close(subject.ending, self._source.facts())
            sent.ending = str(subject.ending)
            del self._open[subject.key]
            self._keep_ledger()
            self.on_progress()

    def _log(self, run: TrackedRun, rows: list[Row]) -> None:
        position = run.position()
        if new := [row for row in rows if position_of(row) > position]:
            run.log(new)
        self.on_progress()

    def _note(self, run: TrackedRun, sent: Sent) -> None:
        run.flush()
        sent.position = run.position()
        self._keep_ledger()

    def _is_closed(self, subject: Subject) -> bool:
        sent = self._ledger.sent.get(subject.key, Sent())
        return subject.ending is not None and sent.ending == str(subject.ending)

    def _keep_ledger(self) -> None:
        if self._ledger != self._kept:
            write_ledger(self._source.folder, self._tracker, self._ledger)
            self._kept = deepcopy(self._ledger)
        self._kept_at = time.monotonic()


def _has_begun(subject: Subject) -> bool:
    """A trial may wait long for its turn."""
    return not subject.key or (subject.metrics is not None and subject.metrics.is_file())


class Assignment(BaseModel):
    tracker: TrackerName
    config: TrackingConfig
    output: str
    is_search: bool

    def begin_copy(self) -> Copy:
        return Copy(Source(self.output, self.config.name, self.is_search), self.tracker, self.config)


class _Follower:
    def __init__(self, assignment: Assignment, answers: TextIO) -> None:
        self._assignment, self._answers = assignment, answers
        self._copy: Copy | None = None
        self._starts: list[int] = []
        self._has_said_where = False

    def follow(self, orders: queue.SimpleQueue[int | str]) -> None:
        usual = _BUCKET_POLL_SECONDS if is_uri(self._assignment.output) else _POLL_SECONDS
        pause, last_status = None, None
        self._answer("progress")  # the imports are done
        while last_status is None:
            with suppress(queue.Empty):
                for order in [orders.get(timeout=pause), *(orders.get() for _ in range(orders.qsize()))]:
                    if isinstance(order, str):
                        last_status = order
                    else:
                        self._starts.append(order)
            if self._copy is None and not self._starts:  # it never trained, so it gets no run
                return self._answer("done")
            is_up_to_date = self._update(last_status)
            pause = usual if is_up_to_date else min(2 * (pause or usual / 2), _LONGEST_PAUSE)
        for _ in range(_LAST_RETRIES):
            if not is_up_to_date:
                time.sleep(1)
                is_up_to_date = self._update(last_status)
        return None

    def _update(self, last_status: str | None) -> bool:
        try:
            copy = self._copy = self._copy or self._assignment.begin_copy()
            copy.on_progress = self._progressed
            while self._starts:
                copy.go_back_to(self._starts.pop())
            copy.update(last_status)
        except Exception as error:  # whatever a library raises, the run goes on
            self._answer("problem", str(error) or type(error).__name__)
            return False
        self._progressed()
        self._answer("done" if last_status else "up to date")
        return True

    def _progressed(self) -> None:
        if self._copy and self._copy.where and not self._has_said_where:
            self._has_said_where = True
            self._answer("where", self._copy.where)
        self._answer("progress")

    def _answer(self, kind: Answer, text: str = "") -> None:
        with suppress(OSError):  # the command was killed
            print(json.dumps([kind, text]), file=self._answers, flush=True)


def _listen(orders: queue.SimpleQueue[int | str]) -> None:
    """Where the command is killed, there is a moment to say so, whatever the tracker does."""
    for line in sys.stdin:
        orders.put(json.loads(line))
    orders.put("interrupted")
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print goes nowhere
    assignment = Assignment.model_validate_json(sys.stdin.readline())
    orders: queue.SimpleQueue[int | str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()
    with suppress(Exception):  # now, while the workers start. A failure comes again, and is told then
        opener_of(assignment.tracker)
    _Follower(assignment, answers).follow(orders)


if __name__ == "__main__":
    main()

"""The process that keeps one tracker up to date with a folder. Only it imports the tracker, or ever waits for one.

It reads lines of JSON: its `Assignment`, the step of each start, and last the status with which the command ends.
It answers with lines of `[kind, text]`. Following a live run and catching up with a finished one are the same.
"""

import importlib
import json
import math
import os
import queue
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, TextIO

from pydantic import BaseModel, TypeAdapter, ValidationError

from orchestrator.config.tracking import TrackerName, TrackingConfig
from orchestrator.reporting.trackers.source import FolderReader, MetricsTail
from orchestrator.reporting.trackers.tracker import (
    Ending,
    Row,
    Subject,
    Target,
    TrackedRun,
    destination_of,
    position_of,
)
from orchestrator.storage.buckets import is_uri
from orchestrator.store.formats import DamagedFile, read_versioned, write_versioned
from orchestrator.store.media import MediaReader, StoredMedia
from orchestrator.store.run_folder import RunFolder

Answer = Literal["where", "progress", "problem", "up to date", "done"]

_RUN_CLASSES = {"tensorboard": "TensorBoardRun", "mlflow": "MlflowRun", "wandb": "WandbRun"}
_POLL_SECONDS, _BUCKET_POLL_SECONDS, _MAX_BACKOFF_SECONDS = 2.0, 15.0, 60.0
_LEDGER_SECONDS = 2.0  # a long catch-up may be cut off
_ORPHAN_SECONDS = 3.0
_LAST_RETRIES = 2  # one lost request at the end must not leave the run open


class Assignment(BaseModel):
    """Which folder a process follows, and for which tracker."""

    tracker: TrackerName
    config: TrackingConfig
    output: str
    is_search: bool


@dataclass
class Sent:
    position: int = 0
    """The position of the last row that was sent. See `position_of`."""
    ending: str | None = None
    """The ending that the tracker has been told of."""
    media: dict[str, int] = field(default_factory=dict)
    """For each name, the step of the last image or text that was sent."""

    def forget_media_after(self, position: int) -> None:
        self.media = {name: min(step, position // 2) for name, step in self.media.items()}


@dataclass
class Ledger:
    """`tracking/TRACKER.json`: which run a folder is in a tracker, and how much of it has been sent."""

    destination: str
    """A digest of the server and the project. Another destination gets a new ledger."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    sent: dict[str, Sent] = field(default_factory=dict)
    """Keyed by trial. The run or the search itself has the empty key."""


def _run_class(tracker: TrackerName) -> Callable[[Target, Subject, int], TrackedRun]:
    """Import a tracker's library, and return our class for its runs."""
    return getattr(importlib.import_module(f"{__package__}.{tracker}"), _RUN_CLASSES[tracker])  # type: ignore[no-any-return]


class TrackerSync:
    """Sends a tracker what it lacks of a folder, and keeps the ledger of what was sent."""

    def __init__(self, assignment: Assignment, on_progress: Callable[[], None] | None = None) -> None:
        config, self._tracker, self._on_progress = assignment.config, assignment.tracker, on_progress
        destination = destination_of(self._tracker, config)
        self._source = FolderReader(assignment.output, config.name, assignment.is_search)
        self._ledger_file = self._source.folder.tracking / f"{self._tracker}.json"
        self._ledger = self._read_ledger(destination.digest)
        self._saved_ledger: Ledger | None = None
        self._saved_at = 0.0
        self._target = Target(destination, self._source.folder, self._ledger.id, config.tags)
        self._open: dict[str, TrackedRun] = {}
        self._tails: dict[str, MetricsTail] = {}
        self._media_readers: dict[str, MediaReader] = {}
        self._media_problem: str | None = None
        self._lacks_media = False
        self._checkpoint: int | None = None
        self.where: str | None = None

    @property
    def is_complete(self) -> bool:
        return all(map(self._is_closed, self._source.subjects()))

    def go_back_to(self, step: int) -> None:
        """Note that the run has started from this step, so that later steps will be logged again."""
        self._checkpoint = step if self._checkpoint is None else min(self._checkpoint, step)

    def update(self, last_status: str | None = None) -> None:
        """Send what is new. A `last_status` says that the command is ending, and closes what is still open."""
        self._save_ledger()  # the id first, or a kill could leave a run that is never found again
        self._media_problem = None
        for subject in self._source.subjects():
            if not (subject.ending or subject.has_begun):
                continue
            if last_status and not subject.ending:
                subject = replace(subject, ending=Ending(last_status))
            if subject.key in self._open or not self._is_closed(subject):
                self._update(subject)
        if self._media_problem:
            raise RuntimeError(self._media_problem)
        self._lacks_media = False

    def _update(self, subject: Subject) -> None:
        sent = self._ledger.sent.setdefault(subject.key, Sent())
        if subject.key not in self._open:
            self._open[subject.key] = _run_class(self._tracker)(self._target, subject, sent.position)
            sent.ending, self.where = None, self.where or self._open[subject.key].where
            sent.forget_media_after(self._open[subject.key].position())
        run = self._open[subject.key]
        if self._checkpoint is not None:
            if run.position() > (position := 2 * self._checkpoint + 1):
                run.go_back_to(position)
                sent.forget_media_after(run.position())
                self._tails.clear()
            self._checkpoint = None
        tail = subject.metrics and self._tails.setdefault(subject.key, MetricsTail(subject.metrics))
        media = None
        for rows in tail.batches() if tail else [subject.curve]:
            media = self._unsent_media(subject, sent) if media is None else media
            # W&B takes no step after a later one, so an image or a text waits until the rows have reached its step.
            while rows and media and media[0].step <= rows[-1]["step"]:
                self._send_rows(run, sent, [row for row in rows if position_of(row) <= 2 * media[0].step])
                self._send_media(run, sent, media.popleft())
            self._send_rows(run, sent, rows)
        if subject.ending or self._lacks_media:
            # One past the last row would close its step to the rows that a resume logs.
            sends_all = subject.ending and (subject.ending.outcome == "finished" or not run.closes_steps)
            last_step = math.inf if sends_all else run.position() // 2
            for item in self._unsent_media(subject, sent):
                if item.step <= last_step:
                    self._send_media(run, sent, item)
        self._record_position(run, sent)
        if subject.ending:
            run.close(subject.ending, self._source.facts())
            sent.ending = None if self._media_problem and self._unsent_media(subject, sent) else str(subject.ending)
            del self._open[subject.key]
            self._save_ledger()
            self._report_progress()

    def _unsent_media(self, subject: Subject, sent: Sent) -> deque[StoredMedia]:
        if subject.metrics is None:
            return deque()
        reader = self._media_readers.setdefault(subject.key, MediaReader(RunFolder(subject.metrics.parent)))
        return deque(item for item in reader.items() if item.step > sent.media.get(item.name, -1))

    def _send_rows(self, run: TrackedRun, sent: Sent, rows: list[Row]) -> None:
        position = run.position()
        if new := [row for row in rows if position_of(row) > position]:
            run.log(new)
        self._note_progress(run, sent)

    def _send_media(self, run: TrackedRun, sent: Sent, item: StoredMedia) -> None:
        """Send an image or a text, unless one has failed in this update. Rows go on: MLflow stores them separately."""
        if self._media_problem or (media := self._source.read_media(item)) is None:
            return
        try:
            run.log_media(item.step, media)
        except Exception as error:
            self._media_problem = f"the {item.kind} {item.name} of step {item.step}: {error}"
            self._lacks_media = True
            return
        sent.media[item.name] = item.step
        self._note_progress(run, sent)

    def _note_progress(self, run: TrackedRun, sent: Sent) -> None:
        self._report_progress()
        if time.monotonic() > self._saved_at + _LEDGER_SECONDS:
            self._record_position(run, sent)

    def _report_progress(self) -> None:
        if self._on_progress:
            self._on_progress()

    def _record_position(self, run: TrackedRun, sent: Sent) -> None:
        run.flush()
        sent.position = run.position()
        self._save_ledger()

    def _is_closed(self, subject: Subject) -> bool:
        sent = self._ledger.sent.get(subject.key, Sent())
        return subject.ending is not None and sent.ending == str(subject.ending)

    def _read_ledger(self, destination: str) -> Ledger:
        """The stored ledger, or a new one if there is none for this destination."""
        with suppress(DamagedFile, ValidationError):
            ledger = TypeAdapter(Ledger).validate_python(read_versioned(self._ledger_file))
            if ledger.destination == destination:
                return ledger
        return Ledger(destination)

    def _save_ledger(self) -> None:
        if self._ledger != self._saved_ledger:
            self._ledger_file.parent.mkdir()
            write_versioned(self._ledger_file, asdict(self._ledger))
            self._saved_ledger = deepcopy(self._ledger)
        self._saved_at = time.monotonic()


class _Follower:
    def __init__(self, assignment: Assignment, answers: TextIO) -> None:
        self._assignment, self._answers = assignment, answers
        self._sync: TrackerSync | None = None
        self._starts: list[int] = []
        self._has_logged_location = False

    def follow(self, messages: queue.SimpleQueue[int | str]) -> None:
        usual = _BUCKET_POLL_SECONDS if is_uri(self._assignment.output) else _POLL_SECONDS
        pause, last_status = None, None
        self._answer("progress")  # the imports are done
        while last_status is None:
            with suppress(queue.Empty):
                for message in [messages.get(timeout=pause), *(messages.get() for _ in range(messages.qsize()))]:
                    if isinstance(message, str):
                        last_status = message
                    else:
                        self._starts.append(message)
            if self._sync is None and not self._starts:  # it never trained, so it gets no run
                self._answer("done")
                return
            is_up_to_date = self._update(last_status)
            pause = usual if is_up_to_date else min(2 * (pause or usual / 2), _MAX_BACKOFF_SECONDS)
        for _ in range(_LAST_RETRIES):
            if not is_up_to_date:
                time.sleep(1)
                is_up_to_date = self._update(last_status)

    def _update(self, last_status: str | None) -> bool:
        try:
            self._sync = self._sync or TrackerSync(self._assignment, self._progressed)
            while self._starts:
                self._sync.go_back_to(self._starts.pop())
            self._sync.update(last_status)
        except Exception as error:  # whatever a library raises, the run goes on
            self._answer("problem", str(error) or type(error).__name__)
            return False
        self._progressed()
        self._answer("done" if last_status else "up to date")
        return True

    def _progressed(self) -> None:
        if self._sync and self._sync.where and not self._has_logged_location:
            self._has_logged_location = True
            self._answer("where", self._sync.where)
        self._answer("progress")

    def _answer(self, kind: Answer, text: str = "") -> None:
        with suppress(OSError):  # the command was killed
            print(json.dumps([kind, text]), file=self._answers, flush=True)


def _listen(messages: queue.SimpleQueue[int | str]) -> None:
    """Queue the command's messages. If it is killed, exit soon after, whatever the tracker is doing."""
    for line in sys.stdin:
        messages.put(json.loads(line))
    messages.put("interrupted")
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print goes nowhere
    assignment = Assignment.model_validate_json(sys.stdin.readline())
    messages: queue.SimpleQueue[int | str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(messages,), daemon=True).start()
    with suppress(Exception):  # now, while the workers start. A failure comes again, and is told then
        _run_class(assignment.tracker)
    _Follower(assignment, answers).follow(messages)


if __name__ == "__main__":
    main()

"""The TensorBoard tracker, which writes a new event file each time that a run is opened."""

import io
import json
import re
import shlex
import time
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from orchestrator.reporting.trackers.tracker import Ending, Row, Subject, Target, TrackedRun, metrics_of, position_of
from orchestrator.storage.logs import Mirror
from orchestrator.store.media import Media


class TensorBoardRun(TrackedRun):
    def __init__(self, target: Target, subject: Subject, position: int) -> None:
        root = target.folder.tracking / "tensorboard"
        (folder := root / subject.key).mkdir()
        self.where, self._position = f"tensorboard --logdir {shlex.quote(str(root))}", position
        self._mirror = Mirror(folder / f"events.out.tfevents.{time.time():.6f}.orchestrator")
        self._file = self._mirror.path.open("ab")
        self._write(file_version="brain.Event:2")
        self.go_back_to(position)
        if not position:
            self._write(summary=text_pb("config", _as_code(subject.settings)))
            if subject.varied:
                self._write(summary=hparams_pb({key: _simple(value) for key, value in subject.varied.items()}))

    def position(self) -> int:
        return self._position

    def go_back_to(self, position: int) -> None:
        # TensorBoard drops what it has read from this event's step on.
        self._write(step=position // 2 + 1, session_log=SessionLog(status=SessionLog.START))
        self._position = position

    def log(self, rows: list[Row]) -> None:
        for row in rows:
            self._write_metrics(row["step"], metrics_of(row))
            self._position = position_of(row)

    def log_media(self, step: int, item: Media) -> None:
        tag = f"{item.name}/{item.kind}"  # a tag keeps the kind of its first value, which may be a number
        if item.kind == "text":
            summary = text_pb(tag, _verbatim(item.content.decode()))
        else:
            width, height = Image.open(io.BytesIO(item.content)).size
            image = Summary.Image(width=width, height=height, encoded_image_string=item.content)
            summary = Summary(value=[Summary.Value(tag=tag, image=image)])
        self._write(step=step, summary=summary)

    def flush(self) -> None:
        self._file.flush()
        self._mirror.sync()

    def close(self, ending: Ending, facts: dict[str, str]) -> None:
        self._write_metrics(ending.step, ending.metrics)
        self._write(step=ending.step, summary=text_pb("environment", _as_code(facts)))
        self.flush()
        self._file.close()
        self._mirror.close()

    def _write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._write(step=step, summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _as_code(values: dict[str, Any]) -> str:
    return _verbatim("\n".join(f"{key}: {json.dumps(value)}" for key, value in values.items()))


def _verbatim(text: str) -> str:
    # TensorBoard reads text as Markdown, except for lines that are indented.
    return "\n".join(f"    {line}" for line in re.split(r"\r\n?|\n", text))


def _simple(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else json.dumps(value)

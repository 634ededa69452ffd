"""The MLflow tracker. Tags on the server say which run is ours and how far it is, so a retry duplicates nothing."""

import functools
import getpass
import hashlib
import io
import json
import re
import time
from contextlib import suppress
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from PIL import Image

from orchestrator.reporting.trackers.source import media_key
from orchestrator.reporting.trackers.tracker import Ending, Row, Subject, Target, TrackedRun, metrics_of, position_of
from orchestrator.store.media import Media

_ID, _POSITION = "orchestrator.id", "orchestrator.position"
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_MAX_METRICS = 900  # past 1,000 the client makes several requests, and the position would not travel with them
_MAX_NAME_LENGTH, _MAX_VALUE_LENGTH = 240, 5000


_client = functools.cache(MlflowClient)


class MlflowRun(TrackedRun):
    def __init__(self, target: Target, subject: Subject, position: int) -> None:
        server, self._client = target.destination.server or "", _client(target.destination.server)
        experiment = _experiment(self._client, target.destination.project)
        tags = {_ID: target.id_of(subject), **dict.fromkeys(map(_name, target.tags), "")}
        if subject.key and (search := self._find(experiment, target.id)):
            tags["mlflow.parentRunId"] = search.info.run_id
        with suppress(KeyError, OSError):  # a container's user may have no name
            tags["mlflow.user"] = getpass.getuser()
        run = self._find(experiment, tags[_ID]) or self._client.create_run(experiment, None, tags, subject.name)
        self._id, self._position = run.info.run_id, int(run.data.tags.get(_POSITION, 0))
        self._is_position_known = True
        self._metric_names: dict[str, str] = {}
        self._images: set[str] | None = None
        page = f"{re.sub('//.*@', '//', server).rstrip('/')}/#/experiments/{experiment}/runs/{self._id}"
        self.where = page if server.startswith("http") else f"run {self._id}"

        # A parameter cannot change, so what a resume changes becomes a tag.
        settings, first = {_name(key): _text(value) for key, value in subject.settings.items()}, run.data.params
        changed = {key: value for key, value in settings.items() if first.get(key, value) != value}
        tags |= {f"now.{key}": settings[key] for key in settings if key in changed or f"now.{key}" in run.data.tags}
        self._client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in settings.items() if key not in first],
            tags=[RunTag(key, value) for key, value in tags.items()],
            synchronous=True,
        )
        self._client.update_run(self._id, "RUNNING", subject.name)

    def position(self) -> int:
        if not self._is_position_known:
            self._position = int(self._client.get_run(self._id).data.tags.get(_POSITION, 0))
            self._is_position_known = True
        return self._position

    def log(self, rows: list[Row]) -> None:
        size = max(_MAX_METRICS // max(map(len, rows)), 1)
        for part in (rows[start : start + size] for start in range(0, len(rows), size)):
            metrics = [metric for row in part for metric in self._metrics(row["step"], metrics_of(row))]
            self._is_position_known, position = False, position_of(part[-1])
            self._client.log_batch(self._id, metrics, tags=[RunTag(_POSITION, str(position))], synchronous=True)
            self._is_position_known, self._position = True, position

    def log_media(self, step: int, item: Media) -> None:
        key = media_key(item.name)
        if item.kind == "text":
            self._client.log_text(self._id, item.content.decode(), f"text/{key}/{step:09d}.txt")
            return
        # Each upload gets a random name, so the server is asked what it has: at first, and after a failure.
        images, self._images = self._images, None
        if images is None:
            images = {one.path.partition("+timestamp+")[0] for one in self._client.list_artifacts(self._id, "images")}
        if f"images/{key}+step+{step}" not in images:
            image = Image.open(io.BytesIO(item.content))
            self._client.log_image(self._id, image, key=key, step=step, synchronous=True)
        self._images = images

    def close(self, ending: Ending, facts: dict[str, str]) -> None:
        tags = {"status": ending.status, **facts}
        if "git.commit" in facts:
            tags["mlflow.source.git.commit"] = facts["git.commit"]
        metrics = self._metrics(ending.step, ending.metrics)
        self._client.log_batch(self._id, metrics, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)
        self._client.set_terminated(self._id, _STATUSES[ending.outcome])

    def _metrics(self, step: int, values: dict[str, float]) -> list[Metric]:
        now, names = int(time.time() * 1000), self._metric_names
        # Names that differ only in what MLflow refuses must not share a curve. One that it takes as it is goes first.
        for name in sorted(values.keys() - names.keys(), key=lambda name: (_name(name) != name, name)):
            is_taken = _name(name) in names.values()
            names[name] = _name(name) + (f"-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}" if is_taken else "")
        return [Metric(names[name], float(value), now, step) for name, value in values.items()]

    def _find(self, experiment: str, our_id: str) -> Any:
        return next(iter(self._client.search_runs([experiment], f"tags.`{_ID}` = '{our_id}'", max_results=1)), None)


def _experiment(client: MlflowClient, name: str) -> str:
    if (found := client.get_experiment_by_name(name)) is None:
        try:
            return str(client.create_experiment(name))
        except MlflowException:
            if (found := client.get_experiment_by_name(name)) is None:  # otherwise another run was first
                raise
    return str(found.experiment_id)


def _name(text: str) -> str:
    # MLflow refuses a whole batch for one name such as `val_recall@5`, or one that could be a path's `..`.
    # A server may make a file's name of it, whose limit is in bytes.
    return re.sub(r"[^\w .-]|^\.", "_", text).encode()[:_MAX_NAME_LENGTH].decode(errors="ignore")


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_MAX_VALUE_LENGTH]

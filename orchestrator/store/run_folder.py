"""A run's folder: where each of its files is, and how it is read and written."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import TypeAdapter, ValidationError

from orchestrator.config.loading import load_config, source_folders
from orchestrator.config.relocation import RUN_CONFIG
from orchestrator.config.schema import Config
from orchestrator.config.yaml_io import dump_yaml
from orchestrator.errors import InputError
from orchestrator.storage.locks import FolderLock, MarkerFence, lock_folder
from orchestrator.storage.logs import Appender, Mirror
from orchestrator.storage.paths import Location, StoragePath, copy_file, copy_tree, move
from orchestrator.storage.retry import Log, retry_io
from orchestrator.store.formats import (
    FORMAT_VERSION,
    DamagedFile,
    read_record,
    read_versioned,
    to_json,
    write_versioned,
)
from orchestrator.store.records import Plan, Restart, Result, Usage

MODEL_UPDATE = "model-update.safetensors"
_WRITER_PREFIX = ".writer-"


class RunFolder:
    """The files of one run. If its path has a fence, that guards every write."""

    def __init__(self, path: Location) -> None:
        self.path = StoragePath.of(path)
        self.plan = self.path / "plan.json"
        self.config = self.path / "config.yaml"
        self.data_state = self.path / "task.json"
        self.code = self.path / "code"
        self.metrics = self.path / "metrics.jsonl"
        self.media = self.path / "orchestrator-media"  # not "media", which an output folder may have of the user's
        self.result = self.path / "result.json"
        self.restarts = self.path / "restarts.json"
        self.usage = self.path / "usage.json"
        self.environment = self.path / "environment.json"
        self.tracking = self.path / "tracking"
        self.trace = self.path / "trace.json.gz"
        self.model = self.path / "model.safetensors"
        self.model_update = self.path / MODEL_UPDATE
        self.checkpoints = self.path / "checkpoints"
        self.log = self.path / "train.log"
        self.ray_log = self.path / "ray.log"
        self.launch = self.path / ".orchestrator-launch"  # what the workers need only while they run
        # A second copy, since the user may edit config.yaml and run that.
        self._config_as_run = self.path / RUN_CONFIG

    @property
    def is_run(self) -> bool:
        try:
            return self._config_as_run.exists() or "total_steps" in read_versioned(self.plan)
        except DamagedFile:
            return False

    @property
    def has_progress(self) -> bool:
        """Whether there is anything here that starting over would lose."""
        has_metrics = self.metrics.is_file() and self.metrics.size() > 0
        return self.is_run and (has_metrics or self.model.exists() or self.checkpoints.exists())

    def check_nothing_foreign(self) -> None:
        """Refuse a folder in which a run would write over someone else's files."""
        in_the_way = [path.name for path in self._entries() if path.exists()]
        if in_the_way and not self.is_run:
            raise InputError(
                f"output: {self.path} is not a run's folder, and a run would replace its {', '.join(in_the_way)}. "
                "Choose another folder.",
                key="output",
            )

    def record(self, config: Config, plan: Plan, data_state: dict[str, Any] | None, code: Mapping[Path, Path]) -> None:
        """Write what is about to run. The plan goes first, since it marks the folder as a run's."""
        self.write_plan(plan)
        if self.has_progress and self.changed_code(config, code):
            copy_tree(self.code, self.new_archive("-code"))
        self.write_code(code)
        self.write_config(config)
        if data_state is not None:
            self.write_data_state(data_state)

    def write_config(self, config: Config) -> None:
        header = f"# The run's config, with its overrides and defaults. Format version {FORMAT_VERSION}.\n"
        for path in (self._config_as_run, self.config):
            path.write_text(header + dump_yaml(config.model_dump()))

    def read_config(self, as_written: bool = False, log: Log | None = None) -> Config:
        """The run's settings. Unless `as_written`, their paths have followed the folder, which `log` is told."""
        if not self._config_as_run.exists():
            raise InputError(f"{self._config_as_run} is missing. Restore it, or start again with --restart.")
        config, origins = load_config(str(self._config_as_run), as_written=as_written)
        if log:
            for warning in origins.warnings:
                log(f"Warning: {warning}")
        return config

    def write_plan(self, plan: Plan) -> None:
        write_versioned(self.plan, asdict(plan))

    def read_plan(self) -> Plan:
        return read_record(self.plan, Plan)

    def write_restarts(self, restarts: list[Restart]) -> None:
        """Write the restarts so far. They are in the result too, but a driver that is killed writes none."""
        write_versioned(self.restarts, {"restarts": [asdict(restart) for restart in restarts]})

    def read_restarts(self) -> list[Restart]:
        with suppress(DamagedFile, OSError, KeyError, TypeError):  # the record is not worth the run
            return [Restart(**restart) for restart in read_versioned(self.restarts)["restarts"]]
        return []

    def write_usage(self, usage: Usage) -> None:
        write_versioned(self.usage, asdict(usage))

    def read_usage(self) -> Usage | None:
        with suppress(DamagedFile, OSError, ValidationError):
            return TypeAdapter(Usage).validate_python(read_versioned(self.usage))
        return None

    def write_data_state(self, data_state: dict[str, Any] | None) -> None:
        write_versioned(self.data_state, {"fitted": data_state})

    def read_data_state(self) -> dict[str, Any] | None:
        return read_versioned(self.data_state)["fitted"] if self.data_state.exists() else None

    def with_checksum(self, result: Result, log: Log | None = None) -> Result:
        """The result, with the model's checksum if it is that of a reproducible run that has finished."""
        if not (result.platform and result.is_finished):
            return result
        return replace(result, checksum=retry_io(f"read {self.model}", self.model.sha256, log))

    def write_result(self, result: Result, log: Log | None = None) -> None:
        retry_io(f"write {self.result}", lambda: write_versioned(self.result, asdict(result)), log)

    def read_result(self) -> Result | None:
        return replace(read_record(self.result, Result), output=str(self.path)) if self.result.exists() else None

    def remove_result(self, log: Log) -> None:
        retry_io(f"remove {self.result}", self.result.unlink, log)

    def remove_failed_starts(self, log: Log) -> None:
        """Remove what an earlier start that never took a step has left."""
        for path in (self.restarts, self.usage, self.environment, self.tracking, self.media):
            retry_io(f"remove {path}", path.remove, log)

    def write_code(self, code: Mapping[Path, Path]) -> None:
        self.code.mkdir()
        for name, source in code.items():
            copy_file(StoragePath.of(source), self.code / name)

    def read_code(self) -> dict[Path, bytes]:
        return {Path(name): (self.code / name).read_bytes() for name in self.code.files() if name.endswith(".py")}

    def changed_code(self, config: Config, code: Mapping[Path, Path] | None = None) -> list[Path]:
        """The user's source files that no longer equal the run's copies. One that is gone does not count.

        `code` is what the task was just imported from, which also finds a package that is installed as editable.
        """
        copies, folders = self.read_code(), dict.fromkeys(source_folders(config))
        files = code.items() if code else [(name, folder / name) for folder in folders for name in copies]
        pairs = [(file, copies[name]) for name, file in files if name in copies]
        return [file for file, copy in pairs if os.access(file, os.R_OK) and file.read_bytes() != copy]

    def archive(self) -> StoragePath:
        """Move the run's own files, and no others, into a new folder under `earlier/`."""
        target = self.new_archive()
        move({entry: target / entry.name for entry in reversed(self._entries())})
        return target

    def new_archive(self, suffix: str = "") -> StoragePath:
        """An unused path under `earlier/`, named after the time."""
        stamp = time.strftime("%Y-%m-%d-%H%M%S")
        paths = (self.path / "earlier" / f"{stamp}{f'-{n}' if n else ''}{suffix}" for n in count())
        return next(path for path in paths if not path.exists())

    def _entries(self) -> list[StoragePath]:
        files = [self.plan, self.config, self.data_state, self.metrics, self.result, self.model, self.log]
        records = [self.restarts, self.usage, self.environment, self.tracking, self.trace, self.ray_log]
        return [*files, *records, self.model_update, self.media, self.code, self.checkpoints]


class WriteFence:
    """The right to write a run's checkpoints, model and metrics, which the rank 0 that started last holds.

    An earlier one may be frozen or cut off rather than dead, and wake when the run has long gone on without it.
    """

    def __init__(self, path: StoragePath) -> None:
        """`path` is the run's, behind the lock of the command that started this worker."""
        self._locked, self._marker = path, path.with_fence(None) / f"{_WRITER_PREFIX}{uuid4().hex}"
        lost = f"Other workers have taken over {path}, or it was removed, so these write no more to it."
        self.folder = RunFolder(path.with_fence(MarkerFence(self._marker, lost)))
        """Writes through this succeed only between `claim` and the next worker's."""

    def claim(self) -> None:
        _evict_writers(self._locked)
        self._marker.touch()
        self._locked.check_fence()  # whoever takes the lock after this finds the marker, and removes it

    def release(self) -> None:
        with suppress(OSError):  # the next claim removes it
            self._marker.unlink()


def output_path(config: Config) -> StoragePath:
    """The config's `output`. A bucket that cannot be reached is refused."""
    return StoragePath.from_user(config.output, "output", "output")


@contextmanager
def lock_output(path: StoragePath, log: Log) -> Iterator[FolderLock]:
    """Lock a run's or a search's folder, and shut out an earlier command's rank 0, which may outlive its lock."""
    with lock_folder(path, log) as lock:
        retry_io(f"take over {path}", lambda: _evict_writers(lock.folder), log)
        yield lock


def _evict_writers(path: StoragePath) -> None:
    names = [child.name for child in path.children()] if path.local else path.list_objects(recursive=False)
    path.check_fence()  # after the listing, which therefore has no marker of a later command
    for name in names:
        if re.fullmatch(rf"{re.escape(_WRITER_PREFIX)}[0-9a-f]{{32}}", name):
            (path / name).unlink()
    for file in (RunFolder(path).model, RunFolder(path).model_update, RunFolder(path).metrics):
        file.remove_partial_writes()


class MetricsFile:
    """Appends to `metrics.jsonl`, which has one object for each logged step or evaluation."""

    def __init__(self, path: StoragePath, from_step: int) -> None:
        """Drop the rows past `from_step`, which a resume is about to write again."""
        if path.is_file():  # as a new file, since a rank 0 from before a restart may still have the old one open
            with path.atomic_write() as partial, partial.open("wb") as kept:
                rows = takewhile(lambda pair: pair[0]["step"] <= from_step, _whole_rows(path))
                kept.writelines(line for _, line in rows)
        self._mirror = Mirror(path)
        self._file = Appender(self._mirror.path)
        if path.local:
            path.check_fence()  # or what has just been opened may be a successor's

    def append(self, row: Mapping[str, Any]) -> None:
        self._file.append(to_json(row) + "\n")

    def sync(self) -> None:
        self._file.sync()
        self._mirror.sync()

    def close(self) -> None:
        self._file.close()
        self._mirror.close()


def read_metrics(path: StoragePath) -> list[dict[str, Any]]:
    return [row for row, _ in _whole_rows(path)]


def _whole_rows(path: StoragePath) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Each row and its line, up to the first that a crash cut off."""
    with suppress(FileNotFoundError), path.local_copy() as copy, copy.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                return
            if line.endswith(b"\n"):
                yield row, line

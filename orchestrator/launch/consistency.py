"""Checking that a worker's host sees the output and the data that the driver sees, and not just their names."""

import hashlib
import pkgutil
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np

from orchestrator.config.loading import flatten
from orchestrator.config.schema import Config
from orchestrator.data.files import find_files, reading
from orchestrator.data.hub import is_on_hub
from orchestrator.data.sketches import are_alike, sketch_of
from orchestrator.data.splits import locations_of, split_of
from orchestrator.errors import InputError
from orchestrator.launch.job import DriverFingerprint
from orchestrator.maths.batching import ceil_divide
from orchestrator.planning.samples import Samples
from orchestrator.registry import task_spec
from orchestrator.storage.buckets import credentials_to_lend, is_uri
from orchestrator.storage.locks import Superseded
from orchestrator.storage.paths import StoragePath
from orchestrator.storage.retry import describe_os_error, is_transient, retry_io
from orchestrator.store.run_folder import RunFolder
from orchestrator.tasks.builtin import DataState
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.selection import extensions_of, stored_selection

MARKER_SECONDS = 10.0
"""A network file system may take a while to show another host's new file."""

_SHARE_IT = "Use a bucket or a folder that all nodes share"
_SAMPLED_FILES, _SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 1024, 1 << 16

_found_same: set[tuple[str, str]] = set()  # a search's processes run trial after trial


@contextmanager
def write_marker(folder: RunFolder) -> Iterator[StoragePath]:
    """Yield a new file in the folder, which no other folder of that name can have."""
    marker = folder.launch / uuid4().hex

    def write() -> None:
        folder.launch.remove()  # left by a kill
        folder.launch.mkdir()
        marker.touch()

    retry_io(f"write to {folder.path}", write)
    try:
        yield marker
    finally:
        with suppress(OSError, Superseded):
            marker.with_fence(None).unlink()
            if not folder.launch.files():
                folder.launch.remove()


def driver_fingerprint(
    config: Config, code: Mapping[Path, Path], marker: StoragePath, data_state: DataState | None = None
) -> DriverFingerprint:
    settings = flatten(config.model_dump())
    locations = locations_of(stored_selection(data_state).applied_to(config.data)) if config.task.is_built_in else {}
    return DriverFingerprint(
        host=socket.gethostname(),
        marker=marker,
        # A commit on the Hub is the same for all hosts, wherever they keep it.
        data={key: (at, _digest(config, at)) for key, at in locations.items() if not is_on_hub(at)},
        code={name: source.read_bytes() for name, source in code.items()},
        variables=credentials_to_lend() if any("s3://" in str(value) for value in settings.values()) else {},
    )


def check_fingerprint(config: Config, fingerprint: DriverFingerprint) -> None:
    host = socket.gethostname()
    # A restart may fall in an outage, which is no fault of the host's.
    if problem := retry_io(f"reach {config.output} from {host}", partial(_problem_with, fingerprint.marker)):
        advice = "Give all nodes the same endpoint and credentials" if is_uri(config.output) else _SHARE_IT
        message = f"output: {host} does not see the {config.output} that {fingerprint.host} sees: {problem}. {advice}."
        raise InputError(message, key="output")
    for name, (location, digest) in fingerprint.data.items():
        key = f"data.{split_of(name)}"
        if (location, digest) in _found_same:
            continue
        compare = partial(_problem_with_data, config, location, digest)
        if problem := retry_io(f"read {location} from {host}", compare):
            message = f"{key}: {host} does not see the {location} that {fingerprint.host} sees: {problem}"
            raise InputError(f"{message} {_SHARE_IT}, or the same copy on each.", key=key)
        _found_same.add((location, digest))


def check_same_examples(loaded: LoadedTask, samples: Samples, fingerprint: DriverFingerprint) -> None:
    """Compare a user's own task, which says nothing of its files, with the driver's sample of its examples."""
    if (host := socket.gethostname()) == fingerprint.host:
        return
    for split, sample in samples.items():
        examples = loaded.examples(split)
        for number, sketch in sample.items():
            batch = examples.batch(np.array([int(number)]), 0) if examples and int(number) < len(examples) else None
            if not are_alike(sketch_of(batch), sketch):
                raise InputError(
                    f"Example {number} of the {split} split is not on {host} what it is on {fingerprint.host}. "
                    f"{_SHARE_IT}, or the same copy on each. If the task draws it at random, seed that generator."
                )


def _problem_with(marker: StoragePath) -> str | None:
    began = time.monotonic()
    try:
        while not marker.is_file():
            if time.monotonic() - began >= MARKER_SECONDS:
                return "a file that was written there for this run is missing"
            time.sleep(0.5)
    except OSError as error:
        if is_transient(error):
            raise
        return describe_os_error(error)
    return None


def _problem_with_data(config: Config, location: str, digest: str) -> str | None:
    try:
        return "the files there differ." if _digest(config, location) != digest else None
    except InputError as error:
        cause = error.__context__  # on a disk, one without a number is pyarrow's word for a malformed file
        if isinstance(cause, OSError) and is_transient(cause) and (cause.errno or is_uri(location)):
            raise cause from None
        return str(error)


def _files_at(config: Config, location: str) -> list[StoragePath]:
    """The files that the task reads. Notes and logs beside them may differ."""
    if (spec := task_spec(config.task.name)) and spec.data_files:
        return list(pkgutil.resolve_name(spec.data_files)(config, location))
    return find_files(location, extensions_of(config))[0]


def _digest(config: Config, location: str) -> str:
    """A digest of all names, and of up to 64 MB of contents, evenly spread. Times differ between copies."""
    files = _files_at(config, location)
    digest = hashlib.blake2b(repr([file.path for file in files]).encode(errors="replace"), digest_size=16)
    sampled = files[:: ceil_divide(len(files), _SAMPLED_FILES) or 1]
    for file in sampled:
        with reading(file.path):
            for block in _blocks(file, 2 if is_uri(location) else _SAMPLED_BLOCKS // len(sampled)):
                digest.update(block)
    return digest.hexdigest()


def _blocks(file: StoragePath, count: int) -> Iterator[bytes]:
    with file.filesystem.open_input_file(file.path) as stream:
        size = stream.size()
        yield str(size).encode()
        for start in sorted({max(size - _BLOCK_BYTES, 0) * number // (count - 1) for number in range(count)}):
            yield stream.read_at(_BLOCK_BYTES, start)

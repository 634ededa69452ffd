"""The entrypoint of a submitted job, on the cluster's head.

A submission that is refused, or has nothing left to train, leaves the uploaded files of the run that is there.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from orchestrator.commands import run, tune
from orchestrator.commands.resume import find_stored_run
from orchestrator.config.differences import SUBMITTED, describe_differences, original_path
from orchestrator.config.loading import Origins, flatten, load_config, replace_settings
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.launch.job import Options
from orchestrator.launch.jobs import bundle
from orchestrator.launch.jobs.bundle import CONFIG, JobSpec, inputs_of, read_bundle
from orchestrator.reporting.console import Console
from orchestrator.reporting.trackers.processes import TrackerProcesses
from orchestrator.reporting.trackers.tracker import check_trackers
from orchestrator.storage.locks import LOCK_FILE, lock_folder
from orchestrator.storage.paths import StoragePath, move
from orchestrator.storage.retry import Log
from orchestrator.store.formats import read_versioned, write_versioned
from orchestrator.store.records import Result
from orchestrator.store.run_folder import RunFolder, lock_output, output_path
from orchestrator.store.search_folder import SearchFolder
from orchestrator.store.trials import TuneResult

_INPUTS = f"{SUBMITTED}/.inputs.json"  # in the output, since with a URI the files themselves go with the cluster


class RunInputs(NamedTuple):
    """The hashes of the files that a run was given, and the folder that it was submitted from."""

    files: dict[str, str]
    folder: str


def run_job(folder: Path, console: Console, in_process: bool = False) -> Result | TuneResult:
    """Run or search as the bundle in `folder` says."""
    spec, files = read_bundle(folder)
    config, _ = load_config(folder / CONFIG, as_written=True)
    options = Options(in_process, spec.restart, owns_process=not in_process, extend=spec.extend, verbose=True)
    try:
        output = output_path(config)
        # Without the lock, a second job would change the files under the first.
        with lock_folder(StoragePath.of(spec.root), console.log):
            check = _finished_search if spec.command == "tune" else _finished_run
            if spec.restart or not (result := check(config, spec, output)):
                with _unpacked(folder, output, console.log):
                    return (tune.tune if spec.command == "tune" else run.run)(config, options, console)
            if edited := _edited(inputs_of(spec, files), output):
                names = abbreviated_list(edited)
                console.log(f"Warning: Changed since this {spec.kind} finished: {names}. --restart trains again.")
            if isinstance(result, Result):
                return run.report_finished(config, result, console)
            console.log(f"This search has already finished; --restart searches again.\n{result}")
            _catch_up_on_search(config, output, console)
            return result
    except InputError as error:
        if error.key is None:
            raise
        origins = Origins(None, spec.lines, tuple(spec.overridden), spec.config_file)
        raise InputError(f"{origins.place(error.key)}: {error}") from None


def _finished_run(config: Config, spec: JobSpec, output: StoragePath) -> Result | None:
    """The result, if the output holds this run and it has finished. Another run is refused."""
    if not (folder := RunFolder(output)).has_progress:
        return None
    folder.read_plan()  # refuses a newer format by name
    stored = folder.read_config(as_written=True)
    is_longer = spec.extend and stored.training.duration != config.training.duration
    earlier = find_stored_run(
        replace_settings(config, {"training.duration": str(stored.training.duration)}) if is_longer else config
    )
    _check_same_paths(stored, config, spec, output)
    return earlier.finished if earlier and not is_longer else None


def _finished_search(config: Config, spec: JobSpec, output: StoragePath) -> TuneResult | None:
    """The result, if the output holds this search and it has finished. Another search is refused."""
    tune.check_same_search(config)
    if not (earlier := (folder := SearchFolder(output)).read()):
        return None
    _check_same_paths(earlier[0], config, spec, output)
    # One with another budget goes on, and so does one that began again after its result.
    has_ended = folder.result.exists() and folder.result.modified() >= folder.config.modified()
    if not has_ended or earlier[0].tune.budget != config.tune.budget:
        return None
    return TypeAdapter(TuneResult).validate_python(read_versioned(folder.result))


def _catch_up_on_search(config: Config, output: StoragePath, console: Console) -> None:
    """Send a finished search to its trackers. `tune` would, but cannot be called without the search's files."""
    if config.tracking.trackers:
        check_trackers(config.tracking)
        with (
            lock_output(SearchFolder(output).path, console.log),
            TrackerProcesses(config, console.log, is_search=True) as tracking,
        ):
            tracking.is_catching_up = True
            tracking.begin()


def _check_same_paths(stored: Config, config: Config, spec: JobSpec, output: StoragePath) -> None:
    """Refuse a config that names other uploaded files than the stored one, unless the whole project has moved."""
    # In a bucket, a run takes a file of the same name for the old one if that is gone, as on a new cluster it is.
    if output.local:
        return
    inputs, before, changes = read_inputs(output), _with_each_source(stored), {}
    for key, value in _with_each_source(config).items():
        if f"/{SUBMITTED}/" in str(value) and isinstance(value, str) and isinstance(before.get(key), str):
            was, now = original_path(str(before[key])), original_path(value)
            has_moved = inputs and os.path.relpath(was, inputs.folder) == os.path.relpath(now, spec.working_folder)
            if was != now and not has_moved and key != "task.import_from":
                changes[key] = (was, now)
    if changes:
        raise InputError(describe_differences(output, spec.kind, changes))


def _with_each_source(config: Config) -> dict[str, object]:
    """The dotted settings, with one more for each source of a mixture."""
    sources = config.data.train if isinstance(config.data.train, list) else []
    return flatten(config.model_dump()) | {f"data.train:{source.name}": source.path for source in sources}


def _edited(now: dict[str, str], output: StoragePath) -> list[str]:
    """The files whose contents have changed since the run was given them, and then those that are new or gone."""
    before = inputs.files if (inputs := read_inputs(output)) else now
    return [name for name in now if before.get(name, now[name]) != now[name]] + sorted(before.keys() ^ now.keys())


@contextmanager
def _unpacked(folder: Path, output: StoragePath, log: Log) -> Iterator[None]:
    """Unpack the bundle, keeping what it replaces in earlier/. An error before the run has begun undoes that."""
    spec, files = read_bundle(folder)
    root, inputs, began = Path(spec.root), read_inputs(output), _start_times(output)
    backup = Path(str(RunFolder(root.parent).new_archive("-files")), SUBMITTED)
    if spec.restart:
        _move_contents(root, backup)
    elif RunFolder(output).has_progress or SearchFolder(output).read():
        bundle.back_up_replaced(folder, backup)
    try:
        bundle.unpack(folder)
        _write_inputs(output, RunInputs(inputs_of(spec, files), spec.working_folder))
        os.chdir(spec.root + spec.working_folder)
        yield
    except BaseException:
        if _start_times(output) == began:
            if backup.exists():
                _undo(root, backup, spec.restart)
            _write_inputs(output, inputs)
        raise
    finally:
        if backup.exists():
            log(f"The earlier submission's files that this one replaced are in {backup}")


def _undo(root: Path, backup: Path, was_moved: bool) -> None:
    if was_moved:
        for entry in _contents(root):
            entry.unlink() if entry.is_symlink() else StoragePath.of(entry).remove()
        _move_contents(backup, root)
    else:
        bundle.restore_backup(backup, root)
    shutil.rmtree(backup.parent)


def _move_contents(source: Path, target: Path) -> None:
    move({StoragePath.of(entry): StoragePath.of(target / entry.name) for entry in _contents(source)})


def _contents(root: Path) -> list[Path]:
    return [entry for entry in root.iterdir() if entry.name != LOCK_FILE]


def _start_times(output: StoragePath) -> list[float | None]:
    """The times of the files that a run or a search rewrites once nothing more can be refused."""
    marks = (RunFolder(output).plan, SearchFolder(output).config)
    return [mark.modified() if mark.exists() else None for mark in marks]


def read_inputs(output: StoragePath) -> RunInputs | None:
    if not (output / _INPUTS).exists():
        return None
    values = read_versioned(output / _INPUTS)
    return RunInputs(values["files"], values["folder"])


def _write_inputs(output: StoragePath, inputs: RunInputs | None) -> None:
    if inputs:
        write_versioned(output / _INPUTS, inputs._asdict())
    else:
        (output / _INPUTS).remove()

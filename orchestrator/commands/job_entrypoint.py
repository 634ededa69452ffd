"""What a submitted job does on the cluster's head."""

import os
from pathlib import Path

from pydantic import TypeAdapter

from orchestrator.commands import run, tune
from orchestrator.commands.resume import find_stored_run
from orchestrator.config.differences import SUBMITTED, original_path, refusal
from orchestrator.config.loading import Origins, flatten, load_config, replace_settings
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.launch.job import Options
from orchestrator.launch.jobs.bundle import CONFIG, JobSpec, earlier_inputs, inputs_of, read_bundle, unpacked
from orchestrator.reporting.console import Console
from orchestrator.reporting.trackers.processes import TrackerProcesses
from orchestrator.reporting.trackers.tracker import check_trackers
from orchestrator.storage.locks import lock_folder
from orchestrator.storage.paths import StoragePath
from orchestrator.store.formats import read_versioned
from orchestrator.store.records import Result
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder
from orchestrator.store.trials import TuneResult


def carry_out(bundle: Path, console: Console, in_process: bool = False) -> Result | TuneResult:
    """A submission that is refused, or has nothing left to train, leaves the files of the run that is there."""
    order, files = read_bundle(bundle)
    config, _ = load_config(bundle / CONFIG)
    options = Options(in_process, order.restart, owns_process=not in_process, extend=order.extend)
    try:
        output = StoragePath.from_user(config.output, "output", "output")
        with lock_folder(
            StoragePath.of(order.root), console.log
        ):  # or a second job would change the files under the first
            check = _finished_search if order.command == "tune" else _finished_run
            if order.restart or not (result := check(config, order, output)):
                with unpacked(bundle, output, console.log):
                    return (tune.tune if order.command == "tune" else run.run)(config, options, console)
            if edited := _edited(inputs_of(order, files), output):
                names = abbreviated_list(edited)
                console.log(f"Warning: Changed since this {order.kind} finished: {names}. --restart trains again.")
            if isinstance(result, Result):
                return run.run(config, options, console)
            console.log(f"This search has already finished; --restart searches again.\n{result}")
            _catch_up_on_search(config, output, console)
            return result
    except InputError as error:
        if error.key is None:
            raise
        origins = Origins(None, order.lines, tuple(order.overridden), order.config_file)
        raise InputError(f"{origins.place(error.key)}: {error}") from None


def _finished_run(config: Config, order: JobSpec, output: StoragePath) -> Result | None:
    """It refuses another run."""
    if not (folder := RunFolder(output)).has_progress:
        return None
    folder.read_plan()  # refuses a newer format by name
    stored = folder.read_config()
    is_longer = order.extend and stored.training.duration != config.training.duration
    earlier = find_stored_run(
        replace_settings(config, {"training.duration": str(stored.training.duration)}) if is_longer else config
    )
    _check_same_paths(stored, config, order, output)
    return earlier.finished if earlier and not is_longer else None


def _finished_search(config: Config, order: JobSpec, output: StoragePath) -> TuneResult | None:
    """It refuses another search. One with another budget goes on, and so does one that began again after its result."""
    tune.check_same_search(config)
    if not (earlier := (folder := SearchFolder(output)).read()):
        return None
    _check_same_paths(earlier[0], config, order, output)
    has_ended = folder.result.exists() and folder.result.modified() >= folder.config.modified()
    if not has_ended or earlier[0].tune.budget != config.tune.budget:
        return None
    return TypeAdapter(TuneResult).validate_python(read_versioned(folder.result))


def _catch_up_on_search(config: Config, output: StoragePath, console: Console) -> None:
    """As `tune` would, which cannot be called without the files that the search was given."""
    if config.tracking.trackers:
        check_trackers(config.tracking)
        with (
            lock_folder(SearchFolder(output).path, console.log),
            TrackerProcesses(config, console.log, is_search=True) as tracking,
        ):
            tracking.is_catching_up = True
            tracking.begin()


def _check_same_paths(stored: Config, config: Config, order: JobSpec, output: StoragePath) -> None:
    """In a bucket a run takes a file of the same name for the old one, moved, if that is gone: as here it may be."""
    if output.local:
        return
    inputs, before, changes = earlier_inputs(output), flatten(stored.model_dump()), {}
    for key, value in flatten(config.model_dump()).items():
        if f"/{SUBMITTED}/" in str(value) and isinstance(value, str) and isinstance(before.get(key), str):
            was, now = original_path(before[key]), original_path(value)
            has_moved = inputs and os.path.relpath(was, inputs.folder) == os.path.relpath(now, order.working_folder)
            if was != now and not has_moved and key != "task.import_from":
                changes[key] = (was, now)
    if changes:
        raise InputError(refusal(output, order.kind, changes))


def _edited(now: dict[str, str], output: StoragePath) -> list[str]:
    """Those with other contents, and then those that are new or gone."""
    before = inputs.files if (inputs := earlier_inputs(output)) else now
    return [name for name in now if before.get(name, now[name]) != now[name]] + sorted(before.keys() ^ now.keys())

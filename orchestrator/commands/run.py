"""`run`: check everything that can be checked, then train, and record how it ended."""

import signal
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.commands.convergence import with_train_longer
from orchestrator.commands.resume import StoredRun, extend, find_stored_run
from orchestrator.config.schema import Config
from orchestrator.environment import preload
from orchestrator.errors import InputError, Interrupted, TrainingError
from orchestrator.formatting import short_paths
from orchestrator.launch.job import Job, Options
from orchestrator.launch.sites import Site, local_devices, open_site
from orchestrator.reporting.console import Console, suppress_stdout
from orchestrator.reporting.data_summary import not_yet_shown
from orchestrator.reporting.environment import EnvironmentLog
from orchestrator.reporting.reporter import Reporter, describe_result
from orchestrator.reporting.trackers.processes import TrackerProcesses, catch_up
from orchestrator.reporting.trackers.tracker import check_trackers
from orchestrator.signals import StopSignals
from orchestrator.storage.logs import Mirror
from orchestrator.storage.retry import StorageFailure, retry_io
from orchestrator.store.records import Plan, Result, result_of
from orchestrator.store.run_folder import RunFolder, lock_output, output_path

if TYPE_CHECKING:
    from orchestrator.planning.task_info import TaskInfo

# torch is imported inside functions here, so that a refusal is quick, and so that the seconds which it
# takes overlap with the Ray process's own imports.


@dataclass(frozen=True)
class _Ready:
    """A run that has passed all checks."""

    plan: Plan
    info: "TaskInfo"
    train: Callable[[Reporter, StopSignals], Result]


def run(config: Config, options: Options, console: Console) -> Result:
    folder = RunFolder(output_path(config))
    check_trackers(config.tracking)
    if options.extend:
        if options.restart:
            raise InputError("Give --extend or --restart, not both: one continues the run, the other starts again.")
        extend(config, console)
    if not options.restart and (earlier := find_stored_run(config)) and earlier.finished:
        report_finished(config, earlier.finished, console)
        for warning in earlier.changes_since_it_finished(config):
            console.log(f"Warning: {warning}")
        return earlier.finished

    with lock_output(folder.path, console.log) as lock, ExitStack() as stack:
        folder = RunFolder(lock.folder)
        folder.check_nothing_foreign()
        earlier = None if options.restart else find_stored_run(config)
        if options.in_process:
            stack.enter_context(console.pause_bar_on_breakpoint())
            ready = _prepare_in_process(config, options, earlier, folder, stack)
        else:
            leftovers = stack.enter_context(ExitStack())  # closed once Ray has ended
            site = (options.open_site or open_site)(config.resources, options.owns_process, lock.descriptor)
            stack.enter_context(site.ray)
            ready = _prepare_on_ray(config, options, earlier, site, folder, leftovers)

        if options.restart and folder.has_progress:
            console.log(f"The earlier run is now in {short_paths(str(folder.archive()))}")
        changes = earlier.code_warnings(config, ready.info.code) if earlier else []
        write = partial(folder.record, config, ready.plan, ready.info.data_state, ready.info.code)
        record = partial(retry_io, f"record the run in {folder.path}", write, console.log)
        if earlier is None:
            record()
            folder.remove_failed_starts(console.log)
        folder.remove_result(console.log)
        # A resume records its code and plan only once they have loaded the checkpoint.
        reporter = Reporter(ready.plan, folder, console, record if earlier else None, options.verbose)
        reporter.restarts += folder.read_restarts() if earlier else []
        with (
            closing(reporter),
            StopSignals() as signals,
            TrackerProcesses(config, reporter.log) as tracking,
            EnvironmentLog(folder, config, ready.info.code.values()) as environment,
        ):
            reporter.listeners += [environment, tracking]
            _introduce(config, ready, reporter, changes, is_resumed=earlier is not None)
            start = "" if options.in_process else "Starting the workers. "
            ray_log = "" if options.in_process else f", and Ray's own messages to {folder.ray_log.name}"
            where = f"{start}The details go to {short_paths(str(folder.log))}"
            reporter.log_detail(where + ray_log, where)
            return _train_and_record(config, ready, folder, reporter, signals)


def _introduce(config: Config, ready: _Ready, reporter: Reporter, changes: list[str], is_resumed: bool) -> None:
    from orchestrator.planning.explanation import overview

    about_the_data = [] if is_resumed else not_yet_shown(ready.info.description, config.output)
    reporter.log_detail("\n".join(ready.plan.explanation), "\n".join(overview(config, ready.plan, about_the_data)))
    for warning in dict.fromkeys([*ready.plan.warnings, *changes]):
        reporter.log(f"Warning: {warning}")


def report_finished(config: Config, result: Result, console: Console) -> Result:
    console.log(f"This run has already finished; --restart trains it again.\n{describe_result(result)}")
    catch_up(config, console.log)
    return result


def _prepare_in_process(
    config: Config, options: Options, earlier: StoredRun | None, folder: RunFolder, stack: ExitStack
) -> _Ready:
    if options.owns_process:
        preload("orchestrator.launch.in_process")
    import torch

    from orchestrator.commands.sizing import with_memory
    from orchestrator.compat import COMPILER
    from orchestrator.data.seeding import preserve_rng_state
    from orchestrator.launch.in_process import torch_device, train_in_process
    from orchestrator.planning.explanation import explain_plan
    from orchestrator.planning.preflight import check_can_compile
    from orchestrator.planning.task_info import inspect_task, load_new_task

    alone = on_one_worker(config)
    devices = local_devices(alone.resources, options.owns_process)
    check_can_compile(config, devices.kind)
    if isinstance(config.resources.gpus, list) and not options.owns_process:  # no mask keeps "cuda" from meaning GPU 0
        stack.enter_context(torch.cuda.device(torch_device(devices)))
    stack.enter_context(preserve_rng_state())
    if config.training.reproducible:  # as a worker imports the task
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
    task = earlier.reopen(config) if earlier else load_new_task(config)
    info = inspect_task(task, config)
    plan = explain_plan(alone, info, devices, earlier.plan if earlier else None)
    plan = with_memory(task, alone, plan, devices, only_if_large=True)

    def train(reporter: Reporter, signals: StopSignals) -> Result:
        if options.owns_process:
            with suppress(ImportError):
                preload(COMPILER)  # as torch's first optimizer is about to
        job = Job(
            config, plan, info.folders, info.data_state, Path.cwd(), None, folder.path.fence, profile=options.profile
        )
        return train_in_process(job, task, devices, reporter, signals)

    return _Ready(plan, info, train)


def _prepare_on_ray(
    config: Config, options: Options, earlier: StoredRun | None, site: Site, folder: RunFolder, stack: ExitStack
) -> _Ready:
    from orchestrator.commands.sizing import with_memory
    from orchestrator.data.seeding import preserve_rng_state
    from orchestrator.launch.consistency import driver_fingerprint, write_marker
    from orchestrator.planning.explanation import explain_plan
    from orchestrator.planning.preflight import check_can_compile
    from orchestrator.planning.task_info import inspect_task, load_new_task

    check_workers_can_import(config)
    devices = site.devices()
    if not site.is_shared:  # a cluster's workers check their own hosts
        check_can_compile(config, devices.kind)
    with preserve_rng_state(), suppress_stdout():  # rank 0 is about to print the same
        info = inspect_task(task := earlier.reopen(config) if earlier else load_new_task(config), config)
    plan = explain_plan(config, info, devices, earlier.plan if earlier else None)
    plan = with_memory(task, config, plan, devices, only_if_large=True)

    def train(reporter: Reporter, signals: StopSignals) -> Result:
        fingerprint = None
        if site.has_other_hosts:
            marker = stack.enter_context(write_marker(folder))
            fingerprint = driver_fingerprint(config, info.code, marker, info.data_state)
        site.start(devices, stack.enter_context(closing(Mirror(folder.ray_log))).path)
        job = Job(
            config,
            plan,
            info.folders,
            info.data_state,
            Path.cwd(),
            fingerprint,
            folder.path.fence,
            profile=options.profile,
        )
        return site.ray.train(job, reporter, signals)

    return _Ready(plan, info, train)


def check_workers_can_import(config: Config) -> None:
    if config.task.name.startswith("__main__:") and not config.task.import_from:
        message = "task.name: only the Python API can send __main__ to workers. Name the class as file.py:Class."
        raise InputError(message, key="task.name")


def on_one_worker(config: Config) -> Config:
    return config.model_copy(update={"resources": config.resources.model_copy(update={"workers": 1, "address": None})})


def _train_and_record(
    config: Config, ready: _Ready, folder: RunFolder, reporter: Reporter, signals: StopSignals
) -> Result:
    ending: InputError | TrainingError | Interrupted | None = None
    try:
        result = ready.train(reporter, signals)
    except Interrupted as interruption:
        ending, reason = interruption, "a signal ended it without a new checkpoint"
        result = result_of("interrupted", reason, reporter.state, reporter.plan, str(folder.path))
    except (InputError, TrainingError) as error:
        ending, result = error, result_of("failed", str(error), reporter.state, reporter.plan, str(folder.path))
    result = replace(result, restarts=reporter.restarts, usage=reporter.usage or result.usage)
    result = with_train_longer(result, config, reporter.state, folder, ready.info.has_scheduler)
    try:
        folder.write_result(result := folder.with_checksum(result, reporter.log), reporter.log)
    except StorageFailure as failure:
        if result.status != "failed":  # otherwise the first cause is the one to tell
            ending, result = failure, replace(result, status="failed", reason=str(failure))

    if result.status == "failed":
        ending = ending or TrainingError(f"Training failed: {result.reason}.")
        reporter.write(str(ending))
    else:
        reporter.log_result(result)
    if result.is_finished:
        return result
    ending = ending or Interrupted(signals.received or signal.SIGINT)
    if not isinstance(ending, InputError):
        ending.result = result
    raise ending

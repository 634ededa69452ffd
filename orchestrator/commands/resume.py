"""The run that is already in an output folder: resuming it, and making it longer with `run --extend`."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config.differences import describe_differences, differences
from orchestrator.config.loading import replace_settings, source_folders
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.planning.devices import Devices
from orchestrator.planning.schedule import Schedule
from orchestrator.reporting.console import Console, suppress_stdout
from orchestrator.storage.paths import StoragePath, copy_file, copy_tree
from orchestrator.storage.retry import retry_io
from orchestrator.store.records import Plan, Result
from orchestrator.store.run_folder import RunFolder, lock_output, output_path
from orchestrator.tasks.user_code import user_code_errors

if TYPE_CHECKING:
    from orchestrator.tasks.loading import LoadedTask


_KEY = "training.duration"


@dataclass(frozen=True)
class StoredRun:
    """What a new command needs to know of the run that is in its output."""

    plan: Plan
    data_state: dict[str, Any] | None
    result: Result | None
    folder: RunFolder

    @property
    def finished(self) -> Result | None:
        return self.result if self.result and self.result.is_finished else None

    def reopen(self, config: Config, estimate: bool = False) -> "LoadedTask":
        from orchestrator.tasks.loading import LoadedTask  # only now, since it imports torch

        return LoadedTask(config, source_folders(config), self.data_state, estimate=estimate)

    def code_warnings(self, config: Config, code: Mapping[Path, Path] | None) -> list[str]:
        if not (files := abbreviated_list(self.folder.changed_code(config, code))):
            return []
        if self.finished:
            return [f"Changed since this run finished: {files}. Its result is from before; --restart trains again."]
        return [
            f"Changed since this run last trained: {files}. It continues with the new code; earlier/ keeps the old."
        ]

    def changes_since_it_finished(self, config: Config) -> list[str]:
        """Warnings of all that would stop a resume, or that a resume would warn of."""
        from orchestrator.data.seeding import preserve_rng_state  # only now, since these import torch
        from orchestrator.planning.samples import check_samples
        from orchestrator.tasks.traces import diverting_writes

        code = None
        try:
            with (
                preserve_rng_state(),
                suppress_stdout(),
                user_code_errors("Reading the data"),
                nullcontext() if config.task.is_built_in else diverting_writes(_would_overwrite),
                self.reopen(config).scratch() as loaded,
            ):
                loaded.optimizer_class()
                loaded.examples("train")  # here a built-in task compares all its splits
                code = loaded.code.files([config.task.name, config.optimizer.name])
                warnings = [] if config.task.is_built_in else check_samples(loaded, config, code)[1]
        except InputError as error:
            warnings = [f"This result may not hold for the data and code as they are now. {error}"]
        return self.code_warnings(config, code) + warnings


def _would_overwrite(file: str | Path, mode: str) -> bool:
    """Whether opening the file would change an existing one, such as the task's log of a finished run."""
    return mode.strip("bt") in ("w", "a") and os.path.isfile(file)  # noqa: PTH113


class DifferentRun(InputError):
    """The folder holds a run of another config."""


def find_stored_run(config: Config) -> StoredRun | None:
    """Find the run that `config` would go on with. One that never took a step has nothing to protect."""
    folder = RunFolder(output_path(config))
    if not folder.has_progress:
        return None
    plan = folder.read_plan()  # first, since a newer format may have settings that we lack
    if changes := differences(folder.read_config(as_written=True), config):
        raise DifferentRun(describe_differences(folder.path, "run", changes))
    return StoredRun(plan, folder.read_data_state(), folder.read_result(), folder)


def extend(config: Config, console: Console) -> None:
    """Record the config's longer duration in the run. If it is there already, the same command just resumes."""
    from orchestrator.data.seeding import preserve_rng_state  # only now, since these import torch
    from orchestrator.planning.plan import resolve
    from orchestrator.planning.task_info import inspect_task
    from orchestrator.store.checkpoints import newest_checkpoint

    folder = RunFolder(output_path(config))
    if not folder.has_progress:
        raise InputError(f"--extend: {folder.path} holds no run to extend. Check output, or leave the flag out.")
    with lock_output(folder.path, console.log) as lock:
        folder = RunFolder(lock.folder)
        folder.read_plan()  # refuses a newer format by name
        if (was := folder.read_config().training.duration) == config.training.duration:
            return
        earlier = find_stored_run(shorter := replace_settings(config, {_KEY: str(was)}))
        assert earlier is not None
        state = newest_checkpoint(folder).state
        if state.stopped_because:
            raise InputError(
                f"--extend: this run stopped at step {state.step:,} because {state.stopped_because}, and would stop "
                f"there again. Start another from its weights, with task.init_from={folder.path} and a new output."
            )
        with preserve_rng_state(), suppress_stdout():
            info = inspect_task(earlier.reopen(config), config)
        # The stored plan is already the longer one where an earlier try was cut off before it wrote the config.
        devices = Devices(earlier.plan.workers, earlier.plan.device)
        before, plan = (resolve(each, info, devices, earlier.plan) for each in (shorter, config))
        if plan.total_steps <= before.total_steps:
            raise InputError(
                f"{_KEY}: --extend needs more than the {was:,} of the run in {folder.path}. "
                f"That is {before.total_steps:,} steps, and this is {plan.total_steps:,}.",
                key=_KEY,
            )
        if earlier.finished:
            aside = folder.new_archive("-before-extension")
            retry_io(f"copy the finished run to {aside}", lambda: _copy_finished_run(folder, aside), console.log)
            console.log(f"The finished run's model and result are kept in {aside}")
        folder.remove_result(console.log)
        account = _describe_extension(Schedule(shorter, before), Schedule(config, plan), plan, state.step)
        if info.has_scheduler or config.optimizer.schedule == "plateau":
            account = (
                f"Extending the run from {before.total_steps:,} steps to {plan.total_steps:,}. A plateau scheduler "
                "continues from where it was, and any other as in a run of the new length. The weights may differ from "
                "those of a run that had this length from the start."
            )
        # The code and the samples stay as they were, so that the resume warns of what has changed.
        doing = f"record the extension in {folder.path}"
        retry_io(doing, lambda: folder.write_plan(replace(plan, explanation=[account])), console.log)
        retry_io(doing, lambda: folder.write_config(config), console.log)
        console.log(account)


def _copy_finished_run(folder: RunFolder, aside: StoragePath) -> None:
    copy_tree(folder.code, aside / folder.code.name)
    for file in (folder.plan, folder.config, folder.data_state, folder.metrics, folder.model, folder.result):
        if file.exists():
            copy_file(file, aside / file.name)


def _describe_extension(before: Schedule, after: Schedule, plan: Plan, done: int) -> str:
    last, then = plan.lr * before.lr.factor(done), plan.lr * after.lr.factor(done + 1)
    # Two schedules that agree at both ends have the same warm-up, and neither has begun to decay.
    if all(before.lr.factor(step) == after.lr.factor(step) for step in (1, done)):
        outcome = "It was the same so far, so the weights will be those of a run that had this length from the start."
    else:
        outcome = (
            f"So it goes from {last:.3g} at step {done:,} to {then:.3g} at the next. The steps so far had other "
            "learning rates, so the weights will differ from a run that had this length from the start."
        )
    return (
        f"Extending the run from {before.total_steps:,} steps to {after.total_steps:,}. From step {done + 1:,} on, "
        f"the learning rate is that of a run of the new length. {outcome}"
    )

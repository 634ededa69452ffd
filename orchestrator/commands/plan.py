"""`plan`: what `run` would do and why, without starting Ray or touching the output."""

from dataclasses import replace

import torch

from orchestrator.commands.resume import DifferentRun, find_stored_run
from orchestrator.commands.sizing import with_memory
from orchestrator.config.resources import ResourcesConfig
from orchestrator.config.schema import Config
from orchestrator.data.seeding import preserve_rng_state
from orchestrator.environment import in_slurm_job
from orchestrator.errors import InputError
from orchestrator.planning.devices import Devices, choose_local
from orchestrator.planning.explanation import explain_plan
from orchestrator.planning.gpus import installed_gpus
from orchestrator.planning.preflight import check_can_compile, check_torch_suits
from orchestrator.planning.task_info import inspect_task, load_new_task
from orchestrator.store.records import Plan
from orchestrator.tasks.builtin import NO_ROWS_TO_SHOW, BuiltInTask


def plan(config: Config, devices: Devices | None = None, rows: int = 0) -> Plan:
    """Plan a run. `devices` stands in for those of this machine, or of `resources.address`.

    `rows` is the number of training rows to show at the end of the explanation.
    """
    if rows and not config.task.is_built_in:
        raise InputError(NO_ROWS_TO_SHOW)
    try:
        earlier, notes = find_stored_run(config), []
    except DifferentRun:
        earlier, notes = None, [f"{config.output} holds a run with other settings, so this needs --restart."]
    if earlier:
        then = "has finished, so `run` would only print its result" if earlier.finished else "would be resumed"
        notes.append(f"The run in {config.output} {then}.")
    with preserve_rng_state():
        task = earlier.reopen(config, estimate=True) if earlier else load_new_task(config, estimate=True)
        info = inspect_task(task, config)
    if rows and isinstance(task.task, BuiltInTask):
        notes += [f"\n{title}\n{text}" for title, text in task.task.show_rows(rows).items()]
    devices = devices or _devices(config)
    made = with_memory(task, config, explain_plan(config, info, devices, earlier.plan if earlier else None), devices)
    warnings = earlier.code_warnings(config, info.code) if earlier else []
    return replace(made, explanation=made.explanation + notes, warnings=made.warnings + warnings)


def _has_named_gpus(resources: ResourcesConfig) -> bool:
    """Whether this machine has enough GPUs of the kind that is named."""
    kind = str(resources.accelerator).partition("-")[0].lower()
    return sum(kind in gpu.name.lower() for gpu in installed_gpus()) >= (resources.min_workers or 1)


def _devices(config: Config) -> Devices:
    resources = config.resources
    if in_slurm_job():
        from orchestrator.launch.slurm.allocation import predict_devices

        if devices := predict_devices(resources, torch.backends.cuda.is_built()):
            return devices
    if (
        resources.address is None
        and resources.accelerator
        and resources.gpus == "auto"
        and not _has_named_gpus(resources)
    ):
        assumed = f"This machine lacks those {resources.accelerator} GPUs. The plan is for one that has them."
        return Devices(resources.max_workers or 1, "cuda", warnings=(assumed,))
    if resources.address is None:
        devices = choose_local(resources, torch.backends.cuda.is_built())
        try:
            check_torch_suits(devices.gpus)
            check_can_compile(config, devices.kind)
        except InputError as error:  # the plan may be for another machine
            return replace(devices, warnings=(*devices.warnings, f"On this machine, `run` would stop. {error}"))
        return devices
    workers = resources.max_workers or 1
    if resources.gpus == "none":
        return Devices(workers, "cpu")
    assumed = "has GPUs" if resources.workers != "auto" else "has 1 GPU; `run` starts one worker for each that it has"
    return Devices(workers, "cuda", warnings=(f"The cluster was not asked. This assumes that it {assumed}.",))

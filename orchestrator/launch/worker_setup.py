"""What a worker does before it trains."""

import asyncio
import os
from pathlib import Path

import torch

from orchestrator.environment import USERS_HOME, USERS_THREADS, on_private_ray
from orchestrator.launch.consistency import check_fingerprint, check_same_examples
from orchestrator.launch.job import Job
from orchestrator.machine import core_count, keep_freed_memory
from orchestrator.planning.preflight import check_can_compile
from orchestrator.signals import let_children_be_terminated
from orchestrator.storage.buckets import borrow_credentials
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.user_code import has_code, unpack_code


def set_up_process(job: Job, sharing: int) -> None:
    """Give the task the surroundings in which the user started the run. `sharing` processes share the cores."""
    let_children_be_terminated()
    asyncio.set_event_loop(asyncio.new_event_loop())  # a script's main thread has one without asking
    if job.plan.device == "cpu":
        keep_freed_memory()
    if job.working_folder.is_dir():
        os.chdir(job.working_folder)
    if on_private_ray():  # whose workers have the machine to themselves
        os.environ["HOME"] = os.environ[USERS_HOME]
        if not os.environ[USERS_THREADS]:
            torch.set_num_threads(max(core_count() // sharing, 1))
    elif (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():  # as Ray has set it, too late for a fork
        torch.set_num_threads(int(threads))
    if job.config.training.reproducible:  # already, since the task's module may compute something as it is imported
        torch.set_num_threads(1)
    if fingerprint := job.fingerprint:
        borrow_credentials(fingerprint.variables)
        check_fingerprint(job.config, fingerprint)
        check_can_compile(job.config, job.plan.device)
        fetch_code(job)


def fetch_code(job: Job) -> None:
    """Point the job at the driver's code, if this host lacks the project or has another version of it."""
    if job.fingerprint and not has_code(job.fingerprint.code, job.folders):
        import ray  # only now, since a search in the driver's process does without it

        shared = Path(ray.get_runtime_context().get_temp_dir()) if ray.is_initialized() else None
        job.folders[:] = [unpack_code(job.fingerprint.code, job.folders, shared)]


def load_job_task(job: Job) -> LoadedTask:
    fetch_code(job)
    loaded = LoadedTask(job.config, job.folders, job.data_state)
    loaded.shard_lengths.is_on_a_worker = True
    if job.fingerprint and not job.config.task.is_built_in:
        with loaded.scratch() as scratch:
            check_same_examples(scratch, (job.data_state or {}).get("samples", {}), job.fingerprint)
    return loaded.with_validation_subset(job.plan.validation_examples) if job.is_sample else loaded

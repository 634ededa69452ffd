"""`jobs`: looking at submitted jobs, following one, and stopping one.

`submit`: look at what the cluster has, send what it lacks, and start the job.
"""

import os
import re
import shlex
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from orchestrator.config.loading import Origins, flatten, parse_overrides
from orchestrator.config.schema import Config
from orchestrator.config.yaml_io import read_document
from orchestrator.errors import InputError, Interrupted
from orchestrator.formatting import abbreviated_list, counted, table
from orchestrator.launch.jobs import client, paths, requirements
from orchestrator.launch.jobs.bundle import WORKER_HOOK, JobSpec, write_bundle
from orchestrator.launch.jobs.client import Dashboard, JobRecord, Transcript, labels_for, look_at_head
from orchestrator.launch.jobs.packaging import Packed, UploadPlan
from orchestrator.launch.jobs.paths import Head
from orchestrator.launch.jobs.requirements import (
    RequirementsFile,
    job_variables,
    our_requirements,
    read_requirements,
    trackers_variables_left_here,
)
from orchestrator.reporting.console import Console
from orchestrator.storage.paths import StoragePath

_LAST_LINES = 5
_POLL_SECONDS = 0.5

_INCIDENTAL = (".yaml", ".yml", ".md", ".log", ".out", ".err")
_MAX_LISTED = 20


def list_jobs(dashboard: Dashboard, console: Console) -> dict[str, Any]:
    jobs = list(dashboard.jobs())
    rows = [[job.id, str(job.command), _state(job), _local(job.started), str(job.output)] for job in jobs]
    lines = table(["job", "command", "status", "submitted", "output"], rows)
    console.log("\n".join(lines) if jobs else f"No run or search has been submitted to {dashboard.address}.")
    return {"jobs": [asdict(job) for job in jobs]}


def status(dashboard: Dashboard, job: str, console: Console) -> dict[str, Any]:
    record, lines = dashboard.job(job), list[str]()
    client.read_the_rest(dashboard, job, transcript := Transcript(lines.append))
    ended = f", ended {_local(record.ended)}" if record.ended else ""
    console.log(f"Job {record.id}: {_state(record)}. Submitted {_local(record.started)}{ended}.")
    if record.output:
        console.log(f"Output: {record.output}")
    for line in lines[-_LAST_LINES:]:
        console.log(f"  {line}")
    _say_problem(record, console)
    return asdict(record) | {"result": transcript.result}


def logs(dashboard: Dashboard, job: str, console: Console) -> None:
    record = dashboard.job(job)
    Transcript(console.log).finish(dashboard.log(job))
    _say_problem(record, console)


def follow(dashboard: Dashboard, job: str, console: Console) -> tuple[JobRecord, dict[str, Any]]:
    """Return the job once it is over, and what `run --json` or `tune --json` printed in it."""
    transcript = Transcript(console.log)
    try:
        record = client.follow(dashboard, job, transcript)
    except KeyboardInterrupt:
        console.log(f"\nThe job goes on without you.\n{how_to_go_on(dashboard, job)}")
        interruption = Interrupted(signal.SIGINT)
        interruption.result = {"job": job, "error": "Ctrl-C ended the following. The job goes on."}
        raise interruption from None
    _say_problem(record, console)
    ending = f"Job {job}: {_state(record)}."
    console.log(ending)
    without_a_result = {"error": record.problem or ending} if record.exit_code else asdict(record)
    return record, (transcript.result or without_a_result) | {"job": job}


def stop(dashboard: Dashboard, job: str, console: Console) -> dict[str, Any]:
    """Return once it has ended, so that the run can be submitted again at once."""
    if dashboard.job(job).is_over:
        console.log(f"Job {job} had already ended.")
    else:
        dashboard.stop(job)
        console.log(f"Asked job {job} to save and stop. Waiting for that; it stops also if you do not wait.")
        while not dashboard.job(job).is_over:
            time.sleep(_POLL_SECONDS)
    return status(dashboard, job, console)


def how_to_go_on(dashboard: Dashboard, job: str) -> str:
    return (
        f"To follow it: python -m orchestrator jobs logs {job} --follow --address {dashboard.address}\n"
        f"To save and stop: python -m orchestrator jobs stop {job} --address {dashboard.address}"
    )


def _say_problem(record: JobRecord, console: Console) -> None:
    if record.problem:
        console.log(f"Ray could not run the job. {record.problem}")


def _state(job: JobRecord) -> str:
    return f"failed (exit {job.exit_code})" if job.status == "failed" else job.status


def _local(moment: str | None) -> str:
    return datetime.fromisoformat(moment).astimezone().strftime("%Y-%m-%d %H:%M") if moment else ""


@dataclass(frozen=True)
class Options:
    overrides: Sequence[str] = ()
    tune: bool = False
    restart: bool = False
    extend: bool = False
    include: Sequence[str] = ()
    requirements: Path | None = None
    env: Sequence[str] = ()


def submit(config: Config, origins: Origins, options: Options, dashboard: Dashboard, console: Console) -> JobRecord:
    """Return the new job, or the one that is doing the very same already."""
    environment: dict[str, Any] = {"env_vars": job_variables(options.env)}
    ours = our_requirements(config, options.tune)
    users = read_requirements(options.requirements) if options.requirements else RequirementsFile()
    requirements.check_ray(dashboard.ray_version, [*ours, *users.requirements], dashboard.address)
    departure = Departure(config, origins, options)
    head = look_at_head(dashboard, departure.paths_to_ask_about, departure.paths_to_compare)
    requirements.check_python(head, dashboard.address)
    missing = requirements.lacking(head, ours, users.requirements, dashboard.address)
    order, packed = departure.pack(head)
    output = packed.values["output"]

    if missing:
        environment["pip"] = requirements.pip_lines(head, missing, users)
    if "://" in output:  # the nodes may then share no disk
        environment["worker_process_setup_hook"] = WORKER_HOOK
    python = "python" if missing else shlex.quote(head.python)  # Ray activates the environment that it makes
    name = re.sub(r"[^A-Za-z0-9]+", "-", output.partition("?")[0].rstrip("/").rpartition("/")[2]).strip("-")
    job = f"{name[:40] or order.command}-{uuid4().hex[:6]}"
    with tempfile.TemporaryDirectory() as folder:
        setting = [sorted(environment["env_vars"].items()), list(map(str, users.requirements)), users.options]
        digest = write_bundle(bundle := Path(folder, "job.zip"), order, packed.values, packed.files, setting)
        if running := _already_running(dashboard, output, None if options.restart else digest):
            console.log(f"Job {running.id} is already running this.")
            return running
        for note in filter(None, [requirements.other_versions(head), *describe(packed, bundle.stat().st_size)]):
            console.log(note)
        if missing:
            console.log(
                f"The cluster lacks {', '.join(requirements.names_of(missing))}, which pip installs for the job."
            )
        if left := trackers_variables_left_here(config.tracking.trackers, environment["env_vars"]):
            console.log(f"Not passed to the job's trackers: {', '.join(left)}. If they need one, name it with --env.")
        # With exec, the stop signal leaves no shell to die of it.
        entrypoint = f"exec {python} -m orchestrator jobs carry-out"
        environment["working_dir"] = str(bundle)
        dashboard.submit(job, entrypoint, environment, labels_for(order.command, output, digest))
    where = output if "://" in output else f"{output} on the cluster"
    console.log(f"Submitted job {job} to {dashboard.address}. Its results go to {where}.")
    return dashboard.job(job)


class Departure:
    """From a config on this machine to what the cluster is to run."""

    def __init__(self, config: Config, origins: Origins, options: Options) -> None:
        self._config, self._origins, self._options = config, origins, options
        self._name = origins.uri or str(origins.path)
        with StoragePath.of(self._name).local_copy() as file:
            self._file, document = str(file.resolve()), read_document(file)
        self._as_written = flatten(document.values) | document.texts | flatten(parse_overrides(options.overrides))
        self._luggage = UploadPlan(config, options.include, options.tune)
        written = [path for path in (config.output, config.data.cache) if path and "://" not in path]
        outputs = [place for path in written for place in paths.to_ask_about(path)]
        self.paths_to_ask_about = [self._file, *outputs, *self._luggage.paths_to_ask_about]
        self.paths_to_compare = self._luggage.paths_to_compare

    def pack(self, head: Head) -> tuple[JobSpec, Packed]:
        def written_to(key: str, path: str) -> str:
            return paths.written_to(path, str(self._as_written.get(key, "")), self._file, head)

        config, origins = self._config, self._origins
        output = written_to("output", config.output)
        packed = self._luggage.pack(head, root := paths.root_for(output, head))
        packed.values["output"] = output
        packed.values["data"]["cache"] = config.data.cache and written_to("data.cache", config.data.cache)
        resources = packed.values["resources"]
        resources["address"] = None  # a job joins the cluster that it runs on
        if isinstance(gpus := config.resources.gpus, list):  # numbers of this machine's cards
            resources |= {"gpus": "auto"} | ({"workers": len(gpus)} if resources["workers"] == "auto" else {})
        order = JobSpec(
            command="tune" if self._options.tune else "run",
            restart=self._options.restart,
            extend=self._options.extend,
            root=root,
            links=packed.links,
            incidental=[str(file) for file in packed.unasked if file.suffix in _INCIDENTAL],
            working_folder=str(Path.cwd()),
            config_file=self._name,
            lines=dict(origins.lines),
            overridden=list(origins.overridden),
        )
        return order, packed


def _already_running(dashboard: Dashboard, output: str, digest: str | None) -> JobRecord | None:
    for job, its_digest in dashboard.jobs().items():
        if job.output == output and not job.is_over:
            if its_digest == digest:
                return job
            raise InputError(
                f"Job {job.id} is using {output}, and this submission is not the same. Choose another output, or "
                f"stop that job first.\n{how_to_go_on(dashboard, job.id)}"
            )
    return None


def describe(packed: Packed, size: int) -> list[str]:
    among = f", with {abbreviated_list(packed.named)}" if packed.named else ""
    notes = [f"Sending this package and {counted(len(packed.files), 'file')} of yours ({size / 2**20:.1f} MiB){among}."]
    if packed.unasked:
        notes.append(f"These go since they lie beside your code: {_listed(packed.unasked)}.")
    for reason in dict.fromkeys(packed.left_behind.values()):
        paths = [path for path, why in packed.left_behind.items() if why == reason]
        notes.append(f"Not sent ({reason}): {_listed(paths)}. If the task reads one, name it with --include.")
    return notes + [f"{path} is not sent; using the cluster's {there}." for path, there in packed.replaced.items()]


def _listed(paths: list[Path]) -> str:
    shallow_first = sorted(paths, key=lambda path: len(path.parts))
    return abbreviated_list([os.path.relpath(path) for path in shallow_first], _MAX_LISTED)

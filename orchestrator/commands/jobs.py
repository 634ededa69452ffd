"""`submit` and `jobs`: starting a run or a search on a Ray cluster, and listing, following and stopping such jobs."""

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

from orchestrator.config.differences import SUBMITTED
from orchestrator.config.loading import Origins, flatten, parse_overrides
from orchestrator.config.schema import Config
from orchestrator.config.yaml_io import read_document
from orchestrator.errors import InputError, Interrupted
from orchestrator.formatting import abbreviated_list, counted, table
from orchestrator.launch.jobs import client, paths, requirements
from orchestrator.launch.jobs.bundle import WORKER_HOOK, JobSpec, write_bundle
from orchestrator.launch.jobs.client import Dashboard, JobRecord, LogReader, labels_for, probe_head
from orchestrator.launch.jobs.head_probe import HeadInfo
from orchestrator.launch.jobs.packaging import Upload, UploadPlan
from orchestrator.launch.jobs.requirements import RequirementsFile, read_requirements
from orchestrator.reporting.console import Console
from orchestrator.storage.buckets import is_uri
from orchestrator.storage.paths import StoragePath

_LAST_LINES, _MAX_LISTED, _POLL_SECONDS = 5, 20, 0.5
_INCIDENTAL = (".yaml", ".yml", ".md", ".log", ".out", ".err")


@dataclass(frozen=True)
class SubmitOptions:
    """The flags of `submit`."""

    overrides: Sequence[str] = ()
    tune: bool = False
    restart: bool = False
    extend: bool = False
    include: Sequence[str] = ()
    requirements: Path | None = None
    env: Sequence[str] = ()


class JobCommands:
    """The commands for one cluster. Each prints its text, and returns what `--json` shows."""

    def __init__(self, dashboard: Dashboard, console: Console) -> None:
        self._dashboard, self._address, self.log = dashboard, dashboard.address, console.log

    def submit(self, config: Config, origins: Origins, options: SubmitOptions) -> JobRecord:
        """Send what the cluster lacks and start the job, unless the very same is running already."""
        for warning in origins.warnings:
            self.log(f"Warning: {warning}")
        variables = requirements.job_variables(options.env)
        ours = requirements.our_requirements(config, options.tune)
        users = read_requirements(options.requirements) if options.requirements else RequirementsFile()
        requirements.check_ray(self._dashboard.ray_version, [*ours, *users.requirements], self._address)
        submission = Submission(config, origins, options)
        head = probe_head(self._dashboard, submission.paths_to_probe, submission.paths_to_compare)
        requirements.check_python(head, self._address)
        missing = requirements.missing_requirements(head, ours, users.requirements, self._address)
        spec, upload = submission.resolve(head)
        output = upload.values["output"]

        with tempfile.TemporaryDirectory() as folder:
            context = [sorted(variables.items()), list(map(str, users.requirements)), users.options]
            digest = write_bundle(bundle := Path(folder, "job.zip"), spec, upload.values, upload.files, context)
            if running := self._already_running(output, None if options.restart else digest):
                self.log(f"Job {running.id} is already running this.")
                return running
            for note in filter(None, [requirements.version_note(head), *describe(upload, bundle.stat().st_size)]):
                self.log(note)
            environment: dict[str, Any] = {"env_vars": variables, "working_dir": str(bundle)}
            if missing:
                environment["pip"] = requirements.pip_lines(head, missing, users)
                names = ", ".join(requirements.names_of(missing))
                self.log(f"The cluster lacks {names}, which pip installs for the job.")
            if is_uri(output):  # the nodes may then share no disk
                environment["worker_process_setup_hook"] = WORKER_HOOK
            if left := requirements.unpassed_tracker_variables(config.tracking.trackers, variables):
                self.log(f"Not passed to the job's trackers: {', '.join(left)}. If they need one, name it with --env.")
            python = "python" if missing else shlex.quote(head.python)  # Ray activates the environment that it makes
            # With exec, the stop signal leaves no shell to die of it.
            entrypoint = f"exec {python} -m orchestrator jobs carry-out"
            name = re.sub(r"[^A-Za-z0-9]+", "-", output.partition("?")[0].rstrip("/").rpartition("/")[2]).strip("-")
            job = f"{name[:40] or spec.command}-{uuid4().hex[:6]}"
            self._dashboard.submit(job, entrypoint, environment, labels_for(spec.command, output, digest))
        where = output if is_uri(output) else f"{output} on the cluster"
        self.log(f"Submitted job {job} to {self._address}. Its results go to {where}.")
        return self._dashboard.job(job)

    def list_jobs(self) -> dict[str, Any]:
        jobs = list(self._dashboard.jobs())
        rows = [[job.id, str(job.command), _state(job), _local_time(job.started), str(job.output)] for job in jobs]
        lines = table(["job", "command", "status", "submitted", "output"], rows)
        self.log("\n".join(lines) if jobs else f"No run or search has been submitted to {self._address}.")
        return {"jobs": [asdict(job) for job in jobs]}

    def status(self, job: str) -> dict[str, Any]:
        record, lines = self._dashboard.job(job), list[str]()
        client.read_whole_log(self._dashboard, job, reader := LogReader(lines.append))
        ended = f", ended {_local_time(record.ended)}" if record.ended else ""
        self.log(f"Job {record.id}: {_state(record)}. Submitted {_local_time(record.started)}{ended}.")
        if record.output:
            self.log(f"Output: {record.output}")
        for line in lines[-_LAST_LINES:]:
            self.log(f"  {line}")
        self._log_problem(record)
        return asdict(record) | {"result": reader.result}

    def logs(self, job: str) -> None:
        record = self._dashboard.job(job)
        LogReader(self.log).finish(self._dashboard.log(job))
        self._log_problem(record)

    def follow(self, job: str) -> tuple[JobRecord, dict[str, Any]]:
        """Print the log until the job ends. Return the job, and what `run --json` or `tune --json` printed in it."""
        try:
            record = client.follow(self._dashboard, job, reader := LogReader(self.log))
        except KeyboardInterrupt:
            self.log(f"\nThe job keeps running.\n{self.next_commands(job)}")
            interruption = Interrupted(signal.SIGINT)
            interruption.result = {"job": job, "error": "Stopped following the log. The job keeps running."}
            raise interruption from None
        self._log_problem(record)
        self.log(ending := f"Job {job}: {_state(record)}.")
        without_a_result = {"error": record.problem or ending} if record.exit_code else asdict(record)
        return record, (reader.result or without_a_result) | {"job": job}

    def stop(self, job: str) -> dict[str, Any]:
        """Stop the job and wait for its end, so that the run can be submitted again at once."""
        if self._dashboard.job(job).has_ended:
            self.log(f"Job {job} had already ended.")
        else:
            self._dashboard.stop(job)
            self.log(f"Asked job {job} to save and stop. Waiting for that; it stops also if you do not wait.")
            while not self._dashboard.job(job).has_ended:
                time.sleep(_POLL_SECONDS)
        return self.status(job)

    def next_commands(self, job: str) -> str:
        return (
            f"To follow it: python -m orchestrator jobs logs {job} --follow --address {self._address}\n"
            f"To save and stop: python -m orchestrator jobs stop {job} --address {self._address}"
        )

    def _already_running(self, output: str, digest: str | None) -> JobRecord | None:
        """The running job with this output and digest. One with this output and another digest is refused."""
        for job, its_digest in self._dashboard.jobs().items():
            if job.output == output and not job.has_ended:
                if its_digest == digest:
                    return job
                raise InputError(
                    f"Job {job.id} is using {output}, and this submission is not the same. Choose another output, or "
                    f"stop that job first.\n{self.next_commands(job.id)}"
                )
        return None

    def _log_problem(self, record: JobRecord) -> None:
        if record.problem:
            self.log(f"Ray could not run the job. {record.problem}")


class Submission:
    """Turns a config on this machine into a job spec and an upload, once the head has been probed."""

    def __init__(self, config: Config, origins: Origins, options: SubmitOptions) -> None:
        self._config, self._origins, self._options = config, origins, options
        self._name = origins.uri or str(origins.path)
        with StoragePath.of(self._name).local_copy() as file:
            self._file, document = str(file.resolve()), read_document(file)
        self._as_written = flatten(document.values) | document.texts | flatten(parse_overrides(options.overrides))
        output = str(self._as_written.get("output"))
        is_a_jobs = is_uri(output) or f"{output.removesuffix('/best')}/{SUBMITTED}/" in str(document.values)
        self._is_a_download = is_a_jobs and not origins.is_overridden("output") and output != config.output
        self._plan = UploadPlan(config, options.include, options.tune)
        written = [path for path in (config.output, config.data.cache) if path and not is_uri(path)]
        outputs = [place for path in written for place in paths.output_probe_paths(path)]
        self.paths_to_probe = [self._file, *outputs, *self._plan.paths_to_probe]
        self.paths_to_compare = self._plan.paths_to_compare

    def resolve(self, head: HeadInfo) -> tuple[JobSpec, Upload]:
        def output_location(key: str, path: str) -> str:
            return paths.output_location(path, str(self._as_written.get(key, "")), self._file, head)

        config, origins = self._config, self._origins
        output = output_location("output", config.output)
        if self._is_a_download and not head.has(self._file):  # the folder itself is still where the job left it
            output = str(self._as_written["output"])
        upload = self._plan.resolve(head, root := paths.upload_root(output, head))
        upload.values["output"] = output
        upload.values["data"]["cache"] = config.data.cache and output_location("data.cache", config.data.cache)
        resources = upload.values["resources"]
        resources["address"] = None  # a job joins the cluster that it runs on
        if isinstance(gpus := config.resources.gpus, list):  # numbers of this machine's cards
            resources |= {"gpus": "auto"} | ({"workers": len(gpus)} if resources["workers"] == "auto" else {})
        spec = JobSpec(
            command="tune" if self._options.tune else "run",
            restart=self._options.restart,
            extend=self._options.extend,
            root=root,
            links=upload.links,
            incidental=[str(file) for file in upload.implicit if file.suffix in _INCIDENTAL],
            working_folder=str(Path.cwd()),
            config_file=self._name,
            lines=dict(origins.lines),
            overridden=list(origins.overridden),
        )
        return spec, upload


def describe(upload: Upload, size: int) -> list[str]:
    """Sentences on what is sent, and what is not."""
    among = f", with {abbreviated_list(upload.named)}" if upload.named else ""
    notes = [f"Sending this package and {counted(len(upload.files), 'file')} of yours ({size / 2**20:.1f} MiB){among}."]
    if upload.implicit:
        notes.append(f"These are sent because they are next to your code: {_listed(upload.implicit)}.")
    for reason in dict.fromkeys(upload.left_behind.values()):
        left = [path for path, why in upload.left_behind.items() if why == reason]
        notes.append(f"Not sent ({reason}): {_listed(left)}. If the task reads one, name it with --include.")
    return notes + [f"{path} is not sent; using the cluster's {there}." for path, there in upload.replaced.items()]


def _listed(files: list[Path]) -> str:
    shallow_first = sorted(files, key=lambda path: len(path.parts))
    return abbreviated_list([os.path.relpath(path) for path in shallow_first], _MAX_LISTED)


def _state(job: JobRecord) -> str:
    return f"failed (exit {job.exit_code})" if job.status == "failed" else job.status


def _local_time(moment: str | None) -> str:
    return datetime.fromisoformat(moment).astimezone().strftime("%Y-%m-%d %H:%M") if moment else ""

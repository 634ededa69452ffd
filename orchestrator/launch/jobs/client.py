"""The client for Ray's Jobs API: submitting and querying jobs, following a log, and probing the head."""

import asyncio
import json
import logging
import os
import re
import signal
import tempfile
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit
from uuid import uuid4
from zipfile import ZipFile

from aiohttp import ClientError
from ray.exceptions import AuthenticationError

from orchestrator.errors import InputError, TrainingError
from orchestrator.launch.jobs import head_probe
from orchestrator.launch.jobs.address import ADDRESS_VARIABLES, DASHBOARD_PORT, without_secrets
from orchestrator.launch.jobs.head_probe import HeadInfo
from orchestrator.launch.ray_backend import compat

RECONNECT_SECONDS = 600

_OUR_LABEL, _LABELS_VERSION = "orchestrator", "1"
_CONNECT_SECONDS, _VERSION_SECONDS, _READ_SECONDS, _UPLOAD_SECONDS, _PROBE_SECONDS = 5, 10, 60, 600, 120
_RETRY_SECONDS, _POLL_SECONDS = 1, 0.2
_SILENCE_SECONDS = 120  # a connection that died without a word looks like a quiet job
_RESULT_START = '{"format_version": '
_RAY_LOG_LINE = re.compile(r"Running entrypoint for job |.* -- Runtime env is setting up\.$")
# `python` on the head's PATH need not be the one that runs Ray. The Ray worker that starts an entrypoint has
# the job's folder on its path, so it imports this, and the entrypoint inherits the variable.
_SITECUSTOMIZE = "import os, sys\nos.environ['ORCHESTRATOR_PYTHON'] = sys.executable\n"


class Unreachable(InputError):
    """The dashboard cannot be reached, or cannot answer just now."""


class ServerError(Unreachable):
    """The dashboard was reached, and failed at this request."""


@dataclass(frozen=True)
class JobRecord:
    """The state of a job. It holds nothing of the job's environment, which may have secrets."""

    id: str
    status: str
    """pending, running, succeeded, failed or stopped."""
    exit_code: int | None
    command: str | None
    """run or tune. None for a job that another program submitted."""
    output: str | None
    started: str | None
    ended: str | None
    problem: str | None
    """Ray's message for a failure outside the job's own program."""

    @property
    def has_ended(self) -> bool:
        return self.exit_code is not None

    @classmethod
    def of(cls, details: Any) -> Self:
        status, labels = details.status.value.lower(), details.metadata or {}
        is_rays_failure = status == "failed" and details.driver_exit_code is None
        return cls(
            id=details.submission_id or details.job_id,
            status=status,
            exit_code=_exit_code(status, details),
            command=labels.get("command") if _OUR_LABEL in labels else None,
            output=labels.get("output") if _OUR_LABEL in labels else None,
            started=_iso_time(details.start_time),
            ended=_iso_time(details.end_time),
            problem=_problem(details.message or "") if is_rays_failure else None,
        )


def labels_for(command: str, output: str, digest: str) -> dict[str, str]:
    """The labels that Ray keeps with a job. `digest` tells whether a later submission is the same."""
    return {_OUR_LABEL: _LABELS_VERSION, "command": command, "output": output, "digest": digest}


def _exit_code(status: str, details: Any) -> int | None:
    if status != "failed":
        return {"succeeded": 0, "stopped": 128 + signal.SIGTERM}.get(status)
    code: int | None = details.driver_exit_code
    if code is None:
        return 2 if details.error_type == "RUNTIME_ENV_SETUP_FAILURE" else 1
    return 128 - code if code < 0 else code


def _problem(message: str) -> str:
    """Ray's message without passwords, and for a failed install only pip's output, without the traceback."""
    pips_output = re.split(r"Last \d+ lines of stdout:\n", message)[1:]
    problem = f"Installing the job's packages failed:\n{pips_output[-1]}" if pips_output else message
    return without_secrets(problem).strip()


def _iso_time(milliseconds: int | None) -> str | None:
    return datetime.fromtimestamp(milliseconds // 1000, UTC).isoformat() if milliseconds else None


class Dashboard:
    """Ray's Jobs client, with timeouts, and with errors that say what to do."""

    def __init__(self, address: str) -> None:
        self.address = without_secrets(address)
        for name in ("ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        overriding = {name: os.environ.pop(name) for name in ADDRESS_VARIABLES if name in os.environ}
        try:
            self._client, self.ray_version = compat.jobs_client(address, _timeout_for)
        except AuthenticationError as error:
            raise self._token_error(error) from None
        except (OSError, RuntimeError, KeyError, TypeError) as error:
            raise Unreachable(self._not_a_dashboard(error)) from None
        finally:
            os.environ.update(overriding)

    def submit(self, job: str, entrypoint: str, environment: dict[str, Any], labels: dict[str, str]) -> None:
        with self._explaining_errors():
            self._client.submit_job(submission_id=job, entrypoint=entrypoint, runtime_env=environment, metadata=labels)

    def job(self, job: str) -> JobRecord:
        with self._explaining_errors(job):
            return JobRecord.of(self._client.get_job_info(_quoted(job)))

    def jobs(self) -> dict[JobRecord, str]:
        """The jobs that `submit` started, oldest first, each with the digest of what was submitted."""
        with self._explaining_errors():
            all_jobs = sorted(self._client.list_jobs(), key=lambda details: details.start_time or 0)
        records = ((JobRecord.of(details), details) for details in all_jobs if details.submission_id)
        return {record: details.metadata["digest"] for record, details in records if record.command}

    def log(self, job: str) -> str:
        with self._explaining_errors(job):
            return str(self._client.get_job_logs(_quoted(job)))

    def tail(self, job: str) -> AsyncGenerator[str, None]:
        """The log from its start, as it is written."""
        pieces: AsyncGenerator[str, None] = self._client.tail_job_logs(_quoted(job))
        return pieces

    def stop(self, job: str) -> None:
        with self._explaining_errors(job):
            self._client.stop_job(_quoted(job))

    def delete(self, job: str) -> None:
        with self._explaining_errors(job):
            self._client.delete_job(_quoted(job))

    @contextmanager
    def _explaining_errors(self, job: str | None = None) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise self._token_error(error) from None
        except OSError as error:
            cause = _first_cause(error)
            raise Unreachable(f"{self.address} did not answer: {getattr(cause, 'strerror', None) or cause}.") from None
        except RuntimeError as error:
            if job is not None and "status code 404" in str(error):
                raise InputError(f"{self.address} has no job {job}. `jobs list` shows those it has.") from None
            if "status code 413" in str(error):
                message = f"{self.address} refuses an upload of this size. Put the data at a URI or a shared path."
                raise InputError(message) from None
            last_line = str(error).rstrip(". \n").splitlines()[-1]
            kind = ServerError if "status code 500" in str(error) else Unreachable
            raise kind(f"{self.address} failed: {last_line}.") from None

    def _token_error(self, error: AuthenticationError) -> InputError:
        if "invalid" in error.message:
            return InputError(
                f"{self.address} refused the token. Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head."
            )
        return InputError(
            f"{self.address}: the token is missing, or the cluster takes none. Set RAY_AUTH_MODE=token, and "
            "RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head. For a cluster without "
            "authentication, set RAY_AUTH_MODE=disabled."
        )

    def _not_a_dashboard(self, error: Exception) -> str:
        cause = _first_cause(error)
        host = urlsplit(self.address).netloc.removesuffix(f":{urlsplit(self.address).port}")
        usual = f"http://{host}:{DASHBOARD_PORT}"
        if isinstance(cause, OSError) and (cause.errno or isinstance(cause, TimeoutError)):
            hint = "" if self.address == usual else f" The dashboard is usually at {usual}."
            return (
                f"Cannot reach a Ray dashboard at {self.address}: {cause.strerror or cause}. Check that the cluster is "
                f"up, and that its dashboard's port is forwarded or open to you.{hint}"
            )
        return (
            f"{self.address} answers, but not as a Ray dashboard does. Jobs go to the dashboard, usually at {usual}, "
            "and not to the port that nodes join by (6379) or Ray Client's (10001)."
        )


def _timeout_for(method: str, endpoint: str) -> object:
    read = _VERSION_SECONDS if endpoint == "/api/version" else _READ_SECONDS
    return _UPLOAD_SECONDS if method == "PUT" else (_CONNECT_SECONDS, read)


def _first_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _quoted(job: str) -> str:
    return quote(job, safe="") or "-"


class LogReader:
    """Passes on each line of a job's log once, however often the log is read, and keeps the JSON that it ends with."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self.log = log
        self.result: dict[str, Any] | None = None
        self._length, self._unfinished = 0, ""

    def feed(self, text: str, start: int = 0) -> None:
        """Read a piece of the log that begins at the offset `start`."""
        new = text[self._length - start :]
        self._length += len(new)
        *lines, self._unfinished = (self._unfinished + new).split("\n")
        for line in lines:
            self._read(line)

    def finish(self, whole_log: str) -> None:
        self.feed(whole_log)
        if self._unfinished:
            self._read(self._unfinished)

    def _read(self, line: str) -> None:
        if line.startswith(_RESULT_START):
            with suppress(ValueError):
                self.result = json.loads(line)
                return
        if not _RAY_LOG_LINE.match(line):
            self.log(line)


def follow(dashboard: Dashboard, job: str, reader: LogReader) -> JobRecord:
    """Read a job's log as it is written, across dropped connections, until the job has ended."""
    lost_at = None
    while True:
        try:
            if (record := dashboard.job(job)).has_ended:
                read_whole_log(dashboard, job, reader)
                return record
            if lost_at is not None:
                lost_at = None
                reader.log("Connected again.")
            asyncio.run(_tail_log(dashboard, job, reader))
        except Unreachable as error:
            if lost_at is None:
                lost_at = time.monotonic()
                reader.log(f"{error} The job does not need this connection. Trying again.")
            if time.monotonic() - lost_at > RECONNECT_SECONDS:
                raise TrainingError(
                    f"Gave up on {dashboard.address}. The job may well be running: "
                    f"python -m orchestrator jobs logs {job} --follow --address {dashboard.address}"
                ) from None
        time.sleep(_RETRY_SECONDS)


def read_whole_log(dashboard: Dashboard, job: str, reader: LogReader) -> None:
    try:
        reader.finish(dashboard.log(job))
    except ServerError as error:
        reader.log(
            f"Warning: Ray cannot give this job's log, as happens if it holds bytes that are not UTF-8. {error} "
            f"On the head it is job-driver-{job}.log, among Ray's logs."
        )


async def _tail_log(dashboard: Dashboard, job: str, reader: LogReader) -> None:
    position = 0
    with suppress(StopAsyncIteration, OSError, RuntimeError, ClientError):  # the job's status says which it was
        async with aclosing(dashboard.tail(job)) as pieces:
            while True:
                piece = await asyncio.wait_for(anext(pieces), _SILENCE_SECONDS)
                reader.feed(piece, position)
                position += len(piece)


def probe_head(dashboard: Dashboard, paths: Iterable[str], compared: Iterable[str]) -> HeadInfo:
    """Ask the head what it has, with a short job. The Jobs API itself tells only Ray's version."""
    job = f"orchestrator-probe-{uuid4().hex[:12]}"
    with tempfile.TemporaryDirectory() as folder:
        with ZipFile(archive := Path(folder, "probe.zip"), "w") as files:
            files.write(head_probe.__file__, "probe.py")
            files.writestr("sitecustomize.py", _SITECUSTOMIZE)
            files.writestr("paths.json", json.dumps([list(paths), list(compared)]))
        dashboard.submit(job, 'exec "${ORCHESTRATOR_PYTHON:-python}" probe.py', {"working_dir": str(archive)}, {})
    deadline = time.monotonic() + _PROBE_SECONDS
    while not (record := dashboard.job(job)).has_ended:
        if time.monotonic() > deadline:
            dashboard.stop(job)
            raise InputError(
                f"{dashboard.address} did not run a trivial job within {_PROBE_SECONDS} seconds. Its head may be "
                "overloaded, or a shared folder may hang there."
            )
        time.sleep(_POLL_SECONDS)
    log = dashboard.log(job)
    dashboard.delete(job)
    _, found, reply = log.partition(head_probe.REPLY_PREFIX)
    if not found:
        raise InputError(f"{dashboard.address} cannot run a trivial job:\n{record.problem or log.strip()}")
    return HeadInfo(**json.JSONDecoder().raw_decode(reply)[0])

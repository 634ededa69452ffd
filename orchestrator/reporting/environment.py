"""`environment.json`: the software, the commit and the hardware of each start.

No environment variable and no git remote is read, since secrets live there.
"""

import platform
import socket
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from packaging.utils import canonicalize_name
from pydantic import TypeAdapter, ValidationError

from orchestrator.config.schema import Config
from orchestrator.events import Event, Started
from orchestrator.machine import core_count, memory_bytes, processor_name
from orchestrator.storage.buckets import is_uri
from orchestrator.storage.paths import StoragePath
from orchestrator.store.formats import DamagedFile, read_versioned, write_versioned
from orchestrator.store.run_folder import RunFolder

_HEADLINE_PACKAGES = ("orchestrator", "torch", "ray", "numpy", "pyarrow", "transformers", "peft", "bitsandbytes")
_GIT_SECONDS = 5


@dataclass(frozen=True)
class Commit:
    """The git commit of the user's project."""

    commit: str
    branch: str | None
    is_dirty: bool
    """Whether a tracked file differs from the commit, or some of the task's code is not tracked."""


@dataclass(frozen=True)
class Machine:
    """The machine that ran the command."""

    host: str
    system: str
    processor: str
    cores: int
    memory_bytes: int


@dataclass(frozen=True)
class WorkerRecord:
    rank: int
    host: str
    device: str


@dataclass(frozen=True)
class StartRecord:
    """One time that workers began to train: at first, on a resume, or after a fault."""

    time: str
    """The time in ISO 8601, in UTC."""
    step: int
    versions: dict[str, str]
    """The versions of Python and of the few packages that matter most."""
    git: Commit | None
    machine: Machine
    workers: list[WorkerRecord]
    packages: dict[str, str] = field(default_factory=dict, repr=False)
    """The version of every installed package."""


def read_starts(file: StoragePath) -> list[StartRecord]:
    """The recorded starts, oldest first. A run from before this file existed has none."""
    with suppress(DamagedFile, ValidationError):
        return TypeAdapter(list[StartRecord]).validate_python(read_versioned(file).get("starts"))
    return []


class EnvironmentLog:
    """Adds an entry to `environment.json` at each start. All of it happens in a thread, so no step waits."""

    def __init__(self, folder: RunFolder, config: Config, code: Iterable[Path] = ()) -> None:
        """`code` is the task's source files."""
        self._folder, self._thread = folder, ThreadPoolExecutor(1)
        self._environment = self._thread.submit(_inspect_environment, config, list(code))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self.record_start(
                self._folder, event.state.step, [WorkerRecord(w.rank, w.host, w.device) for w in event.workers]
            )

    def record_start(self, folder: RunFolder, step: int = 0, workers: Sequence[WorkerRecord] = ()) -> None:
        """Record a start in this folder, which may be a trial's."""
        now = datetime.now(UTC).isoformat(timespec="seconds")

        def write() -> None:
            start = replace(self._environment.result(), time=now, step=step, workers=list(workers))
            starts = [*read_starts(folder.environment), start]
            write_versioned(folder.environment, {"starts": [asdict(one) for one in starts]})

        self._thread.submit(write)  # a failure stays in the future, as the record is not worth the run


def _inspect_environment(config: Config, code: list[Path]) -> StartRecord:
    packages = _installed_packages()
    versions = {"python": platform.python_version()}
    versions |= {name: packages[name] for name in _HEADLINE_PACKAGES if name in packages}
    if (torch := sys.modules.get("torch")) and torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    if driver := _read_if_present("/sys/module/nvidia/version").strip():
        versions["nvidia-driver"] = driver
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    machine = Machine(socket.gethostname(), system, processor_name(), core_count(), memory_bytes())
    commits = (commit_of(folder, code) for folder in _likely_projects(config, code))
    return StartRecord("", 0, versions, next(filter(None, commits), None), machine, [], packages)


def _installed_packages() -> dict[str, str]:
    # Folder names are enough. `importlib.metadata` would parse a file for each, and hold the GIL meanwhile.
    found = [info.stem.partition("-") for entry in reversed(sys.path) for info in Path(entry).glob("*.dist-info")]
    return dict(sorted({str(canonicalize_name(name)): version for name, _, version in found}.items()))


def commit_of(folder: Path, code: Sequence[Path] = ()) -> Commit | None:
    """The folder's commit, or None without git, outside a repository, or before its first commit."""
    try:
        status = _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no").splitlines()
        inside = [str(file) for file in code if file.is_relative_to(folder)]
        untracked = inside and _git(folder, "ls-files", "--others", "--", *inside)
    except (OSError, subprocess.SubprocessError):
        return None
    headers = dict(line.split(" ", 2)[1:] for line in status if line.startswith("# "))
    commit, branch = headers["branch.oid"], headers["branch.head"]
    is_dirty = len(status) > len(headers) or bool(untracked)
    return None if commit == "(initial)" else Commit(commit, None if branch == "(detached)" else branch, is_dirty)


def _likely_projects(config: Config, code: list[Path]) -> list[Path]:
    """Folders that may be in the user's repository: the task's code, the output, the working directory."""
    folders = sorted((file.parent for file in code), key=lambda folder: len(folder.parts))[:1]
    return list(dict.fromkeys([*folders, *([] if is_uri(config.output) else [Path(config.output)]), Path.cwd()]))


def _git(folder: Path, *arguments: str) -> str:
    return subprocess.run(
        ["git", "--no-optional-locks", "--literal-pathspecs", *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=_GIT_SECONDS,
        check=True,
    ).stdout


def _read_if_present(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""

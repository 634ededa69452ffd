"""How a command is to run, and what a worker is given to train."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config.resources import ResourcesConfig
from orchestrator.config.schema import Config
from orchestrator.storage.paths import Fence, StoragePath
from orchestrator.store.records import Plan

if TYPE_CHECKING:
    from orchestrator.launch.sites import Site

OpenSite = Callable[[ResourcesConfig, bool, int | None], "Site"]
"""Takes what `sites.open_site` takes."""


@dataclass(frozen=True)
class Options:
    """The flags of `run` and `tune`."""

    in_process: bool = False
    restart: bool = False
    owns_process: bool = False
    """Whether the GPUs that were not chosen may be hidden from this process for good."""
    extend: bool = False
    profile: bool = False
    verbose: bool = False
    open_site: OpenSite | None = None
    """Under `srun`, opens the tasks' devices in place of those that the config names."""


@dataclass(frozen=True)
class DriverFingerprint:
    """What a worker on another host must see too, and what it may lack."""

    host: str
    marker: StoragePath
    """A file that the driver has just put in the output."""
    data: dict[str, tuple[str, str]]
    """A location and the digest of its files, by the keys of `locations_of`."""
    code: dict[Path, bytes] = field(repr=False)
    variables: dict[str, str] = field(repr=False)
    """The object store's endpoint and keys."""


@dataclass(frozen=True)
class Job:
    """One run, as the driver sends it to each worker."""

    config: Config
    plan: Plan
    folders: list[Path]
    data_state: dict[str, Any] | None
    working_folder: Path
    fingerprint: DriverFingerprint | None = None
    """None where all workers are on the driver's host."""
    fence: Fence | None = None
    """That of the command's lock on the output."""
    may_fork: bool = True
    """Whether its workers may come from the fork server."""
    profile: bool = False
    is_sample: bool = False
    """Whether the plan's validation examples are only some of the split's."""

    @property
    def output(self) -> StoragePath:
        return StoragePath.of(self.config.output).with_fence(self.fence)

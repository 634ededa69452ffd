"""What the driver, its Ray process and the workers send each other, beside the events of training."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.planning.devices import Devices


@dataclass(frozen=True)
class StartPrivate:
    """Start a Ray on this machine that has just these devices."""

    devices: Devices


@dataclass(frozen=True)
class StartNode:
    """Start this host's part of a Ray of our own, and answer with the head's address."""

    devices: Devices
    memory: int
    address: str | None
    """This host's. None keeps it on loopback."""
    head: str | None = None
    """None for the head itself."""


@dataclass(frozen=True)
class LogTo:
    """From now on, append what Ray prints to this file."""

    path: Path


@dataclass(frozen=True)
class Join:
    """Join a cluster, and answer with its `Capacity`."""

    address: str


@dataclass(frozen=True)
class StartService:
    """Start a service, such as a search, whose `handle` gets each later message that the server does not know.

    Its class is given `settings`, whether our own Ray has GPUs, a scratch folder, and a function that answers.
    """

    service_class: str
    """As `package.module:Class`, so that the driver need not import Ray."""
    settings: object


@dataclass(frozen=True)
class Stop:
    """Save at the next step and end the job."""


@dataclass(frozen=True)
class Cancelled:
    """The answer to `Stop` when no step has been taken, so that there is nothing to save."""

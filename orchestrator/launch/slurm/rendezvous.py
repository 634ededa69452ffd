"""How the tasks of a step find each other.

Connections between task 0 and the other tasks, on which each side knows that the other is the same user.

They need no shared folder. What travels on them afterwards is pickled, so nothing is read before that is proven.

Handing a secret to our own processes on other hosts, through the MUNGE that SLURM itself trusts.
"""

import hashlib
import hmac
import os
import re
import secrets
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Protocol

from orchestrator.errors import InputError, TrainingError
from orchestrator.formatting import abbreviated_list
from orchestrator.launch.slurm.allocation import Offer, Step

SECRET = "ORCHESTRATOR_SLURM_SECRET"
MAKE_SECRET = f'export {SECRET}="$(head -c 32 /dev/urandom | base64)"'
SEALED_BYTES = 32

_SHORTEST_SECRET = 16

_PORTS = range(20000, 30000)  # above those of Ray's workers, and below those that the kernel hands out
_PORTS_TO_TRY, _LONGEST_GREETING, _CONNECT_SECONDS = 4, 4096, 10

ON_ITS_OWN = "For a run of its own in a task, start it with `env -u SLURM_STEP_ID`."

_ADVICE = f"Every task must run the same command, with no firewall between the hosts. {ON_ITS_OWN}"
_MEETING_SECONDS = 300  # Python may start slowly from a network disk, and a script may do other things first
_PROOF_SECONDS, _RETRY_SECONDS = 10, 0.1
_NOT_ONE_OF_US = (OSError, EOFError, AuthenticationError, AssertionError)  # the last is for a malformed challenge


def given_secret() -> bytes | None:
    """The one that `srun` gave to every task, if there is one. Without it, MUNGE must work on this host."""
    if secret := os.environ.get(SECRET):
        if len(secret) < _SHORTEST_SECRET:
            raise InputError(f"{SECRET} is short enough to guess. Before srun, run: {MAKE_SECRET}")
        return secret.encode()
    try:
        seal("", b"")
    except OSError as error:
        raise InputError(
            f"Tasks on several hosts need a secret to keep other users out, and {socket.gethostname()} cannot pass "
            f"one on through MUNGE ({error}). Before srun, run: {MAKE_SECRET}"
        ) from None
    return None


def seal(meeting: str, secret: bytes) -> bytes:
    """Only this user can open the result, and only once on each host."""
    return _munge("munge", f"--restrict-uid={os.getuid()}", given=_label(meeting) + secret)


def unseal(meeting: str, sealed: bytes) -> bytes:
    """Each of the user's SLURM commands makes credentials too, and others may know what is in those."""
    facts, _, payload = _munge("unmunge", "--numeric", "--keys=UID,UID_RESTRICTION", given=sealed).partition(b"\n\n")
    user, label = b"%d" % os.getuid(), _label(meeting)
    if facts.split()[:2] != [b"UID:", user]:
        raise PermissionError("another user answers there")
    is_private = facts.split()[2:] == [b"UID_RESTRICTION:", user]
    if not (is_private and payload.startswith(label) and len(payload) == len(label) + SEALED_BYTES):
        raise PermissionError("what answers there has no secret that was sealed for this step")
    return payload.removeprefix(label)


def _label(meeting: str) -> bytes:
    return f"orchestrator {meeting}\0".encode()


def _munge(program: str, *options: str, given: bytes) -> bytes:
    done = subprocess.run([program, *_socket_option(), *options], input=given, capture_output=True, check=False)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip())
    return done.stdout


def _socket_option() -> list[str]:
    with suppress(KeyError, OSError):
        settings = Path(os.environ["SLURM_CONF"]).read_text(errors="replace")
        if found := re.search(r"(?im)^\s*AuthInfo\s*=[^#\n]*?socket=([^,\s]+)", settings):
            return [f"--socket={found[1]}"]
    return []


class Door(Protocol):
    def listen(self) -> socket.socket: ...

    def knock(self) -> Iterator[socket.socket]:
        """Connections to whatever listens where task 0 may."""

    def prove(self, link: socket.socket, connection: Connection, is_task_0: bool) -> None:
        """Raise OSError, EOFError or AuthenticationError for a stranger."""


class LocalDoor:
    """On one host the kernel says who is at the other end. The socket is abstract, and so leaves no file."""

    def __init__(self, name: str) -> None:
        self._address = f"\0orchestrator.{os.getuid()}.{name}"

    def listen(self) -> socket.socket:
        try:
            return socket.create_server(self._address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise TrainingError(f"Task 0 cannot listen for the other tasks: {error.strerror}.") from None

    def knock(self) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as link:
            if not link.connect_ex(self._address):
                yield link

    def prove(self, link: socket.socket, connection: Connection, is_task_0: bool) -> None:
        _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.getuid():
            raise PermissionError("another user answers there")


class NetworkDoor:
    """Task 0 takes the first free port of a few that follow from the step's name."""

    def __init__(self, name: str, host: str) -> None:
        self._name, self._host, self._given = name, _address_of(host), given_secret()
        self._fresh = secrets.token_bytes(SEALED_BYTES)
        digests = (hashlib.sha256(f"{name}.{attempt}".encode()).digest() for attempt in range(_PORTS_TO_TRY))
        self.ports = [_PORTS[int.from_bytes(digest) % len(_PORTS)] for digest in digests]

    def listen(self) -> socket.socket:
        for port in self.ports:
            with suppress(OSError):
                return socket.create_server(("", port), backlog=socket.SOMAXCONN)
        raise TrainingError(f"Task 0 cannot listen for the other tasks: the ports {self.ports} are all taken.")

    def knock(self) -> Iterator[socket.socket]:
        for port in self.ports:
            with suppress(OSError), socket.create_connection((self._host, port), _CONNECT_SECONDS) as link:
                yield link

    def prove(self, link: socket.socket, connection: Connection, is_task_0: bool) -> None:
        ends = [link.getsockname(), link.getpeername()]
        if is_task_0:
            connection.send_bytes(b"" if self._given else seal(self._name, self._fresh))
            secret = self._given or self._fresh
        else:
            greeting = connection.recv_bytes(_LONGEST_GREETING)
            secret = self._given or unseal(self._name, greeting)
        # A key serves one direction of one connection, so a stranger can neither relay a proof nor reflect it.
        of_task_0, of_other = (
            hmac.digest(secret, repr((self._name, sorted(ends), side)).encode(), "sha256") for side in (0, 1)
        )
        if is_task_0:
            deliver_challenge(connection, of_other)
            answer_challenge(connection, of_task_0)
        else:
            answer_challenge(connection, of_other)
            deliver_challenge(connection, of_task_0)


def door_of(step: Step, meeting: int) -> Door:
    name = f"{step.name}.{meeting}"
    return LocalDoor(name) if step.nodes == 1 else NetworkDoor(name, step.first_host)


def _address_of(node: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(node)
    # SLURM's name for a node need not be a host's name, and in clouds often is not.
    with suppress(OSError):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, check=False)
        if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
            return socket.gethostbyname(found[1])
    raise TrainingError(f"{socket.gethostname()} finds no IPv4 address for {node}, where task 0 runs.")


@dataclass(frozen=True)
class Member:
    """Task 0's view of another task."""

    offer: Offer
    connection: Connection
    address: str | None
    """That task's host, as task 0 reaches it. None where the step has one host."""
    head_address: str | None
    """Task 0's host, as that task reaches it."""


def gather(door: Door, tasks: int, seconds: float = _MEETING_SECONDS) -> list[Member]:
    """Wait for all the other tasks, and return them in order."""
    members: dict[int, Member] = {}
    deadline = time.monotonic() + seconds
    with door.listen() as listener:
        listener.settimeout(_RETRY_SECONDS)
        while missing := [task for task in range(1, tasks) if task not in members]:
            if time.monotonic() > deadline:
                raise TrainingError(
                    f"Of SLURM's {tasks} tasks, these did not reach task 0 in {seconds:g} seconds: {abbreviated_list(missing)}. "
                    + _ADVICE
                )
            with suppress(*_NOT_ONE_OF_US), listener.accept()[0] as link:
                connection = _proven(door, link, is_task_0=True)
                offer = connection.recv()
                _limit_waits(link, 0)
                is_local = link.family == socket.AF_UNIX
                addresses = (None, None) if is_local else (link.getpeername()[0], link.getsockname()[0])
                members[offer.task] = Member(offer, connection, *addresses)
    return [members[task] for task in sorted(members)]


def report_to_task_0(door: Door, offer: Offer, seconds: float = _MEETING_SECONDS) -> Connection:
    deadline, problem = time.monotonic() + seconds, "nothing listens there"
    while time.monotonic() < deadline:
        for link in door.knock():
            try:
                connection = _proven(door, link, is_task_0=False)
                connection.send(offer)
                _limit_waits(link, 0)
            except _NOT_ONE_OF_US as error:
                problem = str(error) or "the connection was closed"
            else:
                return connection
        time.sleep(_RETRY_SECONDS)
    raise TrainingError(
        f"Task {offer.task} on {offer.host} did not reach task 0 in {seconds:g} seconds: {problem}. " + _ADVICE
    )


def _proven(door: Door, link: socket.socket, is_task_0: bool) -> Connection:
    connection = Connection(link.dup().detach())
    link.setblocking(True)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a firewall may forget it during a long run
    _limit_waits(link, _PROOF_SECONDS)
    door.prove(link, connection, is_task_0)
    return connection


def _limit_waits(link: socket.socket, seconds: int) -> None:
    """A `Connection` reads the descriptor itself, and knows nothing of `settimeout`. 0 lifts the limit."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

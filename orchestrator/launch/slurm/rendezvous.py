"""The rendezvous of a step's tasks: authenticated connections from each task to task 0.

It needs no shared folder. Messages are pickled, so none is read before the peer has proven to be the same user.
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
from orchestrator.launch.slurm.allocation import JobStep, TaskResources

SECRET_VARIABLE = "ORCHESTRATOR_SLURM_SECRET"
MAKE_SECRET = f'export {SECRET_VARIABLE}="$(head -c 32 /dev/urandom | base64)"'
SEPARATE_RUN_HINT = "For a run of its own in a task, start it with `env -u SLURM_STEP_ID`."

_TIMEOUT_HINT = f"Every task must run the same command, with no firewall between the hosts. {SEPARATE_RUN_HINT}"
_SECRET_BYTES, _MIN_SECRET_LENGTH, _MAX_CREDENTIAL_BYTES = 32, 16, 4096
_PORTS = range(20000, 30000)  # above those of Ray's workers, and below those that the kernel hands out
_PORTS_TO_TRY = 4
_RENDEZVOUS_SECONDS = 300  # Python may start slowly from a network disk, and a script may do other things first
_CONNECT_SECONDS, _HANDSHAKE_SECONDS, _RETRY_SECONDS = 10, 10, 0.1
_HANDSHAKE_ERRORS = (OSError, EOFError, AuthenticationError, AssertionError)  # the last is for a malformed challenge


@dataclass(frozen=True)
class Peer:
    """Task 0's view of another task."""

    resources: TaskResources
    connection: Connection
    address: str | None
    """That task's host, as task 0 reaches it. None where the step has one host."""
    head_address: str | None
    """Task 0's host, as that task reaches it."""


class Transport(Protocol):
    """A way for the other tasks to reach task 0."""

    def listen(self) -> socket.socket: ...

    def connect(self) -> Iterator[socket.socket]:
        """Yield a connection to each address where task 0 may be listening."""

    def authenticate(self, link: socket.socket, connection: Connection, is_task_0: bool) -> None:
        """Raise one of `_HANDSHAKE_ERRORS` unless the peer is the same user."""


def transport_for(step: JobStep, rendezvous: int) -> Transport:
    name = f"{step.name}.{rendezvous}"
    return UnixTransport(name) if step.nodes == 1 else TcpTransport(name, step.first_host)


def accept_tasks(transport: Transport, tasks: int, seconds: float = _RENDEZVOUS_SECONDS) -> list[Peer]:
    """Wait for all the other tasks, and return them in order."""
    peers: dict[int, Peer] = {}
    deadline = time.monotonic() + seconds
    with transport.listen() as listener:
        listener.settimeout(_RETRY_SECONDS)
        while missing := [task for task in range(1, tasks) if task not in peers]:
            if time.monotonic() > deadline:
                raise TrainingError(
                    f"Of SLURM's {tasks} tasks, these did not reach task 0 in {seconds:g} seconds: "
                    f"{abbreviated_list(missing)}. {_TIMEOUT_HINT}"
                )
            with suppress(*_HANDSHAKE_ERRORS), listener.accept()[0] as link:
                connection = _authenticated(transport, link, is_task_0=True)
                resources = connection.recv()
                _set_timeout(link, 0)
                is_local = link.family == socket.AF_UNIX
                addresses = (None, None) if is_local else (link.getpeername()[0], link.getsockname()[0])
                peers[resources.task] = Peer(resources, connection, *addresses)
    return [peers[task] for task in sorted(peers)]


def connect_to_task_0(transport: Transport, own: TaskResources, seconds: float = _RENDEZVOUS_SECONDS) -> Connection:
    deadline, problem = time.monotonic() + seconds, "nothing listens there"
    while time.monotonic() < deadline:
        for link in transport.connect():
            try:
                connection = _authenticated(transport, link, is_task_0=False)
                connection.send(own)
                _set_timeout(link, 0)
            except _HANDSHAKE_ERRORS as error:
                problem = str(error) or "the connection was closed"
            else:
                return connection
        time.sleep(_RETRY_SECONDS)
    raise TrainingError(
        f"Task {own.task} on {own.host} did not reach task 0 in {seconds:g} seconds: {problem}. {_TIMEOUT_HINT}"
    )


def _authenticated(transport: Transport, link: socket.socket, is_task_0: bool) -> Connection:
    connection = Connection(link.dup().detach())
    link.setblocking(True)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a firewall may forget it during a long run
    _set_timeout(link, _HANDSHAKE_SECONDS)
    transport.authenticate(link, connection, is_task_0)
    return connection


def _set_timeout(link: socket.socket, seconds: int) -> None:
    """Limit each read, or with 0 lift the limit. A `Connection` reads the descriptor, and ignores `settimeout`."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


class UnixTransport:
    """An abstract socket for a step on one host. It leaves no file, and the kernel says who the peer is."""

    def __init__(self, name: str) -> None:
        self._address = f"\0orchestrator.{os.getuid()}.{name}"

    def listen(self) -> socket.socket:
        try:
            return socket.create_server(self._address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise TrainingError(f"Task 0 cannot listen for the other tasks: {error.strerror}.") from None

    def connect(self) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as link:
            if not link.connect_ex(self._address):
                yield link

    def authenticate(self, link: socket.socket, connection: Connection, is_task_0: bool) -> None:
        _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.getuid():
            raise PermissionError("another user answers there")


class TcpTransport:
    """TCP for a step on several hosts. Task 0 takes the first free port of a few that follow from the step's name."""

    def __init__(self, name: str, host: str) -> None:
        self._name, self._host, self._shared = name, _address_of(host), _shared_secret()
        self._fresh = secrets.token_bytes(_SECRET_BYTES)
        digests = (hashlib.sha256(f"{name}.{attempt}".encode()).digest() for attempt in range(_PORTS_TO_TRY))
        self.ports = [_PORTS[int.from_bytes(digest) % len(_PORTS)] for digest in digests]

    def listen(self) -> socket.socket:
        for port in self.ports:
            with suppress(OSError):
                return socket.create_server(("", port), backlog=socket.SOMAXCONN)
        raise TrainingError(f"Task 0 cannot listen for the other tasks: the ports {self.ports} are all taken.")

    def connect(self) -> Iterator[socket.socket]:
        for port in self.ports:
            with suppress(OSError), socket.create_connection((self._host, port), _CONNECT_SECONDS) as link:
                yield link

    def authenticate(self, link: socket.socket, connection: Connection, is_task_0: bool) -> None:
        ends = [link.getsockname(), link.getpeername()]
        if is_task_0:
            connection.send_bytes(b"" if self._shared else munge_encode(self._name, self._fresh))
            secret = self._shared or self._fresh
        else:
            credential = connection.recv_bytes(_MAX_CREDENTIAL_BYTES)
            secret = self._shared or munge_decode(self._name, credential)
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


def _address_of(node: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(node)
    # SLURM's name for a node need not be a host's name, and in clouds often is not.
    with suppress(OSError):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, check=False)
        if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
            return socket.gethostbyname(found[1])
    raise TrainingError(f"{socket.gethostname()} finds no IPv4 address for {node}, where task 0 runs.")


def _shared_secret() -> bytes | None:
    """The secret that `srun` gave to every task, if any. Without one, MUNGE must work on this host."""
    if secret := os.environ.get(SECRET_VARIABLE):
        if len(secret) < _MIN_SECRET_LENGTH:
            raise InputError(f"{SECRET_VARIABLE} is short enough to guess. Before srun, run: {MAKE_SECRET}")
        return secret.encode()
    try:
        munge_encode("", b"")
    except OSError as error:
        raise InputError(
            f"Tasks on several hosts need a secret to keep other users out, and {socket.gethostname()} cannot pass "
            f"one on through MUNGE ({error}). Before srun, run: {MAKE_SECRET}"
        ) from None
    return None


def munge_encode(rendezvous: str, secret: bytes) -> bytes:
    """Wrap a secret in a MUNGE credential that only this user can decode, and only once on each host."""
    return _munge("munge", f"--restrict-uid={os.getuid()}", stdin=_prefix(rendezvous) + secret)


def munge_decode(rendezvous: str, credential: bytes) -> bytes:
    """Return the secret in a credential that this user made for this rendezvous, and refuse any other."""
    facts, _, payload = _munge("unmunge", "--numeric", "--keys=UID,UID_RESTRICTION", stdin=credential).partition(
        b"\n\n"
    )
    user, prefix = b"%d" % os.getuid(), _prefix(rendezvous)
    if facts.split()[:2] != [b"UID:", user]:
        raise PermissionError("another user answers there")
    # Each of the user's SLURM commands makes credentials too, and others may know what is in those.
    is_private = facts.split()[2:] == [b"UID_RESTRICTION:", user]
    if not (is_private and payload.startswith(prefix) and len(payload) == len(prefix) + _SECRET_BYTES):
        raise PermissionError("what answers there has no secret that was sealed for this step")
    return payload.removeprefix(prefix)


def _prefix(rendezvous: str) -> bytes:
    return f"orchestrator {rendezvous}\0".encode()


def _munge(program: str, *options: str, stdin: bytes) -> bytes:
    done = subprocess.run([program, *_socket_option(), *options], input=stdin, capture_output=True, check=False)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip())
    return done.stdout


def _socket_option() -> list[str]:
    with suppress(KeyError, OSError):
        settings = Path(os.environ["SLURM_CONF"]).read_text(errors="replace")
        if found := re.search(r"(?im)^\s*AuthInfo\s*=[^#\n]*?socket=([^,\s]+)", settings):
            return [f"--socket={found[1]}"]
    return []

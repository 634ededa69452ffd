"""Who is let in at the rendezvous of a step's tasks."""

import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from orchestrator.errors import InputError, TrainingError
from orchestrator.launch.slurm.rendezvous import (
    SECRET_VARIABLE,
    TcpTransport,
    UnixTransport,
    accept_tasks,
    connect_to_task_0,
)

AS_ANOTHER_USER = """
import os, subprocess
from orchestrator.launch.slurm.rendezvous import munge_decode, munge_encode

def as_user(user, work):
    reading, writing = os.pipe()
    if not os.fork():
        os.setuid(user)
        try:
            os.write(writing, work())
        except OSError as error:
            os.write(writing, str(error).encode())
        os._exit(0)
    return os.read(reading, 4096)

ours = as_user(1001, lambda: munge_encode("7.0", b"ours" * 8))
print(as_user(1002, lambda: munge_decode("7.0", ours)), as_user(1001, lambda: munge_decode("7.0", ours)), sep="\\n")
for_anyone = as_user(1002, lambda: os.popen("munge --socket=/run/munge.sock --string=theirs").read().encode())
print(as_user(1001, lambda: munge_decode("7.0", for_anyone)))

def unrestricted(payload):
    return subprocess.check_output(["munge", "--socket=/run/munge.sock"], input=payload)

for make in (
    lambda: unrestricted(b""),
    lambda: unrestricted(b"orchestrator 7.0\\0" + b"ours" * 8),
    lambda: munge_encode("7.1", b"ours" * 8),
    lambda: munge_encode("7.0", b""),
):
    print(as_user(1001, lambda: munge_decode("7.0", make())))
"""


def resources_of(task):
    return SimpleNamespace(task=task, host="here")


@pytest.fixture
def transport_with(monkeypatch):
    name = uuid.uuid4().hex

    def make(secret):
        monkeypatch.setenv(SECRET_VARIABLE, secret)
        return TcpTransport(name, "127.0.0.1")

    return make


def test_tasks_meet_though_their_first_port_is_taken_and_one_with_another_secret_stays_out(transport_with):
    transport = transport_with("the job's own secret")
    with socket.socket() as taken, ThreadPoolExecutor() as pool:
        taken.bind(("127.0.0.1", transport.ports[0]))
        gathering = pool.submit(accept_tasks, transport, 2, seconds=60)
        with pytest.raises(TrainingError, match="Task 1 on here"):
            connect_to_task_0(transport_with("some other job's secret"), resources_of(1), seconds=1)
        assert not gathering.done()
        connect_to_task_0(transport_with("the job's own secret"), resources_of(1), seconds=60).send("hello")
        (peer,) = gathering.result()
    assert (peer.connection.recv(), peer.address) == ("hello", "127.0.0.1")


def test_tasks_that_never_come_are_named():
    transport = UnixTransport(uuid.uuid4().hex)
    with ThreadPoolExecutor() as pool:
        pool.submit(connect_to_task_0, transport, resources_of(2), seconds=2)
        with pytest.raises(TrainingError, match=r"4 tasks.* 2 seconds: 1, 3\."):
            accept_tasks(transport, 4, seconds=2)


def test_without_munge_or_a_good_secret_several_hosts_are_refused(transport_with, monkeypatch, tmp_path):
    with pytest.raises(InputError, match="short"):
        transport_with("secret")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=f"MUNGE .* export {SECRET_VARIABLE}="):
        transport_with("")


def test_only_our_user_decodes_a_credential_and_only_one_that_we_made_for_this_step(slurm):
    stranger, owner, forged, *unfit = slurm.run("/", sys.executable, "-c", AS_ANOTHER_USER).splitlines()
    assert "Unauthorized credential" in stranger
    assert (owner, "another user" in forged) == (str(b"ours" * 8), True)
    assert ["no secret" in refusal for refusal in unfit] == [True] * 4

"""Who is let in when a step's tasks meet."""

import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from orchestrator.errors import InputError, TrainingError
from orchestrator.launch.slurm.rendezvous import SECRET, LocalDoor, NetworkDoor, gather, report_to_task_0

AS_ANOTHER_USER = """
import os, subprocess
from orchestrator.launch.slurm.sealing import seal, unseal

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

ours = as_user(1001, lambda: seal("7.0", b"ours" * 8))
print(as_user(1002, lambda: unseal("7.0", ours)), as_user(1001, lambda: unseal("7.0", ours)), sep="\\n")
for_anyone = as_user(1002, lambda: os.popen("munge --socket=/run/munge.sock --string=theirs").read().encode())
print(as_user(1001, lambda: unseal("7.0", for_anyone)))

def unrestricted(payload):
    return subprocess.check_output(["munge", "--socket=/run/munge.sock"], input=payload)

for make in (
    lambda: unrestricted(b""),
    lambda: unrestricted(b"orchestrator 7.0\\0" + b"ours" * 8),
    lambda: seal("7.1", b"ours" * 8),
    lambda: seal("7.0", b""),
):
    print(as_user(1001, lambda: unseal("7.0", make())))
"""


def offer(task):
    return SimpleNamespace(task=task, host="here")


@pytest.fixture
def door_with(monkeypatch):
    name = uuid.uuid4().hex

    def make(secret):
        monkeypatch.setenv(SECRET, secret)
        return NetworkDoor(name, "127.0.0.1")

    return make


def test_tasks_meet_though_their_first_port_is_taken_and_one_with_another_secret_stays_out(door_with):
    door = door_with("the job's own secret")
    with socket.socket() as taken, ThreadPoolExecutor() as pool:
        taken.bind(("127.0.0.1", door.ports[0]))
        gathering = pool.submit(gather, door, 2, seconds=60)
        with pytest.raises(TrainingError, match="Task 1 on here did not reach task 0"):
            report_to_task_0(door_with("some other job's secret"), offer(1), seconds=1)
        assert not gathering.done()
        report_to_task_0(door_with("the job's own secret"), offer(1), seconds=60).send("hello")
        (member,) = gathering.result()
    assert (member.connection.recv(), member.address) == ("hello", "127.0.0.1")


def test_tasks_that_never_come_are_named():
    door = LocalDoor(uuid.uuid4().hex)
    with ThreadPoolExecutor() as pool:
        pool.submit(report_to_task_0, door, offer(2), seconds=2)
        with pytest.raises(TrainingError, match=r"Of SLURM's 4 tasks, these did not reach task 0 in 2 seconds: 1, 3\."):
            gather(door, 4, seconds=2)


def test_without_munge_or_a_good_secret_several_hosts_are_refused(door_with, monkeypatch, tmp_path):
    with pytest.raises(InputError, match="short enough to guess"):
        door_with("secret")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=f"cannot pass one on through MUNGE .* export {SECRET}="):
        door_with("")


def test_only_our_user_opens_a_sealed_secret_and_only_one_that_we_sealed_for_this_step(slurm):
    stranger, owner, forged, *unfit = slurm.run("/", sys.executable, "-c", AS_ANOTHER_USER).splitlines()
    assert "Unauthorized credential" in stranger
    assert (owner, forged) == (str(b"ours" * 8), "b'another user answers there'")
    assert unfit == ["b'what answers there has no secret that was sealed for this step'"] * 4

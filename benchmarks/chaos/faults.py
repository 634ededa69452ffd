"""The faults. Each yields once when it has struck, and once more when training goes on."""

import errno
import os
import signal
from contextlib import suppress

import psutil

from benchmarks.chaos.hosts import NODES, ip
from tests.support.command import wait_until


def _strike_a_worker(run, random, number, expected):
    known, rank = len(run.groups), random.randrange(len(run.workers))
    host, process = run.workers[rank]
    os.kill(process, number)
    yield
    run.wait_for_new_workers(known)
    yield
    assert f"Rank {rank} on {host} {expected}" in run.groups[known - 1], run.groups[known - 1]
    wait_until(lambda: not psutil.pid_exists(process), seconds=30)


def killed_worker(run, random):
    yield from _strike_a_worker(run, random, signal.SIGKILL, "was lost")


def stopped_worker(run, random):
    yield from _strike_a_worker(run, random, signal.SIGSTOP, "has not answered")


def killed_driver(run, random):
    known = len(run.groups)
    run.command.processes()
    run.command.process.kill()
    yield
    run.wait_until_all_have_gone()
    run.start()
    run.wait_for_new_workers(known)
    yield


def kill_during_a_save(run, random):
    known, (_, writer) = len(run.groups), run.workers[0]

    def is_saving():
        return any(
            not (folder / "manifest.json").exists() for folder in sorted(run.output.glob("checkpoints/step-*"))[-1:]
        )

    while True:
        assert run.command.process.poll() is None
        if is_saving():
            os.kill(writer, signal.SIGSTOP)
            wait_until(lambda: psutil.Process(writer).status() == psutil.STATUS_STOPPED)
            if is_saving():
                break
            os.kill(writer, signal.SIGCONT)
    os.kill(writer, signal.SIGKILL)
    yield
    run.wait_for_new_workers(known)
    yield
    assert "is incomplete" in run.groups[known - 1], run.groups[known - 1]


def damaged_checkpoint(run, random):
    known, (_, writer) = len(run.groups), run.workers[0]
    run.command.wait_until(lambda: len(run.checkpoints) > 1)
    os.kill(writer, signal.SIGSTOP)  # so that the newest stays the newest
    wait_until(lambda: psutil.Process(writer).status() == psutil.STATUS_STOPPED)
    file = random.choice(
        sorted(file for file in run.checkpoints[-1].iterdir() if not file.name.startswith(("manifest", "receipt")))
    )
    content = bytearray(file.read_bytes())
    place = random.randrange(len(content))
    content[place] ^= 1
    file.write_bytes(random.choice([content, content[:place]]))
    os.kill(writer, signal.SIGKILL)
    yield
    run.wait_for_new_workers(known)
    yield
    assert f"{file} is cut short or damaged" in run.groups[known - 1], run.groups[known - 1]


def full_disk(run, random):
    filler, complaints = run.output.parent / "filler", run.said.count(os.strerror(errno.ENOSPC))

    def has_complained():
        with suppress(OSError), filler.open("ab", buffering=0) as file:  # again, as old checkpoints make room
            while file.write(bytes(1 << 20)):
                pass
        return run.said.count(os.strerror(errno.ENOSPC)) > complaints

    run.command.wait_until(has_complained)
    last_good = run.checkpoints[-1]
    filler.unlink()
    yield
    run.command.wait_until(lambda: run.checkpoints[-1] > last_good)
    yield


def _lose_a_node(run, random, lose):
    """The run goes on with two workers."""
    known, (host, _) = len(run.groups), random.choice(run.workers)
    lose(host)
    yield
    run.wait_for_new_workers(known, count=2)
    yield


def bring_lost_node_back(run):
    """The run goes on with three workers again."""
    known = len(run.groups)
    for host in set(NODES) - {host for host, _ in run.workers}:
        run.hosts.bring_up(host)
        run.wait_for_new_workers(known, count=3)


def killed_node(run, random):
    yield from _lose_a_node(run, random, lambda host: run.hosts.kill(run.hosts.by_name[host]))


def cut_link(run, random):
    yield from _lose_a_node(run, random, lambda host: ip(f"link set {host} down"))


def notice_of_pre_emption(run, random):
    """As Kubernetes gives it."""
    yield from _lose_a_node(run, random, lambda host: run.hosts.by_name[host].terminate())


ON_ONE_MACHINE = [killed_worker, stopped_worker, killed_driver, kill_during_a_save, damaged_checkpoint, full_disk]
ON_A_CLUSTER = [killed_node, cut_link, notice_of_pre_emption]

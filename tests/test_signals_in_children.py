"""The processes that a task starts, in the command's process and in a worker, where it is off the main thread."""

import os
import subprocess
import sys

import pytest

WORKER = """
import multiprocessing, os, signal, subprocess, sys, threading, time
from orchestrator.signals import StopSignals, let_children_be_terminated

def from_a_stranger(pid):
    subprocess.run(["sh", "-c", f"kill -TERM {pid}; kill -USR1 {pid}"], check=True)

def end_program():
    with subprocess.Popen(["sleep", "40"]) as program:
        program.terminate()
    return program.returncode

def task():
    if sys.argv[1] == "worker":
        let_children_be_terminated()
    from_a_stranger(os.getpid())
    for _ in range(5):
        with multiprocessing.get_context("fork").Pool(2):
            pass
    with multiprocessing.get_context("fork").Pool(1) as pool:
        child = pool.apply(os.getpid)
        from_a_stranger(child)
        time.sleep(0.2)
        print(pool.apply(os.getpid) == child)
        print(pool.apply(end_program))
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=time.sleep, args=[40])
        child.start()
        child.terminate()
        child.join()
        print(child.exitcode)
    for before in (None, os.setsid):
        child = subprocess.Popen(["sleep", "40"], preexec_fn=before)
        child.terminate()
        print(child.wait())
    from_a_stranger(os.getpid())
    print("alive")

if sys.argv[1] == "in process":
    with StopSignals() as signals:
        sys.exit(task())
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
thread = threading.Thread(target=task)
thread.start()
thread.join()
"""

PLAIN = """
import multiprocessing, os, signal, time
from orchestrator.signals import StopSignals

def exit_code(target, *numbers):
    ready = multiprocessing.Event()
    child = multiprocessing.get_context("fork").Process(target=target, args=[ready])
    child.start()
    for number in numbers:
        ready.wait()
        os.kill(child.pid, number)
        time.sleep(0.2)
    child.join()
    return child.exitcode

def sleep(ready):
    ready.set()
    while True:  # Python runs a handler only after a sleep that began just as the signal came
        time.sleep(0.01)

def compute(ready):
    ready.set()
    sum(range(10**12))

def clean_up(ready):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    sleep(ready)

signal.signal(signal.SIGINT, signal.SIG_DFL)
with StopSignals() as signals:
    print(exit_code(compute, signal.SIGTERM), exit_code(clean_up, signal.SIGTERM))
    print(exit_code(sleep, signal.SIGINT, signal.SIGTERM), exit_code(sleep, signal.SIGINT, signal.SIGINT))
    signal.signal(signal.SIGTERM, lambda *_: os._exit(8))
    print(exit_code(sleep, signal.SIGTERM), signals.received)
"""


def printed(script, *arguments, **variables):
    command = ["timeout", "--signal=KILL", "30", sys.executable, "-u", "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("where", ["worker", "in process"])
def test_a_task_can_terminate_its_children_while_slurms_signals_spare_it_and_its_forks(where):
    assert printed(WORKER, where, SLURM_JOB_ID="7") == ["True", *["-15"] * 5, "alive"]


def test_a_fork_has_a_plain_scripts_handlers_and_outlives_only_the_first_ctrl_c():
    assert printed(PLAIN) == ["-15", "7", "-15", "-2", "8", "None"]

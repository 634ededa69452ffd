"""The processes of a task whose worker is shielded, as Ray runs it: off the main thread."""

import subprocess
import sys

WORKER = """
import multiprocessing, os, signal, subprocess, threading, time
from orchestrator.signals import let_children_be_terminated

def from_a_stranger(pid):
    subprocess.run(["sh", "-c", f"kill -TERM {pid}; kill -USR1 {pid}"], check=True)

def task():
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

signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
thread = threading.Thread(target=task)
thread.start()
thread.join()
"""


def test_a_task_can_terminate_its_children_while_slurms_signals_spare_it_and_its_forks():
    command = ["timeout", "--signal=KILL", "30", sys.executable, "-u", "-c", WORKER]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.split(), done.returncode) == (["True", "-15", "-15", "-15", "-15", "alive"], 0), done.stderr

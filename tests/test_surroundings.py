"""Commands in poor surroundings: a terminal that closes, no output, an ASCII locale, a long TMPDIR and a kill."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

import orchestrator
from orchestrator.storage.locks import is_locked, lock_folder
from orchestrator.storage.paths import StoragePath
from tests.support.command import wait_until
from tests.support.runs import ROOT, result, toy, written

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


@contextmanager
def python(*arguments, environment=ENVIRONMENT, **streams):
    def heed_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=heed_signals, **streams) as one:
        try:
            yield one
        finally:
            with suppress(ProcessLookupError):
                os.killpg(one.pid, signal.SIGKILL)


def test_a_task_that_prints_and_has_children_saves_when_its_ascii_terminal_closes(tmp_path):
    (scratch := tmp_path / ("é" * 40)).mkdir()
    options = {"habits": ["use_executor", "chatter"], "during": "loss"}
    training = {"duration": "1M steps", "loader_processes": 1}
    config = written(toy("parental.py:Parent", tmp_path / "run", options, training=training), tmp_path / "config.yaml")
    screen, terminal = pty.openpty()
    streams = {"stdout": terminal, "stderr": terminal, "environment": ENVIRONMENT | ASCII | {"TMPDIR": str(scratch)}}
    with python("-m", "orchestrator", "run", config, "--in-process", **streams) as run:
        os.close(terminal)
        shown = b""
        while b"  lr " not in shown or rb"gr\xf6\xdfe" not in shown:
            shown += os.read(screen, 4096)
            assert b"Traceback" not in shown, shown
        os.close(screen)
        metrics = tmp_path / "run/metrics.jsonl"
        size = metrics.stat().st_size
        wait_until(lambda: metrics.stat().st_size > size + 500 or run.poll() is not None)
        os.killpg(run.pid, signal.SIGHUP)
        assert run.wait(100) == 128 + signal.SIGHUP
    assert result(tmp_path / "run")["reason"] == "a signal asked it to stop"


def test_a_run_needs_no_standard_output(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert orchestrator.run(toy("parental.py:Parent", tmp_path, {"habits": ["fork"]}), in_process=True).steps == 6


def test_no_file_takes_the_place_of_a_closed_standard_stream(tmp_path):
    script = (
        "import os, sys; from orchestrator.cli import main; main(['schema'], standalone_mode=False); "
        "file = open(sys.argv[1], 'w'); print(sys.stdout.isatty()); os.write(1, b'stray'); os.write(2, b'stray')"
    )
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", sys.executable, "-c", script, tmp_path / "file"]
    subprocess.run(command, env=ENVIRONMENT, check=True)
    assert (tmp_path / "file").read_text() == ""


KILLED = """
import os, sys, time
from orchestrator.storage.locks import lock_folder
from orchestrator.storage.paths import StoragePath

folder = StoragePath.of(sys.argv[1])
with lock_folder(folder, print), (folder / "result.json").atomic_write(), (folder / "sub/file").atomic_write():
    if not os.fork():
        print("an orphan lives", flush=True)
    time.sleep(600)
"""


def test_after_a_kill_no_orphan_keeps_the_lock_and_no_partial_write_stays(tmp_path):
    folder = StoragePath.of(tmp_path)
    (tmp_path / "sub").mkdir()
    with python("-c", KILLED, tmp_path, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        (folder / "sub/other").write_text("")
        assert is_locked(folder) and len(list(tmp_path.rglob("*.partial-*"))) == 2
        run.kill()
        run.wait()
        (tmp_path / ".plan.json.partial-abcd_123").mkdir()  # as another host leaves one
        with lock_folder(folder, print):
            (folder / "sub/other").write_text("")
    assert list(tmp_path.rglob("*.partial-*")) == []


STUCK = """
import ctypes, sys, threading
from orchestrator.cli import watching
from orchestrator.config.resources import ResourcesConfig
from orchestrator.signals import StopSignals

def deadlock(library):
    mutex = ctypes.create_string_buffer(128)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)

watching._GRACE_SECONDS = 1
with watching.watched(ResourcesConfig(hang_timeout="0.5 seconds"), "preparing"), StopSignals():
    deadlock(getattr(ctypes, sys.argv[1])(None))
"""


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["without Python's lock", "with Python's lock"])
def test_a_command_that_is_stuck_in_compiled_code_shows_where_and_ctrl_c_ends_it(tmp_path, library):
    def has_ended():
        os.killpg(run.pid, signal.SIGINT)
        return run.poll() is not None

    shown = tmp_path / "shown"
    with shown.open("w") as file, python("-c", STUCK, library, stdout=file, stderr=file) as run:
        wait_until(lambda: "in deadlock" in shown.read_text(), seconds=60)
        wait_until(has_ended, seconds=60)
        assert run.returncode == -signal.SIGKILL

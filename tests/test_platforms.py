"""macOS and Windows, as far as Linux can stand in for them: by taking away what they lack."""

import os
import signal
import subprocess
import sys

import pytest

import orchestrator
from tests.support.runs import DIGITS, ROOT, column
from tests.tasks.images import pictures

AS_ON_WINDOWS = """
import click, runpy, signal, sys

sys.modules.update(fcntl=None, resource=None)
del signal.SIGHUP, signal.SIGKILL, signal.SIGURG, signal.SIGUSR1
sys.platform = "win32"
runpy.run_module("orchestrator", run_name="__main__")
"""


def test_windows_is_refused_in_one_sentence(monkeypatch):
    done = subprocess.run(
        [sys.executable, "-c", AS_ON_WINDOWS, "run", DIGITS], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, len(done.stderr.splitlines()), "WSL 2" in done.stderr) == (2, 1, True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        for call in (
            orchestrator.run,
            orchestrator.plan,
            orchestrator.tune,
            orchestrator.load_model,
            orchestrator.report,
        ):
            with pytest.raises(orchestrator.InputError, match="WSL 2"):
                call(DIGITS)


def test_loader_processes_need_nothing_that_macos_lacks(tmp_path, monkeypatch, capfd):
    for module, name in ((signal, "sigwaitinfo"), (os, "sched_getaffinity"), (os, "posix_fallocate")):
        monkeypatch.delattr(module, name)
    monkeypatch.setattr("threading.excepthook", lambda failure: os.write(2, repr(failure.exc_value).encode()))
    config = pictures.config(pictures.tinted(tmp_path / "data"), tmp_path / "run", loader_processes=1)
    orchestrator.run(config, in_process=True)
    assert len(column(tmp_path / "run", "train_loss")) == 5
    assert "Error" not in capfd.readouterr().err

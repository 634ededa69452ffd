import os
import pty
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

from orchestrator.events import Evaluated, Printed, Started, Stepped, WorkerInfo
from orchestrator.reporting.console import Console, NotebookConsole
from orchestrator.reporting.reporter import Reporter
from orchestrator.store.records import State
from orchestrator.store.run_folder import RunFolder
from tests.support.runs import job_for, toy

STARTED = Started([WorkerInfo(0, "host", 1, "CPU")], "gloo", State(), [])


def reporter(folder, console):
    return closing(Reporter(job_for(toy("Points", folder), 1).plan, RunFolder(folder), console))


def everything_on(screen):
    """A terminal hands its text over in pieces, and reports its end as an error."""
    pieces = []
    with suppress(OSError):
        while piece := os.read(screen, 65536):
            pieces.append(piece)
    os.close(screen)
    return b"".join(pieces).decode()


def test_a_terminal_gets_a_bar_and_the_log_plain_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, reporter(tmp_path, Console(stream)) as report:  # noqa: PTH123
        report(STARTED)
        report(Stepped(3, lr=0.25, loss=1.5, is_logged=True))
        report(Printed("[bold]mine[/oops]"))
    shown, logged = everything_on(screen), (tmp_path / "train.log").read_text()
    assert all(part in shown for part in ("3/6  loss 1.5  lr 0.25", "left", "[bold]mine[/oops]"))
    assert "step 3/6" not in shown
    assert "step 3/6  loss 1.5  lr 0.25\n" in logged
    assert "\x1b" not in logged


def test_the_log_goes_on_when_the_pipe_has_closed(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream, reporter(tmp_path, Console(stream)) as report:  # noqa: PTH123
        report(Printed("first"))
        report(Printed("second"))
    assert "second" in (tmp_path / "train.log").read_text()


def test_a_notebook_redraws_evaluations_and_prints_the_tasks_own_lines(tmp_path, monkeypatch, capsys):
    drawn = []

    def display(bundle, **_):
        drawn.append(bundle["text/plain"])
        return SimpleNamespace(update=display)

    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    with reporter(tmp_path, NotebookConsole()) as report:
        report(STARTED)
        report(Evaluated(State(step=2), {"val_loss": 0.25}))
        report(Printed("step 2 has my own val_score"))
    printed = capsys.readouterr().out
    assert "val_loss 0.25" in drawn[-1] and "val_loss" not in printed
    assert "val_score" in printed and "val_score" not in drawn[-1]
    assert "val_loss 0.25" in (tmp_path / "train.log").read_text()

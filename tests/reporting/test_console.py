import os
import pty
from contextlib import suppress

from orchestrator.events import Printed, Started, Stepped, WorkerInfo
from orchestrator.reporting.console import Console
from orchestrator.reporting.reporter import Reporter
from orchestrator.store.records import State
from tests.support.runs import job_for, toy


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
    plan, (screen, terminal) = job_for(toy("Points", tmp_path), 1).plan, pty.openpty()
    with open(terminal, "w") as stream, Reporter(plan, tmp_path / "log", Console(stream)) as report:  # noqa: PTH123
        report(Started([WorkerInfo(0, "host", 1, "CPU")], "gloo", State(), []))
        report(Stepped(3, lr=0.25, loss=1.5, is_logged=True))
        report(Printed("[bold]mine[/oops]"))
    shown, logged = everything_on(screen), (tmp_path / "log").read_text()
    assert all(part in shown for part in ("3/6  loss 1.5  lr 0.25", "left", "[bold]mine[/oops]"))
    assert "step 3/6" not in shown
    assert "step 3/6  loss 1.5  lr 0.25\n" in logged
    assert "\x1b" not in logged


def test_the_log_goes_on_when_the_pipe_has_closed(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    plan = job_for(toy("Points", tmp_path), 1).plan
    with open(writer, "w") as stream, Reporter(plan, tmp_path / "log", Console(stream)) as report:  # noqa: PTH123
        report(Printed("first"))
        report(Printed("second"))
    assert "second" in (tmp_path / "log").read_text()

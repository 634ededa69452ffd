import bdb
import io
import re
import sys

import pytest

import orchestrator
from orchestrator.cli import main
from orchestrator.launch.stalls import StallMonitor, current_monitor, reporting_stalls
from tests.support.runs import toy


def minutes_of_messages(monitor, said, each_minute=lambda: None):
    minutes = []
    for minute in range(50):
        each_minute()
        monitor.look(60)
        minutes += [minute] * (len(said) - len(minutes))
    return minutes


def test_a_stall_is_reported_at_the_limit_and_at_each_doubling_with_its_phase_and_stack():
    said = []
    assert minutes_of_messages(StallMonitor(600, said.append, "Rank 0", "saving"), said) == [10, 20, 40]
    assert all(part in said[1] for part in ("Rank 0", "saving", "20 minutes", "in look"))


def test_nothing_is_said_while_batches_come():
    monitor = StallMonitor(600, (said := []).append, "Rank 0", "saving")
    assert minutes_of_messages(monitor, said, monitor.heartbeat.beat) == []


def test_nothing_is_said_in_a_debugger():
    monitor = StallMonitor(600, (said := []).append, "Rank 0", "saving")
    tracer = sys.gettrace()
    assert bdb.Bdb().runcall(minutes_of_messages, monitor, said) == []
    sys.settrace(tracer)


def test_an_outer_monitor_is_silent_only_while_an_inner_one_watches():
    said = []
    with reporting_stalls(600, said.append, "preparing"):
        outer = current_monitor()
        with reporting_stalls(None, said.append, "starting"):
            assert minutes_of_messages(outer, said) == []
        assert len(minutes_of_messages(outer, said)) == 3


class OpensTheGate(io.StringIO):
    """Standard output, which lets the task go on once a message has shown where it waits."""

    def __init__(self, gate):
        super().__init__()
        self.gate, self.message = gate, None

    def write(self, text):
        if re.search(r'parental\.py", line \d+, in wait\n', text):  # on a busy machine, other waits are shown too
            self.message = self.message or text
            self.gate.touch()


@pytest.mark.parametrize(
    ("hook", "phase"),
    [("model", "starting"), ("loss", "starting"), ("after_step", "no progress"), ("metrics", "metrics")],
)
def test_a_run_in_process_says_where_it_waits_and_completes(tmp_path, monkeypatch, hook, phase):
    monkeypatch.setattr(sys, "stdout", screen := OpensTheGate(tmp_path / "gate"))
    options = {"habits": ["wait"], "during": hook, "gate": str(screen.gate)}
    config = toy("parental.py:Parent", tmp_path / "run", options, resources={"hang_timeout": "0.2 seconds"})
    assert orchestrator.run(config, in_process=True).status == "completed"
    assert screen.message.startswith("Rank 0 on ") and phase in screen.message.splitlines()[0]
    assert "in wait" in (tmp_path / "run/train.log").read_text()


def test_planning_from_python_says_where_it_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := OpensTheGate(tmp_path / "gate"))
    options = {"habits": ["wait"], "during": "dataset", "gate": str(screen.gate)}
    orchestrator.plan(toy("parental.py:Parent", tmp_path / "run", options, resources={"hang_timeout": "0.2 seconds"}))
    assert "preparing the task and its data" in screen.message


def test_predict_says_where_it_waits(tmp_path, monkeypatch):
    options = {"habits": ["wait"], "during": "predict", "gate": str(tmp_path / "gate")}
    config = toy("parental.py:Parent", tmp_path / "run", options, resources={"hang_timeout": "0.5 seconds"})
    orchestrator.run(config, in_process=True)
    monkeypatch.setattr(sys, "stdout", screen := OpensTheGate(tmp_path / "gate"))
    main(["predict", f"{tmp_path}/run", "validation", "--out", f"{tmp_path}/out.csv"], standalone_mode=False)
    assert "no progress" in screen.message and (tmp_path / "out.csv").exists()


def test_a_trial_in_process_says_where_it_waits_and_completes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := OpensTheGate(tmp_path / "gate"))
    options, tune = (
        {"habits": ["wait", "fork"], "gate": str(screen.gate)},
        {"space": {"optimizer.lr": {"grid": [0.1]}}, "prune": False},
    )
    config = toy("parental.py:Parent", tmp_path / "run", options, tune=tune, resources={"hang_timeout": "0.2 seconds"})
    assert orchestrator.tune(config, in_process=True).best.trial == 1
    assert screen.message.startswith("Trial 1 ")

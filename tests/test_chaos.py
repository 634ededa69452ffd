"""Real faults in real runs. The script itself compares the checksums and the metrics, and looks for processes left."""

import json
import subprocess
import sys

import pytest

from tests.support.programs import need_namespaces
from tests.support.runs import ROOT

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1200)]


def chaos(folder, *options):
    need_namespaces()
    command = [sys.executable, "-m", "benchmarks.chaos", "--json", folder / "report.json", "--steps=250", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (report,) = json.loads((folder / "report.json").read_text())
    return report


def test_a_run_goes_from_three_workers_to_two_and_back_as_nodes_are_cut_off_and_given_notice(tmp_path):
    """A killed node is left to the benchmark: its peers see a killed worker, and the cluster a node that has gone."""
    faults = ("--only", "cut_link", "notice_of_pre_emption")
    restarts = chaos(tmp_path, "--machine-runs=0", "--cluster-runs=1", *faults)["result"]["restarts"]
    assert [restart["workers"] for restart in restarts] == [2, 3, 2]
    assert restarts[1]["cause"] == "more workers"
    assert [restart["cause"] for restart in restarts[::2]].count("pre-emption") == 1


def test_a_run_survives_killed_and_frozen_workers_a_killed_driver_bad_saves_and_a_full_disk(tmp_path):
    report = chaos(tmp_path, "--machine-runs=1", "--cluster-runs=0")
    assert len(report["faults"]) == 6
    assert sorted(restart["cause"] for restart in report["result"]["restarts"]) == ["hang", *["worker lost"] * 3]

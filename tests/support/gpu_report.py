"""The pytest plugin of `make test-gpu`: one short file of versions and results, with no host's or user's name."""

import platform
import re
import subprocess
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest
import torch

from orchestrator.installation import __version__
from tests.support.gpus import ARE_PRETEND
from tests.support.runs import ROOT

_PACKAGES = ("torch", "triton", "ray", "transformers")
_results = {}


def pytest_addoption(parser):
    parser.addoption("--gpu-report", type=Path, required=True, help="the file to write")


def pytest_runtest_logreport(report):
    if report.failed or report.skipped or report.when == "call":
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else crash.message if crash else ""
        _results[report.nodeid.rpartition("/")[2]] = report.outcome, reason


def pytest_collectreport(report):
    if report.failed:
        _results[report.nodeid] = "failed", report.longreprtext.splitlines()[-1]


def pytest_sessionfinish(session):
    session.config.option.gpu_report.write_text(_anonymous("\n".join([*_versions(), "", *_summary()])) + "\n")
    if not torch.cuda.is_available():  # every test was skipped, which must not look like a success
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if not torch.cuda.is_available():
        terminalreporter.write_line("torch can use no GPU, so nothing was tested. `orchestrator doctor` may say why.")
    terminalreporter.write_line(f"Please send us {config.option.gpu_report}, whatever it says.")


def _versions():
    cards = _output("nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader")
    installed = {one.name.lower(): one.version for one in metadata.distributions()}
    has_libraries = torch.cuda.is_available() and not ARE_PRETEND
    return [
        f"orchestrator {__version__} {_output('git', 'describe', '--always', '--dirty')}",
        f"Python {platform.python_version()} on {platform.platform()}",
        ", ".join(f"{name} {installed.get(name, 'absent')}" for name in _PACKAGES),
        f"CUDA {torch.version.cuda}"
        + (f", NCCL {torch.cuda.nccl.version()}, cuDNN {torch.backends.cudnn.version()}" if has_libraries else ""),
        *(f"{count} × {card}" for card, count in Counter(cards.splitlines()).items()),
        f"cards that torch can use: {torch.cuda.device_count() * torch.cuda.is_available()}",
    ]


def _summary():
    counts = Counter(outcome for outcome, _ in _results.values())
    skips = Counter(reason for outcome, reason in _results.values() if outcome == "skipped")
    failures = {test: reason for test, (outcome, reason) in _results.items() if outcome == "failed"}
    return [
        ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")),
        *(f"skipped {count}: {reason}" for reason, count in skips.items()),
        *(f"FAILED {test}\n    {_ends(_anonymous(reason))}" for test, reason in failures.items()),
    ]


def _ends(text):
    """A failure's start says what was expected, and its end most often why."""
    words = " ".join(text.split())
    return words if len(words) < 500 else f"{words[:150]} ... {words[-350:]}"


def _anonymous(text):
    text = re.sub(r"(?<![\w.])/(?:[^\s/'\"]+/)+", ".../", text)
    return re.sub(rf"\b{re.escape(platform.node())}\b", "HOST", re.sub(r"GPU-[\da-f-]{13,}", "GPU-...", text))


def _output(*command):
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""

"""`python -m orchestrator run`, as a user runs it. Each start of Ray is slow, so each test checks much."""

import ipaddress
import json
import re
import signal
import socket
import time
from contextlib import suppress

import psutil
import pytest

from orchestrator.events import Started
from tests.support.plain import largest_difference
from tests.support.runs import DIGITS, ROOT, TOYS, result, rows, toy, weights, written

pytestmark = pytest.mark.ray

# Imported first by every Python process, Ray's included. It refuses, so nothing leaves even if the product errs.
NETWORK_WATCH = """
import os, sys

def watch(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        target = arguments[0] if event == "socket.getaddrinfo" else arguments[1]
        if event == "socket.connect" and not isinstance(target, tuple):
            return
        host = str(target[0] if isinstance(target, tuple) else target)
        with open(os.environ["NETWORK_WATCH"], "a") as file:
            print(host, file=file)
        if host not in ("127.0.0.1", "::1", "localhost"):
            raise OSError("the test allows only loopback")

sys.addaudithook(watch)
"""


def listening_addresses(processes):
    addresses = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            addresses += [link.laddr for link in process.net_connections("tcp") if link.status == "LISTEN"]
    return addresses


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def troubled(tmp_path, trouble, at, workers, on_rank=0, **sections):
    (tmp_path / "trouble").write_text(trouble)
    options = {"trouble_file": str(tmp_path / "trouble"), "at": at, "on_rank": on_rank, "dropout": 0.3, "size": 797}
    config = toy(
        "Troubled",
        tmp_path / "run",
        options | {"validation": 9},
        training={"duration": "2 epochs", "micro_batch_size": 2},
        optimizer={"name": "adamw", "lr": 0.01, "warmup": "10 steps", "schedule": "cosine"},
        resources={"workers": workers},
        **sections,
    )
    return config, written(config, tmp_path / "config.yaml")


def assert_matches_an_unbroken_run(ranks, config, tmp_path):
    ranks.train(config | {"output": str(tmp_path / "unbroken")}, 2)
    assert largest_difference(weights(tmp_path / "run"), weights(tmp_path / "unbroken")) < 1e-10
    assert rows(tmp_path / "run") == [pytest.approx(row, abs=1e-10) for row in rows(tmp_path / "unbroken")]


def test_digits_trains_on_two_workers_quietly_privately_and_leaves_nothing(command, tmp_path):
    home, scratch, watch, output = (tmp_path / name for name in ("home", "tmp", "watch", "run"))
    for folder in (home, scratch, watch):
        folder.mkdir()
    (watch / "sitecustomize.py").write_text(NETWORK_WATCH)
    environment = {"HOME": home, "TMPDIR": scratch, "PYTHONPATH": f"{watch}:{ROOT}", "NETWORK_WATCH": watch / "hosts"}
    run = command("run", DIGITS, "output=run", "resources.gpus=none", environment=environment)

    run.wait_until(lambda: "Starting the workers" in run.stdout)
    second = command("run", DIGITS, "output=run", "--restart").finish(2)
    assert str(output) in second.stderr and f"process {run.process.pid} " in second.stderr
    run.wait_until(lambda: "Training on" in run.stdout)
    listening = listening_addresses(run.processes())
    run.finish(0)

    assert result(output)["best"]["val_accuracy"] >= 0.96
    assert [result(output)[key] for key in ("status", "workers", "steps")] == ["completed", 2, 460]
    set_up = r"Training on 2 devices with dtype float32: world size 2, gloo, master address 127\.0\.0\.1, port (\d+)"
    (port,) = re.findall(set_up, (output / "train.log").read_text())
    assert f"rank 1: host {socket.gethostname()}" in (output / "train.log").read_text()
    assert int(port) in [address.port for address in listening]
    assert [address for address in listening if not is_loopback(address.ip)] == []
    assert set((watch / "hosts").read_text().split()) - {"::1", "localhost"} == {"127.0.0.1"}
    assert run.stderr == ""
    assert "Started a local Ray" in (output / "ray.log").read_text()
    assert not re.search(r"pid=|INFO|\x1b", run.stdout)
    assert run.processes() == []
    assert list(home.iterdir()) == []


def test_sigterm_saves_mid_epoch_and_three_workers_end_with_the_unbroken_runs_weights(command, ranks, tmp_path):
    config, path = troubled(tmp_path, "dawdle", at=5, workers=2)
    first = command("run", path, "--json", environment={"HOME": str(tmp_path)})
    first.wait_until((tmp_path / "trouble.met").exists)
    first.process.terminate()
    first.finish(128 + signal.SIGTERM)

    stopped = json.loads(first.stdout)
    assert stopped == result(tmp_path / "run")
    assert stopped["status"] == "interrupted"
    assert 3 <= stopped["steps"] < 100
    assert f"hello from rank 0 [bold]at home in {tmp_path}\n" in first.stderr
    assert "hello from rank 1" not in first.stderr
    assert first.processes() == []

    (tmp_path / "trouble").unlink()
    assert ranks.train(config, 3).status == "completed"
    assert [event.state.step for event in ranks.events if isinstance(event, Started)] == [stopped["steps"]]
    assert_matches_an_unbroken_run(ranks, config, tmp_path)


def test_an_exception_on_rank_1_gives_one_traceback_and_no_retry(command, tmp_path):
    run = command("run", troubled(tmp_path, "raise", at=3, workers=2, on_rank=1)[1])
    run.wait_until(lambda: "Training on" in run.stdout)
    run.finish(1)
    assert run.stderr.startswith(f"Rank 1 on {socket.gethostname()} failed.\nTraceback")
    assert run.stderr.endswith("RuntimeError: a typo in the task\n")
    assert (run.stdout + run.stderr).count("Traceback") == run.stdout.count("Training on") == 1
    assert "site-packages/ray" not in run.stderr
    assert result(tmp_path / "run")["status"] == "failed"
    assert run.processes() == []


def test_a_stuck_rank_is_named_with_its_stack_restarted_and_at_last_given_up(command, tmp_path):
    _, path = troubled(tmp_path, "hang", at=9, workers=2, on_rank=1)
    run = command("run", path, "resources.max_failures=1", "resources.hang_timeout=8 seconds").finish(1)
    assert run.stderr.startswith(f"Rank 1 on {socket.gethostname()} ")
    assert all(part in run.stderr for part in ("8 seconds", f'File "{TOYS}"', "[trouble])", "max_failures (1)"))
    assert [restart["cause"] for restart in result(tmp_path / "run")["restarts"]] == ["hang"]
    assert run.processes() == []


def test_a_second_ctrl_c_ends_a_stuck_run_at_once(command, tmp_path):
    run = command("run", troubled(tmp_path, "hang", at=3, workers=1)[1])
    run.wait_until((tmp_path / "trouble.met").exists)
    run.press_ctrl_c()
    run.wait_until(lambda: "Ask again" in run.stdout)
    time.sleep(1)
    assert run.process.poll() is None
    run.press_ctrl_c()
    run.finish(128 + signal.SIGINT, timeout=30)
    assert (run.stderr, run.processes(), result(tmp_path / "run")["status"]) == ("", [], "interrupted")


def test_ctrl_c_while_ray_starts_does_not_wait_for_a_step(command, tmp_path):
    run = command("run", troubled(tmp_path, "hang", at=1, workers=1)[1])
    run.wait_until(lambda: "Starting the workers" in run.stdout)
    run.press_ctrl_c()
    run.finish(128 + signal.SIGINT, timeout=60)
    assert (run.stderr, run.processes()) == ("", [])

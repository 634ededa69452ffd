"""The Jobs client against addresses that lead nowhere or to no usable cluster, and its reading of jobs and logs."""

import io
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.job_submission import JobStatus

from orchestrator.commands.jobs import JobCommands
from orchestrator.errors import InputError, TrainingError
from orchestrator.launch.jobs import client
from orchestrator.launch.jobs.address import dashboard_address
from orchestrator.launch.jobs.client import JobRecord, Unreachable
from orchestrator.reporting.console import Console
from tests.support.free_ports import free_port
from tests.support.runs import DIGITS


@pytest.fixture
def serving():
    """Starts a server that gives this answer to everything, but fails at a log."""
    servers = []

    def start(body):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(500 if self.path.endswith("/logs") else 200)
                self.end_headers()
                self.wfile.write(body.encode())

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def no_cluster_is_set(monkeypatch):
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("ray.dashboard.modules.dashboard_sdk.get_auth_headers_if_auth_enabled", lambda _: {})


def test_the_flag_overrides_the_variables(monkeypatch, serving):
    with pytest.raises(InputError, match="give --address"):
        dashboard_address(None)
    monkeypatch.setenv("RAY_ADDRESS", nowhere := f"127.0.0.1:{free_port()}")
    assert dashboard_address(None) == f"http://{nowhere}"
    url = serving('{"ray_version": "2.99.0"}')
    assert client.Dashboard(dashboard_address(f"{url}/")).ray_version == "2.99.0"


@pytest.mark.parametrize("address", ["auto", "ray://head:10001", "http://head:port", "http://", "os://x"])
def test_what_is_no_url_of_a_dashboard_is_refused(address):
    with pytest.raises(InputError, match="not the address"):
        dashboard_address(address)


def test_a_closed_port_is_named_without_the_password():
    port = free_port()
    with pytest.raises(InputError, match=f"Cannot reach .* http://127.0.0.1:{port}: Connection ref"):
        client.Dashboard(f"http://me:hunter2@127.0.0.1:{port}")


def test_a_port_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(client, "_VERSION_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match="timed out"):
        client.Dashboard(f"http://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize("body", ["<html>", "{}", "[]"])
def test_another_web_server_is_told_from_a_dashboard(serving, body):
    with pytest.raises(InputError, match=r"answers, but.* http://127.0.0.1:8265"):
        client.Dashboard(serving(body))


def test_a_ray_above_the_bound_is_refused_as_too_new_with_both_versions(command, serving):
    arguments = ["submit", DIGITS, "--address", serving('{"ray_version": "2.62.0"}'), "--json"]
    run = command(*arguments, environment={"RAY_AUTH_MODE": "disabled"}).finish(2)
    assert re.search(r"Ray 2.62.0.* too new.* ray>=2.61,<2.62", json.loads(run.stdout)["error"])
    assert len(run.stderr.splitlines()) == 1


def test_a_bad_address_is_refused_without_importing_ray(command):
    run = command("jobs", "list", "--address", "auto", environment={"PYTHONPROFILEIMPORTTIME": "1"}).finish(2)
    imported = re.findall(r"\| +(\w+)$", run.stderr, re.MULTILINE)
    assert ("click" in imported, "ray" in imported) == (True, False)


@pytest.mark.parametrize(
    ("status", "code", "error_type", "expected"),
    [
        ("RUNNING", None, None, None),
        ("STOPPED", None, None, 143),
        ("FAILED", 130, None, 130),
        ("FAILED", -9, None, 137),
        ("FAILED", None, "RUNTIME_ENV_SETUP_FAILURE", 2),
        ("FAILED", None, "JOB_SUPERVISOR_ACTOR_DIED", 1),
    ],
)
def test_rays_record_of_a_job_becomes_an_exit_code(status, code, error_type, expected):
    assert record_of(status, code, error_type).exit_code == expected


def test_a_failed_install_is_told_in_pips_words_and_without_a_password():
    message = "Traceback\n  File pip.py\nLast 50 lines of stdout:\n    ERROR: nothing at https://me:pw@index/\n"
    problem = record_of("FAILED", None, "RUNTIME_ENV_SETUP_FAILURE", message).problem
    assert problem.splitlines()[1:] == ["    ERROR: nothing at https://index/"]


def test_a_log_that_ray_cannot_read_gets_a_warning_and_the_jobs_record(serving, monkeypatch):
    board, logged = client.Dashboard(serving('{"ray_version": "2.99.0"}')), io.StringIO()
    monkeypatch.setattr(board, "job", lambda _: record_of("SUCCEEDED", 0, None))
    commands = JobCommands(board, Console(logged))
    record, answer = commands.follow("a")
    assert (record.exit_code, answer["status"], "error" in answer) == (0, "succeeded", False)
    assert commands.stop("a")["status"] == "succeeded"
    assert logged.getvalue().count("job-driver-a.log") == 2


def record_of(status, code, error_type, message=None):
    unused = dict.fromkeys(["metadata", "start_time", "end_time"]) | {"message": message}
    details = SimpleNamespace(
        submission_id="a", status=JobStatus(status), driver_exit_code=code, error_type=error_type, **unused
    )
    return JobRecord.of(details)


LINES = ["step 1", "", '{"format_version": is no JSON', "naïve", "no end of line"]
LOG = "\n".join(["Running entrypoint for job a: python", *LINES[:4], '{"format_version": 1, "steps": 6}', LINES[4]])


@given(st.lists(st.tuples(st.integers(0, len(LOG)), st.integers(1, 30))))
def test_each_line_is_logged_once_wherever_connections_break(connections):
    reader = client.LogReader((logged := []).append)
    for length, piece in connections:
        for start in range(0, length, piece):
            reader.feed(LOG[start : min(start + piece, length)], start)
    reader.finish(LOG)
    assert (logged, reader.result) == (LINES, {"format_version": 1, "steps": 6})


def test_a_cluster_that_stays_away_is_given_up_on_with_the_command_to_go_on(monkeypatch):
    class Gone:
        address = "http://head:8265"

        def job(self, job):
            raise Unreachable("No answer.")

    monkeypatch.setattr(client, "RECONNECT_SECONDS", 0.01)
    monkeypatch.setattr(client, "_RETRY_SECONDS", 0.002)
    with pytest.raises(TrainingError, match="jobs logs a --follow --address http://head:8265"):
        client.follow(Gone(), "a", client.LogReader((logged := []).append))
    assert ["Trying again" in line for line in logged] == [True]

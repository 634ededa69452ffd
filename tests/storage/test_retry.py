import errno
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from pyarrow import fs

from orchestrator.storage import buckets, retry
from orchestrator.storage.paths import StoragePath


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retry, "time", clock)
    return clock


def test_two_minutes_of_tries_follow_a_failure_however_long_the_transfer_had_taken(clock):
    def transfer():
        clock.sleep(0 if clock.now else 130)
        raise OSError(errno.ECONNRESET, "reset")

    with pytest.raises(retry.StorageFailure, match="Could not save: reset"):
        retry.retry_io("save", transfer)
    assert clock.now == 130 + 120


class Gcs(BaseHTTPRequestHandler):
    """Starts an upload, and then answers its data with the server's `status`."""

    def do_GET(self):
        self.answer(404)

    def do_POST(self):
        self.answer(200, Location=f"http://{self.headers['Host']}/upload")

    def do_PUT(self):
        self.answer(self.server.status)

    def answer(self, status, **headers):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"error": {"code": status, "message": "no"}}).encode() if status != 200 else b"garbled"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("status", [200, 400, 410, 499])
def test_whatever_gcs_answers_to_a_write_is_worth_another_try(monkeypatch, status):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gcs) as server:
        server.status = status
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        client = fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=f"127.0.0.1:{server.server_port}")
        monkeypatch.setattr(buckets, "filesystem_of", lambda _: client)
        with pytest.raises(buckets.BucketError) as failure:
            StoragePath.of("gs://bucket/file").write_text("text")
        server.shutdown()
    assert retry.is_transient(failure.value)


@pytest.mark.parametrize("question", ["exists", "is_file", "children"])
def test_a_stale_handle_is_an_error_and_not_a_missing_file(tmp_path, monkeypatch, question):
    def stale(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr("os.stat", stale)
        for name in ("exists", "is_file", "is_dir"):  # as Python 3.14's answer
            patch.setattr(f"pathlib.Path.{name}", lambda _: False)
        getattr(StoragePath.of(tmp_path), question)()

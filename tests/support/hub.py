"""A stand-in for the Hugging Face Hub on loopback, with the requests that reading a data set makes."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

REPO = "owner/name"


class Hub:
    def __init__(self):
        self.commits, self.branches, self.downloaded, self.is_gated = {}, {}, [], False

    def push(self, files, branch="main"):
        files = {".gitattributes": "", **files}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = {name: text.encode() for name, text in files.items()}, commit
        return commit

    def answer(self, method, path):
        """The status, headers and body."""
        repo, action, revision, name = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", path
        ).groups()
        commit, name = self.branches.get(unquote(revision), revision), unquote(name)
        if repo != REPO:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "revision":
            return 200, {}, json.dumps({"id": repo, "sha": commit}).encode()
        if action == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            return 200, {}, json.dumps(tree).encode()
        if self.is_gated and name != "README.md":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        self.downloaded += [name] * (method == "GET")
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'}, files[name]


@contextmanager
def serving(cache, monkeypatch):
    """Yield the hub, which huggingface_hub then takes for the real one."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            path += "/revision/main" * bool(re.fullmatch(r"/api/datasets/[^/]+/[^/]+", path))
            status, headers, body = hub.answer(self.command, path) if "/datasets/" in path else (404, {}, b"")
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        switches = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in (settings | switches).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()

"""A stand-in for the Hub, on a port of this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

COMMITS = {"main": "a" * 40, "old": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """org/NAME is the folder NAME, and its revision `old` is NAME-old. `statuses` overrides the answer for a file."""
    state = SimpleNamespace(downloads=[], statuses={}, codes={401: "RepoNotFound", 404: "EntryNotFound"})

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if self.path.startswith("/api/"):
                return self.describe()
            _, _, repository, _, revision, name = self.path.split("/", 5)
            commit = COMMITS.get(revision, revision)
            path = tmp_path / (f"{repository}-old" if commit == COMMITS["old"] else repository) / name
            content = path.read_bytes() if path.is_file() else b""
            allowed = self.headers["Authorization"] == "Bearer hf_secret"
            status = state.statuses.get(name, 401 if not allowed else 200 if content else 404)
            self.send_response(status)
            self.send_header("X-Error-Code", state.codes.get(status, ""))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            if self.command == "GET" and content:
                state.downloads.append(name)
                self.wfile.write(content)

        do_GET = do_HEAD

        def describe(self):
            files = [{"type": "file", "path": path.name, "size": 1, "oid": "0"} for path in tmp_path.glob("base/*")]
            folder = tmp_path / self.path.split("/")[4].partition("?")[0]
            names = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.*")]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(files if "/tree/" in self.path else {"id": "a", "sha": "a" * 40, "siblings": names}).encode()
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        state.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield state
        server.shutdown()

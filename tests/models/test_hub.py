"""A private, sharded repository with two revisions, on a stand-in for the Hub."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import transformers

from ffnserve_server.format.manifest import read_manifest
from tests.judges import small_config
from tests.support import command

COMMITS = {"main": "a" * 40, "old": "b" * 40}


@pytest.fixture
def hub(tmp_path):
    transformers.LlamaModel(small_config("llama")).save_pretrained(tmp_path / COMMITS["old"], max_shard_size="4KB")
    transformers.MambaModel(small_config("mamba")).save_pretrained(tmp_path / COMMITS["main"])
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, name = self.path.split("/")[-2:]
            path = tmp_path / COMMITS.get(revision, revision) / name
            content = path.read_bytes() if path.is_file() else b""
            allowed = self.headers["Authorization"] == "Bearer hf_secret"
            self.send_response(401 if not allowed else 200 if content else 404)
            self.send_header("X-Error-Code", "EntryNotFound" if allowed else "RepoNotFound")
            self.send_header("X-Repo-Commit", path.parent.name)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            if self.command == "GET" and content:
                downloads.append(name)
                self.wfile.write(content)

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        yield env | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": "hf_secret"}, downloads
        server.shutdown()


def test_only_what_is_wanted_is_downloaded(hub, tmp_path):
    env, downloads = hub
    arguments = ("--layers", "1", "--out", tmp_path / "m")
    assert "HF_TOKEN" in command("export", "org/private@old", *arguments, env=env | {"HF_TOKEN": "hf_wrong"}).stderr
    assert "model_type 'mamba'" in command("export", "org/private", *arguments, env=env).stderr
    assert downloads == ["config.json"]
    done = command("export", "org/private@old", *arguments, env=env)
    assert done.returncode == 0, done.stderr
    manifest, shards = read_manifest(tmp_path / "m"), list((tmp_path / COMMITS["old"]).glob("*.safetensors"))
    assert manifest.source == f"org/private@{COMMITS['old']}"
    assert manifest.source_digests == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in shards}
    assert 0 < sum(name.endswith(".safetensors") for name in downloads) <= len(shards) / 2

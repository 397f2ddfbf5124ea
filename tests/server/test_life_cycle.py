import shutil
import signal
import threading
import weakref

import onnx
import pytest

from ffnserve_ir.folder.files import content_name
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_server.core import dispatcher
from ffnserve_server.engine.cpu import Cpu
from ffnserve_server.runtime import lifecycle
from tests.support import RAW, computed, editing_manifest, every_form, hosted, queued, row_error, rows, served, until

PATH = "/v1/models/m/transform"


@pytest.fixture
def watched(tmp_path, repository, monkeypatch):
    """`m` is an alias of `block`."""
    monkeypatch.setattr(lifecycle, "WATCH_SECONDS", 0.01)
    shutil.copytree(repository, tmp_path, dirs_exist_ok=True)
    (tmp_path / "m").symlink_to("block")
    with hosted(tmp_path, watch=True) as server:
        yield server


def relink(repository, target):
    (repository / ".next").symlink_to(target)
    (repository / ".next").replace(repository / "m")
    return read_manifest(repository / target).fingerprint


def fingerprint(server, name="m"):
    return server.get(f"/v1/models/{name}").json().get("fingerprint")


def test_liveness_answers_while_models_load_and_readiness_waits(repository):
    go = threading.Event()
    with hosted(ready=False, resolve=lambda _: go.wait(60) and [repository]) as server:
        assert server.get("/health/live").status == server.get("/metrics").status == 200
        server.get("/health/ready").refused(503, "loading")
        server.post(PATH, b"", RAW).refused(503, "loading")
        go.set()
        until(lambda: server.get("/health/ready").status == 200)


def test_sigterm_finishes_what_was_accepted_and_turns_away_the_rest(repository, modules):
    x = rows(4, 8)
    with served(repository) as server, server.open("/v1/models/block/transform", x[:2].tobytes(), x.nbytes) as sock:
        until(lambda: b'ffnserve_pending_bytes{worker="0"} 64' in server.get("/metrics").body)
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.get("/health/ready").status == 503)
        server.post("/v1/models/block/transform", b"", RAW).refused(503, "draining")
        assert server.get("/health/live").status == 200
        sock.sendall(x[2:].tobytes())
        reply = b"".join(iter(lambda: sock.recv(4096), b""))
        assert reply.startswith(b"HTTP/1.1 200")
        assert row_error(memoryview(reply[-x.nbytes :]).cast("f", x.shape), computed(modules["block"], x)) < 1e-5
        assert server.process.wait(60) == 0


def test_ten_reloads_under_load_fail_nothing_and_no_answer_mixes_versions(watched, tmp_path, modules, pool):
    x, done = rows(2000, 8), threading.Event()

    def load():
        seen = set()
        while not done.is_set():
            y = watched.transform("m", x)
            seen.add(next(name for name in ("block", "own") if row_error(y, computed(modules[name], x)) < 1e-5))
        return seen

    clients = [pool.submit(load) for _ in range(3)]
    try:
        for target in ["own", "block"] * 5:
            old, new = fingerprint(watched), relink(tmp_path, target)
            (tmp_path / target / "manifest.json").touch()  # so that it is loaded afresh
            until(lambda new=new: fingerprint(watched) == new)
            watched.post(f"{PATH}?fingerprint={old}", b"", RAW).refused(409, "wrong_fingerprint")
    finally:
        done.set()
    assert set().union(*(client.result() for client in clients)) == {"block", "own"}


@pytest.mark.parametrize(("manifest", "phrase"), [("{", "cannot be read"), ('{"format_version": 99}', "upgrade")])
def test_a_broken_update_is_reported_and_the_old_version_serves(watched, tmp_path, caplog, manifest, phrase):
    old = fingerprint(watched)
    (tmp_path / "block/manifest.json").write_text(manifest)
    until(lambda: phrase in str(watched.get("/v1/models").json()["failed"]))
    assert phrase in caplog.text
    assert b'ffnserve_model_failed{model="block"} 1' in watched.get("/metrics").body
    assert fingerprint(watched) == old
    assert watched.get("/health/ready").status == watched.post(PATH, bytes(32), RAW).status == 200


def test_a_model_is_added_even_if_its_manifest_comes_first_and_is_removed(watched, tmp_path, repository):
    (tmp_path / "new").mkdir()
    shutil.copy(repository / "narrow/manifest.json", tmp_path / "new")
    until(lambda: "missing" in watched.get("/v1/models/new").json()["error"])
    shutil.copytree(repository / "narrow", tmp_path / "new", ignore=lambda *_: ["manifest.json"], dirs_exist_ok=True)
    until(lambda: fingerprint(watched, "new"))
    watched.transform("new", rows(8))
    shutil.rmtree(tmp_path / "new")
    until(lambda: not fingerprint(watched, "new") and b'"new"' not in watched.get("/metrics").body)


def test_no_name_in_a_manifest_or_a_graph_reaches_outside_its_folder(tmp_path, repository, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = read_manifest(repository / "own").layers[0]
    stage = layer.graph.nodes[0].op
    shutil.copytree(repository, tmp_path, dirs_exist_ok=True)
    for name in ("by-manifest", "by-graph"):
        folder = shutil.copytree(repository / "own", tmp_path / name)
        graph = onnx.load(folder / stage.file, load_external_data=False)
        for number, tensor in enumerate(each for each in graph.graph.initializer if each.external_data):
            layer.tensors(folder).own[tensor.name].tofile(f"{number}.bin")
            tensor.external_data[0].value = f"{number}.bin"
        (folder / "new.onnx").write_bytes(graph.SerializeToString())
        new = (folder / "new.onnx").rename(folder / content_name(folder / "new.onnx")).name
        with editing_manifest(folder) as manifest:
            (node,) = manifest["layers"][0]["graph"]["nodes"]
            node["file"] = new if name == "by-graph" else f"../own/{stage.file}"
            node.pop("cpu_file", None)
            manifest["layers"][0]["weights"] = []
    with hosted(tmp_path) as server:
        assert {model["name"] for model in server.get("/v1/models").json()["failed"]} == {"by-manifest", "by-graph"}


@pytest.mark.parametrize("fault", ["compute thread died", "cpu no longer responds"])
def test_a_worker_whose_thread_or_device_dies_exits(held, monkeypatch, fault):
    if "thread" in fault:
        monkeypatch.setattr(dispatcher, "run_batch", lambda _: 1 / 0)
    held.hold.fail_on = 0
    held.hold.release()
    monkeypatch.setattr(Cpu, "alive", lambda _: False)
    with held.open("/v1/models/block/transform", bytes(32)):
        until(lambda: held.service.state == "draining" and not queued(held))
    assert fault in str(held.worker.failure)


def test_a_replaced_model_is_freed_though_requests_have_used_it(watched, tmp_path):
    for path, body, media_type, headers in every_form(rows(2, 8), "narrow"):
        assert watched.post(path, body, media_type, **headers).status == 200
    program = weakref.ref(watched.service.repository.models["narrow"].whole)
    shutil.rmtree(tmp_path / "narrow")
    until(lambda: program() is None, 20)

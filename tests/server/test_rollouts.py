"""What a server does when its repository changes, or holds something odd."""

import errno
import os
import resource
import shutil

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ffnserve import sources
from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_server.core import load_failure
from ffnserve_server.core.model import Model
from ffnserve_server.runtime import lifecycle
from tests import quick
from tests.judges import small_model
from tests.support import RAW, computed, editing_manifest, hosted, row_error, rows, served, until, workers

X = rows(3, 8)


@pytest.fixture
def folder(tmp_path, repository, monkeypatch):
    """A repository in which `m` is an alias of `block`."""
    monkeypatch.setattr(lifecycle, "WATCH_SECONDS", 0.01)
    folder = shutil.copytree(repository, tmp_path / "repository", ignore=lambda *_: ["amlp", "narrow"])
    (folder / "m").symlink_to("block")
    return folder


def relink(folder, target):
    (folder / ".next").symlink_to(target)
    (folder / ".next").replace(folder / "m")


def failures(server):
    return {failure["name"]: failure["error"] for failure in server.get("/v1/models").json()["failed"]}


def answers_as(server, module):
    return row_error(server.transform("m", X), computed(module, X)) < 1e-5


def rounds_pass(server, monkeypatch, count=4):
    repository, rounds = server.service.repository, []
    refresh = repository.refresh
    monkeypatch.setattr(repository, "refresh", lambda: rounds.append(refresh()))
    until(lambda: len(rounds) >= count)


LOSSES = {
    "a name that does not exist": lambda folder: relink(folder, "typo"),
    "itself": lambda folder: relink(folder, "m"),
    "a folder that is no model": lambda folder: ((folder / "empty").mkdir(), relink(folder, "empty")),
    "a file": lambda folder: relink(folder, "own/manifest.json"),
    "a version that is then deleted": lambda folder: shutil.rmtree(folder / "block"),
    "a version that loses its manifest": lambda folder: (folder / "block/manifest.json").unlink(),
    "a repository that is lost": lambda folder: folder.rename(folder.with_name("elsewhere")),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_when_an_alias_leads_to_no_model_the_old_version_serves_and_it_is_reported(folder, modules, monkeypatch, loss):
    with hosted(folder, watch=True) as server:
        LOSSES[loss](folder)
        rounds_pass(server, monkeypatch)
        assert answers_as(server, modules["block"])
        assert "m" in failures(server)
        assert b'ffnserve_model_failed{model="m"} 1' in server.get("/metrics").body


def test_a_mended_alias_is_served_and_a_removed_one_is_not(folder, modules):
    with hosted(folder, watch=True) as server:
        relink(folder, "typo")
        assert '"typo"' in until(lambda: failures(server).get("m"))
        relink(folder, "own")
        until(lambda: not failures(server))
        assert answers_as(server, modules["own"])
        (folder / "m").unlink()
        until(lambda: server.get("/v1/models/m").status == 404)
        assert not failures(server)


def replace_a_worker(server, outcome):
    """Gives the worker that was left alone, once the log has `outcome` from the other's replacement."""
    first, second = workers(server)
    seen = len(server.log)
    first.kill()
    until(lambda: outcome in "".join(server.log[seen:]))
    return second


@pytest.mark.parametrize(("target", "flags"), [("own", []), ("typo", ["--watch"])])
def test_a_replacement_serves_what_its_sibling_serves(folder, modules, target, flags):
    with served(folder, "--workers", 2, *flags, command=quick.SERVE) as server:
        relink(folder, target)
        shutil.copytree(folder / "own", folder / "late")
        (folder / "block").rename(folder / "renamed")
        sibling = replace_a_worker(server, 'loaded "own"')
        sibling.suspend()
        try:
            assert answers_as(server, modules["block"])
            assert server.get("/v1/models/late").status == (200 if flags else 404)
        finally:
            sibling.resume()


def test_a_replacement_that_cannot_serve_the_same_serves_nothing_until_it_is_alone(folder, modules):
    with served(folder / "m", "--workers", 2, command=quick.SERVE) as server:
        relink(folder, "own")
        shutil.rmtree(folder / "block")
        sibling = replace_a_worker(server, 'model "m"')
        assert all(answers_as(server, modules["block"]) for _ in range(30))
        until(lambda: "takes no request" in "".join(server.log), 10)
        assert b'"} 1.0' in next(line for line in server.get("/metrics").body.splitlines() if b"loaded{" in line)
        sibling.kill()
        until(lambda: sibling not in workers(server))
        assert answers_as(server, modules["own"])


def wrapped(cause):
    error = LoadError("layer 0 cannot be loaded")
    error.__cause__ = cause
    return error


SHORTAGES = [
    MemoryError(),
    OSError(errno.EMFILE, "Too many open files"),
    wrapped(OSError(errno.EIO, "Input/output error")),
    wrapped(RuntimeError("Failed to allocate memory for requested buffer of size 1024")),
    RuntimeError("can't start new thread"),
]


def fail_at_first(monkeypatch, error, times):
    """Loading `block` fails so many times. Gives a list with an item for each try."""
    tries, load = [], Model.__init__

    def failing(model, folder, *rest):
        if folder.name == "block":
            tries.append(folder)
            if len(tries) <= times:
                raise error
        load(model, folder, *rest)

    monkeypatch.setattr(Model, "__init__", failing)
    return tries


@pytest.mark.parametrize(
    ("error", "source", "watch"),
    [*((error, "", True) for error in SHORTAGES), (MemoryError(), "", False), (MemoryError(), "m", False)],
)
def test_a_load_that_lacked_something_is_tried_again(folder, modules, monkeypatch, error, source, watch):
    monkeypatch.setattr(load_failure, "FIRST_PAUSE_SECONDS", 0.05)
    fail_at_first(monkeypatch, error, 1)
    with hosted(folder / source, watch=watch) as server:
        until(lambda: not failures(server), 10)
        assert answers_as(server, modules["block"])


def test_tries_have_pauses_and_a_fault_in_the_folder_gets_none(folder, monkeypatch):
    for error, most in [(MemoryError(), 3), (LoadError("it differs from PyTorch"), 1)]:
        with monkeypatch.context() as patch:
            tries = fail_at_first(patch, error, 1000)
            with hosted(folder, watch=True) as server:
                rounds_pass(server, patch, 30)
                assert 1 <= len(tries) <= most


def test_a_retry_without_watch_takes_no_new_version(folder, modules, monkeypatch):
    fail_at_first(monkeypatch, MemoryError(), 1)
    with hosted(folder) as server:
        relink(folder, "own")
        until(lambda: not failures(server), 10)
        assert answers_as(server, modules["block"])


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_an_update_that_comes_while_descriptors_are_short_is_served_afterwards(folder, modules):
    with served(folder / "m", "--watch", command=quick.SERVE) as server:
        process = psutil.Process(server.process.pid)
        soft, hard = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, hard))
        relink(folder, "own")
        until(lambda: "Too many open files" in "".join(server.log))
        process.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
        until(lambda: answers_as(server, modules["own"]), 20)


def layers_of(server):
    models = server.get("/v1/models").json()["models"]
    return {model["name"]: [layer["name"] for layer in model["layers"]] for model in models}


def test_each_model_serves_the_chosen_layers_that_it_has(repository):
    with hosted(repository / "amlp", repository / "block", layers="0-999999999") as server:
        assert (layers_of(server), failures(server)) == ({"amlp": ["0", "1"], "block": ["0"]}, {})
    with hosted(repository, layers="1-14") as server:
        assert (layers_of(server), failures(server)) == ({"amlp": ["1"]}, {})
        server.post("/v1/models/block/transform", bytes(32), RAW).refused(404, "unknown_model", "--layers")


def test_each_checkpoint_serves_the_chosen_layers_that_it_has(repository, tmp_path, monkeypatch):
    small_model("bert").save_pretrained(tmp_path)
    monkeypatch.setattr(sources, "_in_child", sources._export)
    given = [str(tmp_path), str(repository / "block")]
    with hosted(sources=given, resolve=sources.resolve, layers="0,6-14") as server:
        assert list(layers_of(server).values()) == [["0"], ["0"]]


def with_manifest(folder, name, change):
    with editing_manifest(shutil.copytree(folder / "block", folder / name)) as manifest:
        manifest.update(change)


def test_odd_entries_break_no_other_model_and_no_listing(folder, modules):
    shutil.copytree(folder / "block", folder / os.fsdecode(b"caf\xe9"))
    shutil.copytree(folder / "block", folder / 'line\nbreak "and\\ quote')
    with_manifest(folder, "surrogate", {"source": "\ud800"})
    with_manifest(folder, "nan", {"measured_error": {"max": float("nan"), "median": 0, "verified_on": "cpu"}})
    for name, make in {
        "pipe": os.mkfifo,
        "folder": os.mkdir,
        "endless": lambda path: path.symlink_to("/dev/zero"),
        "lost": lambda path: path.symlink_to("nowhere"),
        "list": lambda path: path.write_text("[]"),
    }.items():
        (folder / name).mkdir()
        make(folder / name / "manifest.json")
    (folder / "loop").symlink_to("loop")
    (folder / "notes.txt").write_text("This is no model.")
    (folder / "lost+found").mkdir(0)

    with hosted(folder) as server:
        assert answers_as(server, modules["block"])
        broken = {"caf\\udce9", "surrogate", "nan", "pipe", "folder", "endless", "lost", "list", "loop"}
        assert set(failures(server)) == broken
        assert len(server.post("/v2/repository/index", b"").json()) == len(broken) + 4
        assert server.get("/openapi.json").status == 200
        server.get("/v1/models/absent").refused(404, "unknown_model")
        families = {
            family.name: family for family in text_string_to_metric_families(server.get("/metrics").body.decode())
        }
        assert {sample.labels["model"] for sample in families["ffnserve_model_failed"].samples} == broken
        fingerprints = {sample.labels["fingerprint"] for sample in families["ffnserve_model_loaded"].samples}
        assert fingerprints == {read_manifest(folder / name).fingerprint for name in ("block", "own")}

import json
import shutil
import sys
import threading
from types import SimpleNamespace

import pytest

from ffnserve.cli import main as cli
from ffnserve.cli.rollout import aliases, promotion
from ffnserve.client.transports.http import HttpTransport
from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_server.core.model import Model
from ffnserve_server.runtime import lifecycle
from tests import quick
from tests.support import command, computed, editing_manifest, free_port, hosted, row_error, rows, served

X = rows(3, 8)


@pytest.fixture
def folder(tmp_path, repository, monkeypatch):
    """A repository in which `m` is a real folder, as exporting makes it, and `v2` is its successor."""
    monkeypatch.setattr(lifecycle, "WATCH_SECONDS", 0.01)
    shutil.copytree(repository / "block", tmp_path / "m")
    shutil.copytree(repository / "own", tmp_path / "v2")
    return tmp_path


@pytest.fixture
def promote(monkeypatch):
    def promote(*arguments):
        monkeypatch.setattr(sys, "argv", ["ffnserve", "promote", *map(str, arguments)])
        monkeypatch.setattr(cli, "show_warnings_plainly", lambda: None)
        cli.main()

    return promote


def contents(folder):
    return {path.name: str(path.readlink()) if path.is_symlink() else None for path in folder.iterdir()}


def test_a_real_folder_is_replaced_and_kept_and_rolled_back_to_with_no_failed_request(folder, modules, pool):
    kept, done = f"m-{read_manifest(folder / 'm').fingerprint[:8]}", threading.Event()

    def load():
        while not done.is_set():
            server.transform("m", X)

    with served(folder, "--watch", "--workers", 2, command=quick.SERVE) as server:
        client = pool.submit(load)
        try:
            for version, module, earlier in [("v2", "own", kept), (kept, "block", "v2")]:
                result = command("promote", folder / version, "--as", "m", "--url", server.url)
                assert result.returncode == 0, result.stderr
                assert f"it was {earlier}" in result.stdout
                for _ in range(20):  # Each is a new connection, so both workers are asked.
                    assert row_error(server.transform("m", X), computed(modules[module], X)) < 1e-5
                assert contents(folder) == {"m": version, kept: None, "v2": None}
        finally:
            done.set()
        client.result()


@pytest.mark.parametrize("can_exchange", [True, False])
def test_other_aliases_of_a_replaced_folder_keep_their_version(folder, promote, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(aliases, "_exchange", lambda *_: False)
    kept = f"m-{read_manifest(folder / 'm').fingerprint[:8]}"
    (folder / kept).write_text("This name is taken.")
    (folder / "stable").symlink_to(folder / "m")
    (folder / "next").symlink_to("v2")
    monkeypatch.chdir(folder)
    promote("next/", "--as", "m")
    assert contents(folder) == {
        "m": "v2",
        "next": "v2",
        "stable": f"{kept}-2",
        kept: None,
        f"{kept}-2": None,
        "v2": None,
    }


def test_a_new_name_a_broken_alias_and_the_version_itself_can_be_promoted_to(folder, promote):
    (folder / "loop").symlink_to("loop")
    for name in ("new", "loop", "v2", "new"):
        promote(folder / "v2", "--as", name)
    promote(folder / "new", "--as", "v2")
    assert contents(folder) == {"m": None, "v2": None, "new": "v2", "loop": "v2"}


def test_what_is_refused_changes_nothing(folder, promote):
    damaged = shutil.copytree(folder / "v2", folder / "damaged")
    next(damaged.glob("*.safetensors")).write_bytes(b"cut short")
    with editing_manifest(shutil.copytree(folder / "m", folder / "wrong")) as manifest:
        manifest.update(json.loads(json.dumps(manifest).replace('"silu"', '"relu"')))
    (folder / "notes").mkdir()
    before = contents(folder)
    with hosted(folder / "m") as unwatched, hosted(folder / "m", watch=True, api_key="key") as locked:
        for arguments, phrase in [
            (["typo", "--as", "m"], "not an exported model"),
            (["damaged", "--as", "m"], "missing or damaged"),
            (["wrong", "--as", "m"], "differs from PyTorch"),
            (["v2", "--as", "notes"], "neither an alias nor a model"),
            *((["v2", "--as", name], "cannot name a model") for name in ("", "../m", ".m", "a\nb")),
            (["v2", "--as", "m", "--url", unwatched.url], "--watch"),
            (["v2", "--as", "m", "--url", locked.url], "API key"),
            (["v2", "--as", "m", "--url", f"127.0.0.1:{free_port()}"], "127.0.0.1"),
        ]:
            with pytest.raises(SystemExit, match=phrase):
                promote(folder / arguments[0], *arguments[1:])
            assert contents(folder) == before


def test_a_version_that_the_server_cannot_load_is_taken_back(folder, promote, monkeypatch):
    load = Model.__init__

    def only_here(model, path, *rest):
        if path.name == "v2" and threading.current_thread() is not threading.main_thread():
            raise LoadError("this card cannot run it")
        load(model, path, *rest)

    monkeypatch.setattr(Model, "__init__", only_here)
    old = read_manifest(folder / "m").fingerprint
    with hosted(folder, watch=True) as server, pytest.raises(SystemExit, match=r"put back.*this card cannot run it"):
        promote(folder / "v2", "--as", "m", "--url", server.url)
    assert read_manifest(folder / "m").fingerprint == old


def with_layers(folder, name, layers):
    """An export of some layers of one checkpoint. All such have the same fingerprint."""
    with editing_manifest(shutil.copytree(folder / "m", folder / name)) as manifest:
        manifest["layers"] = [manifest["layers"][0] | {"name": layer} for layer in layers]
    return folder / name


@pytest.mark.parametrize(("before", "after"), [("0", "01"), ("01", "0"), ("01", "12")])
def test_it_waits_for_the_very_folder_among_those_with_one_fingerprint(folder, promote, monkeypatch, before, after):
    (folder / "name").symlink_to(with_layers(folder, "before", before))
    with hosted(folder / "name", watch=True) as server:
        with monkeypatch.context() as behind, pytest.raises(SystemExit, match="does not serve it"):
            behind.setattr(server.service.repository, "_scan", lambda: server.service.repository._entries)
            promote(with_layers(folder, "after", after), "--as", "name", "--url", server.url, "--timeout", 0.1)
        promote(folder / "after", "--as", "name", "--url", server.url)
        assert "".join(layer["name"] for layer in server.get("/v1/models/name").json()["layers"]) == after


@pytest.mark.parametrize("before", ["0", "01"])
def test_it_waits_for_a_shard_that_is_behind(folder, before):
    (folder / "name").symlink_to(with_layers(folder, "before", before))
    (folder / "behind").mkdir()
    (folder / "behind/name").symlink_to(folder / "before")
    with hosted(folder, watch=True, layers="0") as first, hosted(folder / "behind", folder / "m") as second:
        if before == "0":  # A shard for the other layers leaves out a model that has none of them.
            second.service.repository.models.pop("name")
        shards = [HttpTransport(server.url, None, 30) for server in (first, second)]
        proxy = SimpleNamespace(listing=shards[0].listing, metrics=shards[0].metrics)
        proxy.describe = lambda name, layer: shards[layer != "0"].describe(name, layer)
        with pytest.raises(LoadError, match="does not serve it"):
            promotion.promote(with_layers(folder, "after", "02"), "name", proxy, 0.7)


def test_it_waits_for_a_worker_that_is_behind(folder):
    (folder / "name").symlink_to(with_layers(folder, "after", "01"))
    (folder / "behind").mkdir()
    (folder / "behind/name").symlink_to(with_layers(folder, "before", "0"))
    with hosted(folder / "name", watch=True) as first, hosted(folder / "behind") as second:
        transport = HttpTransport(first.url, None, 30)
        transport.metrics = HttpTransport(second.url, None, 30).metrics
        with pytest.raises(LoadError, match="does not serve it"):
            promotion.promote(folder / "after", "name", transport, 0.1)


def test_waiting_for_a_server_of_another_repository_ends_and_says_why(folder, repository, promote):
    with hosted(repository / "block", watch=True) as server, pytest.raises(SystemExit, match="serves this repository"):
        promote(folder / "v2", "--as", "block", "--url", server.url, "--timeout", 0.3)

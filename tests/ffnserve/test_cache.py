import fcntl
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from ffnserve import LocalClient, sources
from ffnserve.cache.entries import disk_bytes
from ffnserve.cache.locks import writing
from ffnserve.terminal import size_text
from ffnserve_server.core.settings import Settings
from tests.quick import SERVE, command_in_process
from tests.support import ROOT, served, until, workers

FORKS = """
import os, sys
from ffnserve import LocalClient
client = LocalClient(sys.argv[1], threads=1)
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sources, "_in_child", sources._export)
    return tmp_path / "ffnserve"


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(ROOT / "tests/export/sparse_coders/standard", tmp_path / "coder")


def exported(source, layers="", precision="fp32"):
    """The entry, which nobody is using."""
    return sources._export("checkpoint", str(source), layers, precision).parent


def changed(source):
    os.utime(source / "cfg.json", (0, (source / "cfg.json").stat().st_mtime + 1))
    return source


def as_released(entry, name):
    """The release before records kept only a lock beside the model."""
    old = shutil.copytree(entry, entry.with_name(name), ignore=shutil.ignore_patterns(".record.json"))
    assert (old / ".lock").exists()
    return old


def cache(action):
    done = command_in_process("cache", action)
    assert done.returncode == 0, done.stderr
    return done.stdout


def line_of(entry):
    return next(line for line in cache("list").splitlines() if entry.name in line)


def test_an_export_replaces_only_that_of_the_same_source_layers_and_precision(root, source, tmp_path):
    namesake = shutil.copytree(source, tmp_path / "other/coder")
    kept = {exported(source, "0"), exported(source, "", "fp16"), exported(namesake)}
    as_released(old := exported(source), f"export-{'0' * 16}")
    new = exported(changed(source))
    assert new != old
    assert set(root.iterdir()) == {new, *kept}


def test_an_export_that_a_local_client_took_is_kept(source):
    with LocalClient(source, threads=1) as client:
        old = next(source.parent.glob("ffnserve/*"))
        new = exported(changed(source))
        assert "in use" in line_of(old)
        assert "ready" in line_of(new)
        assert f"kept {source} ({old.name}): in use" in cache("clear")
        assert (old.exists(), new.exists()) == (True, False)
        assert client.neuron("coder", 0)["index"] == 0


def test_a_fork_keeps_an_export_after_its_parent_is_killed(source):
    old = exported(source)
    command = [sys.executable, "-c", FORKS, old / "coder"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"forked\n"
        parent.kill()
        parent.wait()
        assert "kept" in cache("clear")
        new = exported(changed(source))
    until(lambda: "replaced" in line_of(old))
    cache("prune")
    assert (old.exists(), new.exists()) == (False, True)


def test_workers_keep_an_export_after_those_that_resolved_it_are_killed(source):
    entry = exported(source)
    with served(entry / "coder", "--workers", 2, "--threads", 2, command=SERVE) as server:
        for worker in workers(server):
            loads = "".join(server.log).count("loaded")
            worker.kill()
            until(lambda: "".join(server.log).count("loaded") > loads)  # noqa: B023
        assert "kept" in cache("clear")
        for process in (psutil.Process(server.process.pid), *workers(server)):
            process.kill()
    until(lambda: "removed" in cache("clear"))


def test_an_export_that_is_cleared_before_it_is_held_is_made_again(source, monkeypatch):
    clears = ["clear", "list"]
    monkeypatch.setattr(sources, "_in_child", lambda *job: (sources._export(*job), cache(clears.pop(0)))[0])
    (folder,) = sources.resolve(Settings(sources=[str(source)]))
    assert "in use" in line_of(folder.parent)


def test_list_shows_the_last_use_and_counts_hard_links_once(root, source):
    first, second = exported(source), exported(source, "0")
    os.utime(first, (0, 1e9))
    assert f"{source}  all     fp32       {size_text(disk_bytes([first]))}  2001-09-0" in line_of(first)
    shared = sum(path.stat().st_size for path in second.glob("coder/*") if path.name != "manifest.json")
    assert cache("list").endswith(f"{size_text(disk_bytes([first]) + disk_bytes([second]) - shared)} in {root}\n")
    sources.resolve(Settings(sources=[str(first / "coder")]))
    assert "2001-09-0" not in line_of(first)


def test_prune_removes_what_would_not_be_served_again(root, source, tmp_path):
    ready, gone = exported(source), exported(shutil.copytree(source, tmp_path / "gone\x1b[2J"))
    shutil.rmtree(tmp_path / "gone\x1b[2J")
    released, half_removed = as_released(ready, f"export-{'0' * 16}"), as_released(ready, f"{gone.name}.removed")
    (killed := root / f"export-{'1' * 16}").joinpath("coder/.partial").mkdir(parents=True)
    (examples := root / f"examples-{'2' * 16}").mkdir()
    os.utime(half_removed)
    assert line_of(released).startswith("coder ")
    assert "\x1b" not in cache("list")
    said = cache("prune")
    assert list(root.iterdir()) == [ready]
    assert f"({released.name}): made by another version" in said
    assert rf"gone\x1b[2J ({gone.name}): source is gone" in said
    assert all(f"{entry.name}{end}: unfinished" in said for entry, end in [(killed, ""), (examples, ")")])


@pytest.mark.parametrize("action", ["prune", "clear"])
def test_what_is_being_written_is_kept(root, action):
    ours, released = root / f"export-{'0' * 16}", root / f"export-{'1' * 16}"
    released.mkdir(parents=True)
    with writing(ours), (released / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cache(action)
        assert cache("list").count("being written") == 2
    cache(action)
    assert not any(root.iterdir())


@pytest.mark.parametrize("action", ["prune", "clear"])
def test_no_link_is_followed_and_no_strangers_folder_is_removed(root, source, action):
    (entry := root / f"export-{'0' * 16}").mkdir(parents=True)
    (root / "notes").mkdir()
    for link in (entry / "coder", entry / ".lock", root / f"export-{'1' * 16}"):
        link.symlink_to(source)
    before = sorted(source.iterdir())
    assert "freed" in cache(action)
    assert sorted(source.iterdir()) == before
    assert {path.name for path in root.iterdir()} == {"notes", f"export-{'1' * 16}"}


def test_a_removal_that_fails_is_reported_and_leaves_nothing_to_serve(source, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    entry = exported(source)
    monkeypatch.setattr(shutil, "rmtree", refuse)
    done = command_in_process("cache", "clear")
    assert done.returncode == 1
    assert f"cannot remove {entry}: Permission denied" in done.stderr
    assert not entry.exists()


def test_a_cache_that_is_not_there_is_empty_and_is_not_made(root):
    assert [cache("list"), cache("clear")] == [f"0 B in {root}\n", "freed 0 B; 0 B is left\n"]
    assert not root.exists()
    assert "choose from" in command_in_process("cache", "purge").stderr

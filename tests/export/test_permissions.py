"""Who may read an export."""

import os
import stat
from pathlib import Path

import pytest

from ffnserve import sources
from ffnserve_export import export


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


def modes(paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_files_are_no_wider_than_the_umask_or_those_that_they_replace(tmp_path, modules, umask):
    tmp_path.chmod(0o777)
    export(modules["narrow"], tmp_path)
    assert modes(tmp_path.iterdir()) == {0o644}
    next(tmp_path.glob("*.safetensors")).chmod(0o640)
    export(modules["narrow"], tmp_path, force=True)
    assert modes(tmp_path.iterdir()) == {0o640}


@pytest.mark.parametrize("is_there", [False, True])
def test_the_cache_is_the_users_alone(tmp_path, monkeypatch, umask, is_there):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if is_there:
        (tmp_path / "ffnserve").mkdir(0o755)
    sources._export("checkpoint", str(Path(__file__).with_name("sparse_coders") / "standard"), "", "fp32")
    assert modes(tmp_path.rglob("*")) == {0o700, 0o600}

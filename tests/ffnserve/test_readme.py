"""The README's examples run, and print what it says."""

import re
import subprocess

import pytest

from tests.support import ROOT, rows, served

README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


@pytest.fixture(scope="module")
def default_server():
    with served() as server:
        yield server


def test_the_curl_call_prints_what_is_shown(default_server):
    call, shown = re.fullmatch(r"\$ (.*')\n(.*)\n", blocks("console")[0], re.DOTALL).groups()
    assert subprocess.check_output(call.replace("8000", str(default_server.port)), shell=True, text=True) == shown
    assert shown == '{"embeddings":[[1.0,1.0,0.0,1.0],[1.0,0.0,1.0,0.0]]}'


def test_the_random_example_says_that_it_is(default_server):
    assert "random" in default_server.get("/v1/models/transformer-base").json()["source"]
    assert default_server.transform("transformer-base", rows(2, 512)).shape == (2, 512)


def test_the_export_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(next(block for block in blocks("python") if "export(" in block), {})
    assert (tmp_path / "repository/adapter/manifest.json").exists()

"""The README's examples run, and print what it says."""

import re
import subprocess

import pytest

from tests.support import ROOT, SMOL, hosted, rows, served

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


def prints_what_is_shown(call, server, capsys):
    block = next(block for block in blocks("python") if call in block)
    assert len([line for line in block.splitlines() if line]) == 5
    exec(block.replace("localhost:8000", f"127.0.0.1:{server.port}"), {})
    return capsys.readouterr().out == block.rpartition("  # ")[2]


def test_the_client_example_prints_what_is_shown(default_server, capsys):
    assert prints_what_is_shown("client.transform(", default_server, capsys)


def test_the_offload_example_prints_what_is_shown(exported, tmp_path, capsys):
    (named := tmp_path / SMOL.partition("/")[2]).symlink_to(exported(SMOL))
    with hosted(named) as server:
        assert prints_what_is_shown("offload(", server, capsys)
        assert 'ffnserve_tokens_total{model="SmolLM2-135M-Instruct"}' in server.get("/metrics").body.decode()


def test_links_lead_to_a_file_and_a_heading():
    def leads(page, link):
        name, _, anchor = link.partition("#")
        if not (target := page.parent / name if name else page).exists() or not anchor:
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^) ]+)\)", page.read_text())]
    assert len(links) > 10
    assert [(page.name, link) for page, link in links if not leads(page, link)] == []

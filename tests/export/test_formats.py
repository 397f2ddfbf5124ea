"""Folders that earlier releases wrote still open. Never export them again: a new format gets a folder of its own."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ffnserve import Client, LocalClient, sources
from ffnserve.cache import entries
from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_ir.folder.manifest import FORMAT_VERSION, MANIFEST, read_manifest
from ffnserve_ir.weight_formats import TOLERANCES
from ffnserve_models import FeedForward
from ffnserve_models.readers.sources.files import Files
from tests.support import ROOT, hosted, row_error

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = FORMAT_1.with_name("format_2")
PRECISIONS = {"block": "fp32", "amlp": "fp32", "own": "fp32", "half": "fp16", "int8": "int8"}


@pytest.fixture(scope="module")
def client():
    with hosted(FORMAT_1) as server, Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def answers():
    """An input, and what PyTorch made of it for each model."""
    with np.load(FORMAT_1 / "answers.npz") as file:
        return dict(file)


@pytest.mark.parametrize("name", PRECISIONS)
def test_format_1_gives_what_pytorch_gave(client, answers, name):
    assert row_error(client.transform(name, answers["x"]), answers[name]) < TOLERANCES[PRECISIONS[name]]


def test_format_1_runs_on_onnxruntime(client):
    info = client.describe("half")
    assert (info["engine"], info["layers"][0]["storage"]) == ("onnxruntime", "fp16")


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
@pytest.mark.parametrize("number", range(2, FORMAT_VERSION + 1))
def test_each_later_format_gives_what_pytorch_gave(number, engine):
    folder = FORMAT_1.with_name(f"format_{number}")
    with hosted(folder, engine=engine) as server, np.load(folder / "answers.npz") as answers:
        models = server.get("/v1/models").json()["models"]
        assert {"x", *(model["name"] for model in models)} == set(answers)
        for model in models:
            y, expected = server.transform(model["name"], answers["x"]), answers[model["name"]]
            assert row_error(y, expected) < TOLERANCES[model["precision"]]


@pytest.mark.parametrize("name", ["coder", "half", "int4", "int8", "mixture", "narrowed"])
def test_format_2_stays_on_the_kernels_with_its_neurons_and_halves(name):
    with LocalClient(FORMAT_2 / name) as client, np.load(FORMAT_2 / "answers.npz") as answers:
        info, x = client.describe(name), answers["x"][0]
        layer, y = info["layers"][0], client.transform(name, x, part="mlp")
        assert info["engine"] == "kernels" and len(client.neuron(name, layer["d_hidden"] - 1)["reads"]) == layer["d_in"]
        if not layer["experts"]:
            assert np.array_equal(client.transform(name, client.transform(name, x, part="up"), part="down"), y)


def test_a_sources_fingerprint_depends_on_no_library(tmp_path):
    """A caller may have pinned one. So these may change only with what the source computes."""
    ours, own = FeedForward(4, 6), nn.Sequential(nn.Linear(4, 6), nn.Softsign(), nn.Linear(6, 4))
    for module, fingerprint in ((ours, "73ee2e2f81d0b30e62a0c306857c8135"), (own, "d6c5a5ed7b3b9bd18a1f2ab3ae29cd36")):
        for weight in module.parameters():
            weight.data = torch.arange(weight.numel()).view(weight.shape) / 8 - 1
        assert read_manifest(export(module, tmp_path / "a", d_in=4, force=True)).fingerprint == fingerprint
    coder = export_checkpoint(Files(str(FORMAT_1.with_name("sparse_coders")), "standard"), tmp_path / "b")
    assert coder.fingerprint == "244c717f7567073957c0ef1fd671b2fd"


def test_serve_exports_again_once_when_its_cached_export_is_of_an_older_format(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = str(FORMAT_1.with_name("sparse_coders") / "standard")
    with monkeypatch.context() as earlier:
        earlier.setattr(sources, "FORMAT_VERSION", 1)
        shutil.copytree(FORMAT_1 / "block", sources._cache("export", Files(source).revision(), "", "fp32") / "standard")
    folder = sources._export("checkpoint", source, "", "fp32")
    assert read_manifest(folder).format_version == FORMAT_VERSION
    written = (folder / MANIFEST).stat().st_mtime_ns
    assert (sources._export("checkpoint", source, "", "fp32") / MANIFEST).stat().st_mtime_ns == written


def test_serve_does_not_reuse_an_export_that_other_readers_made(tmp_path, monkeypatch):
    readers = shutil.copytree(ROOT / "models/ffnserve_models", tmp_path / "ffnserve_models")
    before, find_spec = sources._cache("export", "a"), entries.find_spec
    copied = SimpleNamespace(origin=readers / "__init__.py")
    monkeypatch.setattr(entries, "find_spec", lambda name: copied if name == readers.name else find_spec(name))
    assert sources._cache("export", "a") == before
    (readers / "readers/families/table.py").write_text("")
    assert sources._cache("export", "a") != before


def test_format_1_keeps_its_neurons(client, answers):
    silenced = client.transform("block", answers["x"], edit=dict.fromkeys(range(32), 0.0), part="mlp")
    bias_only = np.broadcast_to(silenced[0], silenced.shape)
    assert np.array_equal(silenced, bias_only)
    assert not np.allclose(client.transform("block", answers["x"], part="mlp"), bias_only)

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from ffnserve_export import export
from ffnserve_ir.folder.manifest import MANIFEST, read_manifest
from ffnserve_models import FeedForward
from tests.quick import command_in_process
from tests.support import ROOT, editing_manifest

OLD = ROOT / "tests/export"


def inspected(folder):
    done = command_in_process("inspect", folder, "--json")
    assert done.returncode == 0, done.stderr
    return {model["name"]: model for model in json.loads(done.stdout)["models"]}


@pytest.fixture
def block(repository, tmp_path):
    return shutil.copytree(repository / "block", tmp_path / "block")


def test_a_model_is_shown_with_no_torch_and_no_backend(block):
    source = "import sys; sys.modules.update(torch=None, llvmlite=None); from ffnserve.cli.main import main; main()"
    text = subprocess.check_output([sys.executable, "-c", source, "inspect", block], text=True)
    manifest = read_manifest(block)
    for phrase in (manifest.source, manifest.fingerprint, f"max {manifest.measured_error.max:.1e}", "all are whole"):
        assert phrase in text
    assert "v5 = mul(v4, v3) -> 32  # hidden" in text


def test_a_repository_shows_each_model_with_like_layers_together(repository):
    models = inspected(repository)
    assert [group["layers"] for group in models["amlp"]["groups"]] == ["0-1"]
    assert models["block"]["disk_bytes"] == sum(path.stat().st_size for path in (repository / "block").iterdir())
    assert list(models["own"]["memory_bytes"]) == ["onnxruntime", "cuda"]


@pytest.mark.parametrize("version", [1, 2])
def test_old_formats_are_shown(version):
    models = inspected(OLD / f"format_{version}").values()
    assert len(models) >= 5
    assert all(model["format_version"] == version and model["memory_bytes"]["cuda"] for model in models)


@pytest.mark.parametrize(
    ("dtype", "precision", "bytes_a_weight"),
    [
        (torch.float32, "fp32", [4, 4, 4]),
        (torch.bfloat16, "fp32", [2, 4, 4]),
        (torch.float32, "fp16", [2, 4, 2]),
        (torch.float32, "int8", [1.125] * 3),
    ],
)
def test_memory_follows_what_each_backend_widens(tmp_path, dtype, precision, bytes_a_weight):
    export(FeedForward(32, 64, bias=False).to(dtype), tmp_path / "m", precision=precision)
    assert [size / (2 * 32 * 64) for size in inspected(tmp_path)["m"]["memory_bytes"].values()] == bytes_a_weight


def test_memory_counts_every_expert():
    folder = OLD / "format_2/mixture"
    (layer,) = read_manifest(folder).layers
    tensors = layer.tensors(folder)
    stored = [tensors.own, *map(tensors.expert, range(len(layer.experts)))]
    assert inspected(folder)["mixture"]["memory_bytes"]["cuda"] == sum(4 * x.size for t in stored for x in t.values())


HARMS = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "changed": lambda path: path.write_bytes(path.read_bytes().replace(b"8", b"9", 1)),
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", ["*.safetensors", "*.npy", MANIFEST])
def test_damage_names_the_file_and_hides_no_other_model(block, pattern, harm):
    shutil.copytree(block, block.with_name("whole"))
    HARMS[harm](file := next(block.glob(pattern)))
    for folder in (block, block.parent):
        done = command_in_process("inspect", folder)
        assert done.returncode == 1
        assert file.name in done.stderr
        assert any("DAMAGED" in line and file.name in line for line in done.stdout.splitlines())
    assert "all are whole" in done.stdout


@pytest.mark.parametrize("name", ["format_1/block", "format_2/mixture", "format_2/coder"])
def test_every_damaged_file_of_an_old_folder_is_listed(tmp_path, name):
    files = read_manifest(folder := shutil.copytree(OLD / name, tmp_path / "m")).files()
    for file in files:
        HARMS["cut"](folder / file)
    done = command_in_process("inspect", folder, "--json")
    assert done.returncode == 1
    assert {text.split()[0] for text in json.loads(done.stdout)["models"][0]["damage"]} >= files


def test_a_manifest_that_does_not_fit_its_weights_is_damage(block):
    with editing_manifest(block) as fields:
        next(node for node in fields["layers"][0]["graph"]["nodes"] if node["op"] == "linear")["weight"] = "other"
    assert "manifest.json does not fit the weights" in command_in_process("inspect", block).stderr


@pytest.mark.parametrize("field", ["source", "weight", "op"])
def test_a_manifests_text_cannot_drive_the_terminal(block, field):
    with editing_manifest(block) as fields:
        (fields if field == "source" else fields["layers"][0]["graph"]["nodes"][1])[field] = "\x1b[2J\x9b\u202e\nfiles"
    done = command_in_process("inspect", block)
    assert r"\x1b[2J\x9b\u202e\nfiles" in done.stdout
    assert (done.stdout + done.stderr).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("name", "phrase"),
    [("missing", "there is no folder"), ("config.json", "is a file"), (".", "run `ffnserve export` on it first")],
)
def test_what_is_no_model_gets_one_clear_line(tmp_path, name, phrase):
    (tmp_path / "config.json").write_text("{}")
    done = command_in_process("inspect", tmp_path / name)
    assert (done.returncode, done.stdout) == (1, "")
    assert phrase in done.stderr

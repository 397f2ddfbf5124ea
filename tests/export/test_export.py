import json
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_export.folder import Folder
from ffnserve_export.sources import open_source
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_models import Block, FeedForward
from ffnserve_models.readers.sources.files import Files
from tests.support import FFNSERVE, ROOT, Function, computed, hosted, randomised, row_error, rows, until


def convolution(inner, x):
    return inner(x.transpose(1, 2)).transpose(1, 2)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=40, vocab_size=50, bos_token_id=0, eos_token_id=0)
    transformers.GPT2Model(config).save_pretrained(folder)
    return folder


def test_the_base_block_matches_float64_and_two_convolutions(tmp_path):
    mlp, x = FeedForward(512, 2048), rows(50, 512)
    w1, b1, w2, b2 = (parameter.detach().double() for parameter in mlp.parameters())
    with hosted(export(mlp, tmp_path / "m")) as server:
        y = server.transform("m", x)
    assert row_error(y, np.maximum(x @ w1.numpy().T + b1.numpy(), 0) @ w2.numpy().T + b2.numpy()) < 1e-5
    hidden = nn.functional.conv1d(torch.tensor(x).double().T, w1[..., None], b1).relu()
    assert row_error(y, nn.functional.conv1d(hidden, w2[..., None], b2).T) < 1e-5


@pytest.mark.parametrize(
    ("build", "ops"),
    [
        (
            lambda: Block(FeedForward(8, 16, "reglu"), "layer", "sandwich", layer_scale=1),
            "norm linear linear relu mul linear norm constant mul add",
        ),
        (
            lambda: Block(FeedForward(8, 16, "quick_gelu", 5), "rms", "post", residual=False),
            "linear quick linear norm",
        ),
        (lambda: Block(FeedForward(8, 16, "silu", bias=False), None, residual=False), "linear silu linear"),
    ],
)
def test_a_block_is_only_the_operations_that_do_something(tmp_path, build, ops):
    block, x = randomised(build()), rows(9, 8)
    with hosted(export(block, tmp_path / "m")) as server:
        assert row_error(server.transform("m", x), computed(block, x)) < 1e-5
        assert row_error(server.transform("m", x, query="part=mlp"), computed(block.mlp, x)) < 1e-5
    assert [node.name.partition("_")[0] for node in read_manifest(tmp_path / "m").layers[0].graph.nodes] == ops.split()


@pytest.mark.parametrize(
    ("build", "batched"),
    [
        (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Dropout()), False),
        (lambda: Function(convolution, nn.Conv1d(8, 4, 1)), True),
        (lambda: nn.Sequential(tied := nn.Linear(8, 8), nn.Tanh(), tied).double(), False),
    ],
)
def test_any_position_wise_module_exports_in_eval_mode_and_is_left_as_it_was(tmp_path, build, batched):
    module, x = build().train(), rows(9, 8)
    dtype = next(module.parameters()).dtype
    with hosted(export(module, tmp_path / "m", d_in=8)) as server:
        y = server.transform("m", x)
    assert all(child.training for child in module.modules())
    assert next(module.parameters()).dtype == dtype
    module.eval().float()
    assert row_error(y, computed(module, x[None])[0] if batched else computed(module, x)) < 1e-5


@pytest.mark.parametrize(
    "module",
    [
        Function(lambda inner, x: inner(x) - x.mean(-2, keepdim=True)),
        Function(lambda inner, x: inner(x) + 1e-6 * x.mean(0)),
        Function(lambda inner, x: inner(x).cumsum(-2)),
        Function(lambda inner, x: inner(x) + torch.arange(x.shape[-2])[:, None]),
        Function(lambda inner, x: inner(x) / x.abs().max()),
        Function(convolution, nn.Conv1d(8, 8, 3, padding=1)),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    ],
)
def test_a_module_that_mixes_positions_is_refused(tmp_path, module):
    with pytest.raises(ValueError, match=r"mixes positions.*seq_len"):
        export(module, tmp_path / "m", d_in=8)
    assert not (tmp_path / "m").exists()


def test_a_module_that_works_along_axis_1_is_served_as_it_computes_on_rows(tmp_path):
    module, x = Function(lambda inner, x: nn.functional.normalize(x + inner(x))), rows(2, 5, 8)
    with hosted(export(module, tmp_path / "m", d_in=8)) as server:
        assert row_error(server.transform("m", x).reshape(10, 8), computed(module, x.reshape(10, 8))) < 1e-5


@pytest.mark.parametrize("name", [".safetensors", ".onnx"])
def test_a_full_disk_is_named_with_the_way_on(tmp_path, name):
    write = {
        ".onnx": lambda path: path.write_bytes(bytes(9999)),
        ".safetensors": lambda path: save_file({"a": torch.ones(9999)}, path),
    }
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Folder(tmp_path / "m", force=False) as folder, pytest.raises(ValueError, match=r"MB free.*make room"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            folder.add(name, write[name])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("change", [{"text_config": [1]}, {"layer_norm_epsilon": None}, {"n_layer": "3"}])
def test_a_config_of_an_unexpected_form_gives_one_line(tmp_path, checkpoint, change):
    config = shutil.copytree(checkpoint, tmp_path / "odd") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=r"^cannot export odd.*$"):
        open_source(str(config.parent)).export(tmp_path / "m", "0", "fp32")


@pytest.mark.parametrize(
    ("module", "options", "phrase"),
    [
        (nn.Linear(8, 8), {}, "pass d_in"),
        (nn.Linear(8, 8), {"d_in": 9}, "Check d_in"),
        (FeedForward(8, 8), {"d_in": 9}, "takes 8"),
        (FeedForward(8, 8), {"precision": "fp8"}, "choose from fp32"),
        (Function(lambda inner, x: (inner(x), x)), {"d_in": 8}, "its outputs are '0', '1'"),
        (Function(lambda inner, x: inner(x) + torch.rand(8)), {"d_in": 8}, "different answer each time"),
        (Function(lambda inner, x: inner(x) if x.sum() > -1e9 else x), {"d_in": 8}, "cannot export"),
        (Function(lambda inner, x: inner(x) + torch.compiler.is_exporting()), {"d_in": 8}, "differs from PyTorch"),
        (Function(lambda inner, x: torch.stack([*map(inner, x)])), {"d_in": 8}, "depends on the number of rows"),
    ],
)
def test_a_failed_export_says_why_and_leaves_the_previous_model(tmp_path, repository, module, options, phrase):
    folder = shutil.copytree(repository / "narrow", tmp_path / "m")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match=phrase):
        export(module, folder, force=True, **options)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_model_is_replaced_only_by_force_and_other_folders_never(tmp_path, repository, modules):
    folder = shutil.copytree(repository / "block", tmp_path / "m")
    with pytest.raises(ValueError, match="--force"):
        export(modules["narrow"], folder)
    with pytest.raises(ValueError, match="holds other files"):
        export(modules["narrow"], tmp_path, force=True)
    export(modules["narrow"], folder, force=True)
    manifest = read_manifest(folder)
    earlier = read_manifest(repository / "narrow")
    assert manifest.to_json() == earlier.to_json()
    assert 0 < manifest.measured_error.max < 1e-5
    assert {path.name for path in folder.iterdir()} == manifest.files() | {"manifest.json"}
    assert not any(str(ROOT).encode() in path.read_bytes() for path in folder.iterdir())
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_killing_an_export_leaves_the_previous_model_whole(tmp_path, repository, modules, checkpoint):
    folder = shutil.copytree(repository / "narrow", tmp_path / "m")
    before = set(folder.iterdir())
    arguments = [FFNSERVE, "export", checkpoint, "--out", folder, "--force"]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        until(lambda: len(list(folder.iterdir())) > len(before) + 2)
        with pytest.raises(ValueError, match="another export"):
            export(modules["narrow"], folder, force=True)
        process.kill()
    with hosted(folder) as server:
        assert row_error(server.transform("m", rows(3, 8)), computed(modules["narrow"], rows(3, 8))) < 1e-5
    export(modules["narrow"], folder, force=True)
    assert set(folder.iterdir()) == before


KILLED_WHILE_WRITING_WEIGHTS = """
import pathlib, resource, signal, sys, torch
from safetensors.torch import save_file
from ffnserve_export.folder import Folder

with Folder(pathlib.Path(sys.argv[1]), force=True) as folder:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The system now kills a process that writes past the limit.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    folder.add(".safetensors", lambda path: save_file({"weight": torch.ones(100_000)}, path))
"""


def test_the_next_export_removes_half_written_weights_and_keeps_the_users_files(tmp_path, repository, modules):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING_WEIGHTS, tmp_path])
    assert killed.returncode == -signal.SIGXFSZ
    assert any(path.is_file() for path in tmp_path.rglob("*"))
    (tmp_path / ".tmpNotes1").touch()
    export(modules["narrow"], tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        ".tmpNotes1",
        *(path.name for path in (repository / "narrow").iterdir()),
    }


def test_shards_of_one_model_have_one_fingerprint(tmp_path, checkpoint):
    first = export_checkpoint(Files(str(checkpoint)), tmp_path / "a", "0,3-4")
    second = export_checkpoint(Files(str(shutil.copytree(checkpoint, tmp_path / "copy"))), tmp_path / "b", "39")
    assert [layer.name for layer in first.layers] == ["0", "3", "4"]
    assert first.fingerprint == second.fingerprint
    config = tmp_path / "copy/config.json"
    config.write_text(config.read_text().replace("gelu_new", "gelu"))
    assert export_checkpoint(Files(str(config.parent)), tmp_path / "c", "39").fingerprint != first.fingerprint

import shutil
from typing import get_args

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_ir.folder.files import content_name
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_ir.weight_formats import FORMATS, Precision
from ffnserve_models import FeedForward
from ffnserve_models.readers.sources.files import Files
from tests.judges import observe
from tests.support import SMOL, TEXT, command, computed, editing_manifest, hosted, row_error, rows


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 3e-3), ("bf16", 2e-2), ("int8", 5e-2)])
def test_the_cpu_serves_the_lower_precisions(lowered, modules, precision, tolerance):
    with hosted(lowered(precision)) as server:
        for name in ("block", "amlp", "own"):
            assert server.get(f"/v1/models/{name}").json()["precision"] == precision
            assert 1e-5 < row_error(server.transform(name, rows(9, 8)), computed(modules[name], rows(9, 8))) < tolerance


def test_the_precisions_are_the_rows_of_the_table():
    assert get_args(Precision) == tuple(FORMATS)


@pytest.mark.parametrize(("dtype", "storage"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
@pytest.mark.parametrize("own", [False, True])
def test_weights_that_lose_nothing_in_16_bits_are_stored_so_and_served_exactly(tmp_path, dtype, storage, own):
    module = nn.Sequential(nn.Linear(64, 512), nn.Linear(512, 64)) if own else FeedForward(64, 512)
    folder, x = export(module.to(dtype), tmp_path / "m", d_in=64), rows(5, 64)
    assert size(folder) < 2.2 * 2 * 64 * 512
    for engine in ("auto", "onnxruntime"):
        with hosted(folder, engine=engine) as server:
            info = server.get("/v1/models/m").json()
            assert (info["precision"], info["layers"][0]["storage"]) == ("fp32", storage)
            assert row_error(server.transform("m", x), computed(module.float(), x)) < 1e-5


def test_norms_keep_fp32_statistics(lowered, modules):
    x = rows(3, 8) * 1e5  # Beyond fp16, let alone its squares.
    with hosted(lowered("fp16")) as server:
        for name in ("block", "amlp"):
            assert np.abs(server.transform(name, x) - computed(modules[name], x)).max() < 0.1


def test_bf16_is_verified_with_the_rounding_that_a_card_would_do(lowered):
    for folder in lowered("bf16").iterdir():
        manifest = read_manifest(folder)
        assert manifest.measured_error.verified_on == "cpu, widened to fp32"
        assert 1e-4 < manifest.measured_error.max < 5e-2
        assert {path.name for path in folder.iterdir()} == manifest.files() | {"manifest.json"}


@pytest.mark.slow
def test_int8_on_real_activations_is_small_close_and_keeps_rows_apart(tmp_path, exported):
    export_checkpoint(Files(SMOL), tmp_path / "m", precision="int8")
    assert size(tmp_path / "m") < 91e6 < size(exported(SMOL)) < 175e6
    model = AutoModel.from_pretrained(SMOL, dtype=torch.float32)
    seen = observe(model, **AutoTokenizer.from_pretrained(SMOL)(TEXT, return_tensors="pt"))
    errors = []
    with hosted(tmp_path / "m") as server:
        for layer in range(30):
            x, y = seen[str(layer), "mlp"]
            errors += map(row_error, server.transform("m", x, layer, "part=mlp"), y)
        alone, beside = (server.transform("m", np.stack([x[3], x[4] * scale]), 29, "part=mlp") for scale in (0, 1000))
        assert np.array_equal(alone[0], beside[0])
        assert row_error(server.transform("m", x[3], 29, "part=mlp"), beside[0]) < 1e-5
    assert np.median(errors) < 0.03


@pytest.mark.slow
def test_fp16_warns_of_the_layer_that_real_text_takes_near_overflow(tmp_path):
    done = command("export", SMOL, "--layers", "10-11", "--precision", "fp16", "--out", tmp_path / "m")
    assert "warning: layer 11 can reach" in done.stderr
    assert "layer 10" not in done.stderr
    assert "10.7 MB" in done.stdout


def test_a_module_with_nothing_to_lower_is_refused(tmp_path):
    with pytest.raises(ValueError, match="export it in fp32"):
        export(nn.LayerNorm(8), tmp_path / "m", d_in=8, precision="int8")


def test_a_model_that_differs_from_its_stored_answers_is_kept_out_of_service(tmp_path, repository):
    shutil.copytree(repository, tmp_path, dirs_exist_ok=True)
    folder = tmp_path / "narrow"
    old = read_manifest(folder).layers[0].reference.outputs["block"]
    np.save(folder / "new.npy", np.load(folder / old) * 1.0001)
    new = (folder / "new.npy").rename(folder / content_name(folder / "new.npy")).name
    with editing_manifest(folder) as manifest:
        manifest["layers"][0]["reference"]["outputs"]["block"] = new
    with hosted(tmp_path) as server:
        server.get("/v1/models/narrow").refused(404, "unknown_model", "differs from PyTorch's stored answers")
        assert server.get("/v1/models/block").status == 200


@pytest.mark.slow
def test_a_layer_whose_matrices_each_pass_2_gb_exports_and_loads(tmp_path):
    mlp, x = FeedForward(8192, 66_000), rows(2, 8192)
    with hosted(export(mlp, tmp_path / "m")) as server:
        assert row_error(server.transform("m", x), computed(mlp, x)) < 1e-5

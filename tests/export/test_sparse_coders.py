"""The folders in sparse_coders/ were written by sae-lens 6.57 and sparsify 1.3, through save_sparse_coders.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ffnserve import Client
from ffnserve_export.exporter import export_checkpoint
from ffnserve_export.sources import open_source
from ffnserve_models.readers.choice import reader_for
from ffnserve_models.readers.sources.files import Files
from tests.support import computed, hosted, row_error

SAVED = Path(__file__).with_name("sparse_coders")


def changed(tmp_path, name, replace=False, **settings):
    config = shutil.copytree(SAVED / name, tmp_path / name) / "cfg.json"
    config.write_text(json.dumps(({} if replace else json.loads(config.read_text())) | settings))
    return Files(str(config.parent))


@pytest.mark.parametrize("name", sorted(path.name for path in SAVED.iterdir()))
def test_features_reconstructions_and_steering_match_the_library(tmp_path, name):
    export_checkpoint(Files(str(SAVED), name), tmp_path / "m")
    with hosted(tmp_path / "m") as server, np.load(SAVED / name / "answers.npz") as saved:
        client, x, features = Client(server.url), saved["x"], saved["features"]
        assert row_error(client.transform("m", x), saved["y"]) < 1e-5
        assert row_error(client.neurons("m", x, neurons=range(24)).values, features) < 1e-5
        assert row_error(client.transform("m", x[0], edit=dict(enumerate(features[0]))), saved["y"][0]) < 1e-5
        assert row_error(client.transform("m", x, edit={0: 50}), saved["y"]) > 0.1
        info = client.describe("m")
    expected = (name, False) if name.startswith("layers") else ("blocks.3.hook_resid_pre", True)
    if name.startswith("scope"):
        expected = ("model.layers.3.pre_feedforward_layernorm.output" if "2" in name else None, False)
    assert (info["hook_point"], info["centred_inputs"]) == expected


def test_gemma_scopes_names_tell_its_hook_point_and_its_file_may_be_the_source(tmp_path):
    folder = shutil.copytree(SAVED / "scope", tmp_path / "gemma-scope-2b-pt-mlp/layer_20/width_16k/average_l0_71")
    assert reader_for(Files(str(folder / "params.npz"))).notes["hook_point"] == "blocks.20.hook_mlp_out"


@pytest.mark.parametrize(
    ("changed", "phrase"),
    [({"scale": np.ones(24)}, "tensor scale"), ({"b_dec": np.array([print])}, "more than numbers")],
)
def test_a_tensor_that_a_coder_does_not_use_or_that_is_pickled_is_refused(tmp_path, changed, phrase):
    with np.load(SAVED / "scope/params.npz") as arrays:
        np.savez(tmp_path / "params", **dict(arrays) | changed)
    with pytest.raises(ValueError, match=phrase):
        reader_for(Files(str(tmp_path))).read("0")


def test_a_flat_config_from_before_version_6_reads(tmp_path):
    old = {"d_in": 8, "d_sae": 24, "hook_point": "blocks.1.hook_mlp_out", "normalize_activations": False}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 24}, "apply_b_dec_to_input": False}
    reader = reader_for(changed(tmp_path, "standard", replace=True, expansion_factor=3, **old))
    assert reader.notes == {"hook_point": "blocks.1.hook_mlp_out", "centred_inputs": None, "transcoder": False}
    with np.load(SAVED / "standard/answers.npz") as saved:
        assert row_error(computed(reader.read("0"), saved["x"]), saved["y"]) < 1e-5


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("standard", "architecture", "matching_pursuit"),
        ("standard", "normalize_activations", "batch"),
        ("standard", "normalize_activations", "covariance_whitening"),
        ("standard", "normalize_activations", "expected_average_only_in"),
        ("standard", "normalize_activations", True),
        ("standard", "activation_fn", "tanh-relu"),
        ("standard", "finetuning_scaling_factor", True),
        ("layers.0", "activation", "batchtopk"),
        ("layers.0", "n_targets", 3),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, name, setting, value):
    with pytest.raises(ValueError, match=setting):
        reader_for(changed(tmp_path, name, **{setting: value}))


@pytest.mark.parametrize("name", ["standard", "gated", "top-k", "skip"])
def test_an_input_scale_gives_the_answer_to_the_scaled_input_scaled_back(tmp_path, name):
    coder = reader_for(changed(tmp_path, name, normalize_activations="expected_average_only_in"), input_scale=0.3)
    with np.load(SAVED / name / "answers.npz") as saved:
        assert row_error(computed(coder.read("0"), saved["x"] / 0.3), saved["y"] / 0.3) < 1e-5


def test_an_input_scale_is_asked_for_checked_and_part_of_the_fingerprint(tmp_path):
    source = changed(tmp_path, "standard", normalize_activations="expected_average_only_in").location
    for path, scale in [
        *((source, scale) for scale in (None, 0, -1, np.nan, np.inf)),
        *((SAVED / name, 2) for name in ("standard", "scope", "layers.0", "head.onnx")),
    ]:
        with pytest.raises(ValueError, match="--input-scale"):
            open_source(str(path), input_scale=scale).layers()
    one, two = (open_source(source, input_scale=scale).export(tmp_path / str(scale), None, "fp32") for scale in (1, 2))
    assert one.fingerprint != two.fingerprint


def test_a_published_config_that_saelens_overrides_is_overridden(tmp_path):
    folder = shutil.copytree(SAVED / "standard", tmp_path / "Mistral-7B-Residual-Stream-SAEs/layer_8")
    assert reader_for(Files(str(folder))).read("0").normalisation == "constant_norm_rescale"


def test_other_mistakes_say_what_to_do(tmp_path):
    with pytest.raises(ValueError, match="--subfolder"):
        export_checkpoint(Files(str(SAVED)), tmp_path / "m")
    with pytest.raises(ValueError, match="in fp32"):
        export_checkpoint(Files(str(SAVED), "top-k"), tmp_path / "m", precision="int8")

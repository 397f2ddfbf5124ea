"""GPTQ, AWQ, ModelOpt and activation order. The judges are the libraries that wrote the files in quantised/."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ffnserve import Client, load_offloaded
from ffnserve_export.exporter import export_checkpoint
from ffnserve_ir.weight_formats import TOLERANCES
from ffnserve_models.blocks.matrices import quantised_form
from ffnserve_models.readers.checkpoint import Checkpoint
from ffnserve_models.readers.sources.files import CheckpointError, Files
from tests.support import hosted, row_error, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*activations to be rounded")
FOLDER = Path(__file__).with_name("quantised")
KINDS = {
    **{f"autogptq_{bits}": f"int{bits}" for bits in (2, 3, 4, 8)},
    **dict.fromkeys(("gptqmodel_v1", "gptqmodel_v2", "autoawq", "compressed_tensors_actorder"), "int4"),
    "modelopt_fp8": "fp8",
    "modelopt_fp8_channels": "fp8",
    "modelopt_nvfp4": "nvfp4",
}
MLP = "model.layers.0.mlp."


def fixture(name):
    with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
        return load_file(FOLDER / f"{name}.safetensors"), json.loads(file.metadata()["settings"])


def checkpoint(folder, tensors, settings, experts=0):
    """One layer, whose gate is its up projection again."""
    own = {key: tensor for key, tensor in tensors.items() if not key.endswith(".values")}
    own |= {key.replace("up_", "gate_"): tensor for key, tensor in own.items()}
    paths = [f"{MLP}experts.{number}." for number in range(experts)] or [MLP]
    stored = {path + key: tensor.clone() for path in paths for key, tensor in own.items()}
    stored["model.layers.0.post_attention_layernorm.weight"] = torch.ones(64)
    if experts:
        stored[f"{MLP}gate.weight"] = torch.from_numpy(rows(experts, 64))
    save_file(stored, folder / "model.safetensors")
    config = {"model_type": "qwen3_moe" if experts else "llama", "num_experts_per_tok": 2, "norm_topk_prob": True}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return Files(str(folder))


def read(*arguments, **options):
    return Checkpoint(checkpoint(*arguments, **options)).read("0").mlp


def assert_weights(mlp, tensors):
    for name in ("up_proj", "down_proj"):
        assert torch.equal(getattr(mlp, name).weight, tensors[f"{name}.values"])


@pytest.mark.parametrize("experts", [0, 3])
@pytest.mark.parametrize("name", KINDS)
def test_every_weight_is_the_librarys_and_keeps_its_code(tmp_path, name, experts):
    tensors, settings = fixture(name)
    mlp = read(tmp_path, tensors, settings, experts)
    mlp = mlp.experts[2] if experts else mlp
    assert_weights(mlp, tensors)
    assert quantised_form(mlp.up_proj).format.name == KINDS[name]


@pytest.mark.parametrize(
    ("name", "experts", "precision"),
    [("autogptq_4", 3, "fp32"), ("autogptq_4", 0, "int4"), ("modelopt_nvfp4", 0, "bf16")],
)
def test_it_is_served_from_its_codes_on_both_engines_at_any_precision(tmp_path, name, experts, precision):
    tensors, settings = fixture(name)
    export_checkpoint(checkpoint(tmp_path, tensors, settings, experts), tmp_path / "m", precision=precision)
    x = rows(9, 64)
    up = torch.from_numpy(x) @ tensors["up_proj.values"].T
    y = (torch.nn.functional.silu(up) * up @ tensors["down_proj.values"].T).numpy()  # The experts are all alike.
    for engine in ("auto", "onnxruntime"):
        with hosted(tmp_path / "m", engine=engine) as server, Client(server.url) as client:
            assert client.describe("m")["layers"][0]["storage"] == KINDS[name]
            assert row_error(client.transform("m", x, part="mlp"), y) < min(TOLERANCES[precision], 5e-2)


def test_settings_may_lie_beside_the_config(tmp_path):
    older = {
        "autogptq_3": ("quantize_config.json", {"bits": 3, "group_size": 32, "desc_act": True}),
        "autoawq": ("quant_config.json", {"w_bit": 4, "q_group_size": 16, "version": "GEMM"}),
        "modelopt_nvfp4": ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
    }
    for name, (file, settings) in older.items():
        with pytest.raises(CheckpointError, match="quantization_config"):
            read(tmp_path, tensors := fixture(name)[0], None)
        (tmp_path / file).write_text(json.dumps(settings))
        assert_weights(read(tmp_path, tensors, None), tensors)
        (tmp_path / file).unlink()


def test_a_checkpoint_whose_attention_transformers_would_misread_is_not_offloaded(tmp_path):
    tensors, modelopt = fixture("modelopt_fp8")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    for settings, phrase in [(modelopt, "ModelOpt"), ({"quant_method": "fp8"}, "AutoFP8"), (None, "hf_quant_config")]:
        checkpoint(tmp_path, tensors, settings)
        with pytest.raises(CheckpointError, match=f"{phrase}.*transformers would load its weights wrongly"):
            load_offloaded(str(tmp_path), None, "m")


def test_gptqs_two_files_of_settings_must_agree_on_the_zeros(tmp_path):
    tensors, settings = fixture("gptqmodel_v2")
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    silent = {key: value for key, value in settings.items() if "format" not in key}
    assert_weights(read(tmp_path, tensors, settings), tensors)
    with pytest.raises(CheckpointError, match="disagree"):
        read(tmp_path, tensors, silent)


@pytest.mark.parametrize("settings", [{"quant_method": "fp8", "activation_scheme": "static"}, {"quant_algo": "FP8"}])
def test_autofp8_and_a_modelopt_config_that_names_no_method(tmp_path, settings):
    tensors = fixture("modelopt_fp8")[0]
    assert_weights(read(tmp_path, tensors, settings), tensors)


@pytest.mark.parametrize(
    ("sizes", "kind"), [((16, 16, 16, 16), "int4"), ((8, 32, 0, 24), "int4"), ((5, 27, 16, 16), None)]
)
def test_g_idx_decides_whatever_the_config_says_and_however_uneven_its_groups(tmp_path, sizes, kind):
    tensors, settings = fixture("autogptq_4")
    inputs = torch.randperm(64, generator=torch.Generator().manual_seed(0))
    groups = torch.arange(4).repeat_interleave(torch.tensor(sizes))[inputs]
    # With one zero for every group, moving an input to another group changes only its scale.
    tensors["up_proj.qzeros"][:] = tensors["up_proj.qzeros"][0].clone()
    before, scales = read(tmp_path, tensors, settings).up_proj.weight, tensors["up_proj.scales"].T
    expected = before / scales[:, tensors["up_proj.g_idx"]] * scales[:, groups]
    linear = read(tmp_path, tensors | {"up_proj.g_idx": groups.int()}, settings | {"desc_act": False}).up_proj
    assert torch.equal(linear.weight, expected)
    assert (quantised_form(linear) and quantised_form(linear).format.name) == kind


def test_an_expert_that_is_in_order_by_chance_has_the_format_of_the_others(tmp_path):
    tensors, settings = fixture("autogptq_4")
    in_order = tensors | {"up_proj.g_idx": tensors["up_proj.g_idx"].sort().values}
    assert len({quantised_form(read(tmp_path, each, settings).up_proj).format for each in (tensors, in_order)}) == 1


def test_gptq_has_one_layout_even_for_gpt2s_transposed_matrices(tmp_path):
    tensors, settings = fixture("autogptq_4")
    stored = {f"h.0.mlp.{key}".replace("up_proj", "c_fc").replace("down_", "c_"): each for key, each in tensors.items()}
    stored = {key: each for key, each in stored.items() if not key.endswith("values")}
    save_file(stored | {"h.0.ln_2.weight": torch.ones(64)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "quantization_config": settings}))
    assert_weights(Checkpoint(Files(str(tmp_path))).read("0").mlp, tensors)


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        ("autogptq_4", {"checkpoint_format": "marlin"}, "GPTQ's format marlin"),
        ("autogptq_4", {"bits": 5}, "GPTQ in 5 bits"),
        ("autogptq_4", {"bits": 8}, r"do not fit 32 outputs in \[8\] bits"),
        ("autogptq_4", {"rotation": "hadamard"}, "GPTQ's rotation"),
        ("autogptq_4", {"dynamic": {".*": {"format": "gptq_v2"}}}, "GPTQ's dynamic format"),
        ("autogptq_4", {"dynamic": [1]}, "malformed"),
        ("autoawq", {"version": "gemv_fast"}, "AWQ's GEMV_FAST"),
        ("autoawq", {"group_size": 32}, "how scales of shape"),
        ("modelopt_fp8", {"quant_algo": "W4A16_AWQ"}, "ModelOpt's W4A16_AWQ"),
        ("modelopt_fp8", {"quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "ModelOpt's MXFP8"),
        ("autoawq", {"quant_method": None}, "does not name"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, name, change, phrase):
    tensors, settings = fixture(name)
    with pytest.raises(CheckpointError, match=phrase):
        read(tmp_path, tensors, settings | change)


@pytest.mark.parametrize(
    ("name", "key", "change", "phrase"),
    [
        ("autogptq_4", "g_idx", lambda groups: groups - 1, "g_idx does not put"),
        ("autogptq_4", "g_idx", None, "no tensor .*up_proj.g_idx"),
        ("autogptq_4", "bias", lambda bias: bias + 1, "up_proj.bias"),
        ("autogptq_4", "qweight", lambda words: words.short(), "not a matrix of int32"),
        ("compressed_tensors_actorder", "weight_g_idx", lambda groups: groups // 2, "evenly"),
        ("modelopt_nvfp4", "weight_scale_2", None, "no tensor .*weight_scale_2"),
        ("modelopt_nvfp4", "weight_scale", lambda scales: (-scales.float()).to(scales.dtype), "negative"),
    ],
)
def test_tensors_that_make_no_matrix_are_refused(tmp_path, name, key, change, phrase):
    tensors, settings = fixture(name)
    tensor = tensors.pop(f"up_proj.{key}")
    with pytest.raises(CheckpointError, match=phrase):
        read(tmp_path, tensors | ({f"up_proj.{key}": change(tensor)} if change else {}), settings)

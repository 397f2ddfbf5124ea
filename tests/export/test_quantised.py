"""The judges are transformers' and compressed-tensors' own ways of widening these weights."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.compressors.nvfp4 import NVFP4PackedCompressor, unpack_fp4_from_uint8
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ffnserve import Client
from ffnserve_export.exporter import export_checkpoint
from ffnserve_models.blocks.matrices import quantised_form
from ffnserve_models.readers.checkpoint import Checkpoint
from ffnserve_models.readers.sources.files import CheckpointError, Files
from tests.judges import observe, sample_inputs, small_config, small_model
from tests.support import computed, hosted, randomised, row_error

pytestmark = pytest.mark.filterwarnings("ignore:.*activations to be rounded")
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}


def requantised(folder, model, settings, change):
    """Saves the model with `change` applied to its tensors, and gives it with the weights that the library widens."""
    model.save_pretrained(folder / "wide", save_original_format=model.config.model_type != "olmoe")
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "wide/model.safetensors").items()}
    wide = change(stored)
    save_file(load_file(folder / "wide/model.safetensors") | wide, folder / "widened")
    (folder / "widened").replace(folder / "wide/model.safetensors")
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": settings}))
    return type(model).from_pretrained(folder / "wide")


def in_fp8(folder, model_type, block=(32, 32), exponents=False, spared="nothing"):
    def change(stored):
        wide = {}
        for name in [name for name in stored if "_proj" in name and ".mlp." in name and spared not in name]:
            weight = stored[name]
            grid = [-(-side // size) for side, size in zip(weight.shape[-2:], block, strict=True)]
            scales = torch.randint(114, 119, (*weight.shape[:-2], *grid), dtype=torch.uint8)
            scales = scales if exponents else (scales - 127.0).exp2() * torch.rand(scales.shape).add(1)
            stored[name], stored[f"{name}_scale_inv"] = (weight * 600).clamp(-448, 448).to(torch.float8_e4m3fn), scales
            # transformers widens only whole blocks, so the edges are padded for it.
            padded = torch.zeros(*weight.shape[:-2], grid[0] * block[0], grid[1] * block[1])
            padded[..., : weight.shape[-2], : weight.shape[-1]] = stored[name].float()
            widened = Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)
            wide[name] = widened[..., : weight.shape[-2], : weight.shape[-1]].contiguous()
        return wide

    model = small_model(model_type, **SIZES | {"moe_intermediate_size": 40, "first_k_dense_replace": 0})
    return requantised(folder, model, {"quant_method": "fp8", "weight_block_size": block}, change)


def in_mxfp4(folder):
    def change(stored):
        wide = {}
        for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = stored.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
        return wide

    return requantised(
        folder, small_model("gpt_oss", **SIZES | {"intermediate_size": 64}), {"quant_method": "mxfp4"}, change
    )


def compressed(folder, preset, dtype=torch.float32, **changes):
    model = randomised(transformers.LlamaForCausalLM(small_config("llama", **SIZES))).to(dtype)
    scheme = quantization.preset_name_to_scheme(preset, ["re:.*mlp.*proj"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump(exclude_none=True) | changes)
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"group_0": scheme}))
    half = 2 ** (scheme.weights.num_bits - 1)
    for name, tensor in model.named_parameters():
        if name.endswith("weight_scale"):
            tensor.data = (torch.rand(tensor.shape) + 1).to(tensor.dtype) * 0.3 / half
        elif name.endswith("weight_zero_point") and not scheme.weights.symmetric:
            tensor.data = torch.randint(-half // 2, half // 2, tensor.shape).to(tensor.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for tensor in model.parameters():
        tensor.data = tensor.data.float() if tensor.dtype == dtype else tensor.data
    compressor.decompress_model(model)
    plain = transformers.LlamaForCausalLM(copy.deepcopy(model.config))
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    return plain.eval()


CASES = {
    "fp8": ("fp8", lambda folder: in_fp8(folder, "llama")),
    "fp8 with partial blocks": ("fp8", lambda folder: in_fp8(folder, "phi3", (128, 128))),
    "fp8 with exponents": ("fp8", lambda folder: in_fp8(folder, "llama", (40, 40), exponents=True)),
    "fp8 experts": ("fp8", lambda folder: in_fp8(folder, "deepseek_v3", spared="shared_experts.up")),
    "fp8 stacked experts": ("fp8", lambda folder: in_fp8(folder, "olmoe")),
    "fp8 in some experts": ("fp32", lambda folder: in_fp8(folder, "glm4_moe", spared="experts.5.")),
    "mxfp4": ("mxfp4", in_mxfp4),
    "FP8": ("fp8", lambda folder: compressed(folder, "FP8")),
    "FP8_DYNAMIC": ("fp8", lambda folder: compressed(folder, "FP8_DYNAMIC", torch.bfloat16)),
    "FP8_BLOCK": ("fp8", lambda folder: compressed(folder, "FP8_BLOCK", block_structure=[32, 32])),
    "W8A8": ("int8", lambda folder: compressed(folder, "W8A8")),
    "W8A8 with zeros": ("int8", lambda folder: compressed(folder, "W8A8", symmetric=False)),
    "W8A16": ("int8", lambda folder: compressed(folder, "W8A16", strategy="group", group_size=16, symmetric=False)),
    "W4A16": ("int4", lambda folder: compressed(folder, "W4A16", torch.float16, group_size=32)),
    "W4A16_ASYM": ("int4", lambda folder: compressed(folder, "W4A16_ASYM", torch.bfloat16, group_size=32)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CASES)
def test_a_quantised_checkpoint_reads_as_its_library_widens_it(tmp_path, name):
    kind, build = CASES[name]
    model, block = build(tmp_path), Checkpoint(Files(str(tmp_path))).read("0")
    for (_, part), (x, y) in observe(model, **sample_inputs(model)).items():
        assert row_error(computed(block if part == "block" else block.mlp, x), y) < 1e-5
    first = block.mlp.experts[0] if hasattr(block.mlp, "experts") else block.mlp
    assert kind in (quantised_form(first.up_proj).format.name, "fp32")


def test_compressed_tensors_nvfp4_divides_by_its_global_scale(tmp_path):
    """Its `decompress` would round to bf16, so the judge is the two functions that it calls."""
    scheme, model = quantization.preset_name_to_scheme("NVFP4", ["Linear"]), small_model("llama", **SIZES)

    def change(stored):
        wide = {}
        for name in [name for name in stored if ".mlp." in name]:
            (outputs, inputs), module = stored[name].shape, name.removesuffix("weight")
            scales, whole = (
                (torch.rand(outputs, inputs // 16) * 400 + 1).to(torch.float8_e4m3fn).float(),
                torch.tensor([3e3]),
            )
            given = {"weight": stored.pop(name), "weight_scale": scales, "weight_global_scale": whole}
            packed = NVFP4PackedCompressor.compress(given | {"input_global_scale": whole}, scheme)
            stored |= {module + key: tensor.clone() for key, tensor in packed.items()}
            codes = unpack_fp4_from_uint8(packed["weight_packed"], outputs, inputs, torch.float32)
            wide[name] = dequantize(codes, scales, args=scheme.weights, global_scale=whole, dtype=torch.float32)
        return wide

    settings = {"format": "nvfp4-pack-quantized", "config_groups": {"a": scheme.model_dump(mode="json")}}
    model = requantised(tmp_path, model, settings | {"quant_method": "compressed-tensors"}, change)
    ours = quantised_form(Checkpoint(Files(str(tmp_path))).read("0").mlp.down_proj)
    assert ours.format.name == "nvfp4"
    assert row_error(ours.values(), model.layers[0].mlp.down_proj.weight.detach().numpy()) < 2e-7


@pytest.mark.parametrize("name", ["W4A16_ASYM", "mxfp4", "fp8 experts", "fp8 in some experts"])
def test_it_is_served_at_its_stored_size_on_both_engines(tmp_path, name):
    kind, build = CASES[name]
    model, manifest = build(tmp_path), export_checkpoint(Files(str(tmp_path)), tmp_path / "m")
    theirs = sum(tensor.nbytes for key, tensor in load_file(tmp_path / "model.safetensors").items() if ".mlp." in key)
    ours = sum((tmp_path / "m" / file).stat().st_size for file in manifest.files() if file.endswith(".safetensors"))
    assert ours < 1.3 * theirs  # Headers and padding weigh much in so small a model.
    mlp, weights = Checkpoint(Files(str(tmp_path))).read("0").mlp, []
    for engine in ("auto", "onnxruntime"):
        with hosted(tmp_path / "m", engine=engine) as server, Client(server.url) as client:
            assert client.describe("m")["layers"][0]["storage"] == kind
            for (_, part), (x, y) in observe(model, **sample_inputs(model)).items():
                assert row_error(client.transform("m", x, part=part), y) < 1e-5
            weights.append(client.neuron("m", 3)["writes"])
    assert np.array_equal(*weights)
    assert np.array_equal(weights[0], getattr(mlp, "experts", [mlp])[0].down_proj.weight.data[:, 3])


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"quant_method": "hqq"}, "with hqq"),
        ({"load_in_4bit": True}, "with bitsandbytes"),
        ({"format": "mxfp4-pack-quantized"}, "format mxfp4"),
        ({"config_groups": {"a": {"weights": {"num_bits": 3}}}}, "3-bit int"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_another_scheme_is_refused_by_name_from_the_config_alone(tmp_path, settings, phrase):
    usual = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"a": {"weights": {"num_bits": 4}}},
    }
    settings = settings if "with" in phrase else usual | settings
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    with pytest.raises(CheckpointError, match=phrase):
        Checkpoint(Files(str(tmp_path)))


def test_tensors_that_the_config_does_not_explain_are_refused(tmp_path):
    in_fp8(tmp_path, "llama")
    config, stem = json.loads((tmp_path / "config.json").read_text()), "layers.0.mlp.up_proj.weight"
    for settings, phrase in [(None, "float8_e4m3fn"), ({"quant_method": "fp8"}, r"scales of shape \[3, 2\]")]:
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
        with pytest.raises(CheckpointError, match=f"{stem}.*{phrase}"):
            Checkpoint(Files(str(tmp_path))).read("0")

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ffnserve_models.readers.checkpoint import Checkpoint
from ffnserve_models.readers.sources.files import CheckpointError, Files
from tests.judges import observe, small_config, small_model
from tests.support import computed, randomised, row_error


def llama():
    return randomised(transformers.LlamaForCausalLM(small_config("llama", mlp_bias=True)))


def assert_reads_as(folder, model):
    checkpoint = Checkpoint(Files(str(folder)))
    assert checkpoint.layers == ["0", "1", "2"]
    for (layer, part), (x, y) in observe(model.float(), input_ids=torch.arange(9)[None]).items():
        block = checkpoint.read(layer)
        assert row_error(computed(block if part == "block" else block.mlp, x), y) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_every_float_type_reads_whole_or_in_shards(tmp_path, dtype, shard_size):
    model = llama().to(dtype)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "2KB")
    assert_reads_as(tmp_path, model)


def test_a_task_head_and_old_norm_names_are_understood(tmp_path):
    model = randomised(transformers.BertForTokenClassification(small_config("bert")))
    model.save_pretrained(tmp_path)
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert_reads_as(tmp_path, model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads(tmp_path, encoding):
    (model := llama()).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding, newline="\r\n")
    assert_reads_as(tmp_path, model)


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"model_type": "mamba"}, "'mamba'.*gpt2.*llama"),
        ({}, "model_type None"),
        (
            {"model_type": "llama", "quantization_config": {"quant_method": "hqq"}},
            "is quantised with hqq",
        ),
        ({"model_type": "llava", "text_config": {"model_type": "mamba"}}, "'mamba'"),
        ({"model_type": "bloom", "pretraining_tp": 2, "slow_but_exact": True}, "sets slow_but_exact"),
        ({"model_type": "bloom", "apply_residual_connection_post_layernorm": True}, "sets apply_residual"),
        ({"model_type": "llama", "transformers_weights": "a.bin"}, "must name safetensors"),
        ({"model_type": "llama", "transformers_weights": "../a.safetensors"}, "outside its folder"),
        ({"model_type": "llama", "num_local_experts": 8}, "mixture of experts.*llama"),
        ({"model_type": "llama", "hidden_act": "xielu"}, "activation 'xielu'"),
    ],
)
def test_what_we_cannot_compute_is_refused_from_the_config_alone(tmp_path, config, phrase):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=phrase):
        Checkpoint(Files(str(tmp_path)))


@pytest.mark.parametrize(
    ("model_type", "extra"),
    [
        ("llama", "layers.1.mlp.up_proj.bias"),
        ("llama", "layers.1.mlp.ffn_sub_norm.weight"),
        ("llama", "layers.1.mlp.down_proj.weight_scale"),
        ("llama", "layers.1.post_attention_layernorm.bias"),
        ("bert", "encoder.layer.1.output.adapters.down.weight"),
        ("modernbert", "layers.1.mlp_norm.bias"),
        ("mixtral", "layers.1.block_sparse_moe.experts.16.w1.weight"),
        ("mixtral", "layers.1.block_sparse_moe.experts.7.w1.bias"),
        ("olmoe", "layers.1.mlp.gate.e_score_correction_bias"),
    ],
)
def test_a_tensor_in_an_ffn_that_nothing_explains_is_refused_by_name(tmp_path, model_type, extra):
    small_model(model_type).save_pretrained(tmp_path)
    save_file(load_file(tmp_path / "model.safetensors") | {extra: torch.ones(24)}, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    checkpoint = Checkpoint(Files(str(tmp_path)))
    checkpoint.read("0")
    with pytest.raises(CheckpointError, match=extra):
        checkpoint.read("1")


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_a_layer_that_the_config_calls_for_may_not_be_missing(tmp_path, layer):
    llama().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if f".{layer}.mlp.up" not in name}, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"should have 3 layers.*layer {layer};"):
        Checkpoint(Files(str(tmp_path)))


def test_broken_files_are_named(tmp_path):
    llama().save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(CheckpointError, match=r"model\.safetensors .* damaged or incomplete"):
        Checkpoint(Files(str(tmp_path)))
    weights.unlink()
    with pytest.raises(CheckpointError, match=r"could not get model\.safetensors"):
        Checkpoint(Files(str(tmp_path)))


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="2KB")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"../model-0'))
    with pytest.raises(CheckpointError, match="outside its folder"):
        Checkpoint(Files(str(tmp_path))).read("0")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_checkpoint_reads_but_its_code_never_runs(tmp_path, zipped):
    (model := llama()).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_reads_as(tmp_path, model)

    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"x": Code()}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(CheckpointError, match="not safe to load"):
        Checkpoint(Files(str(tmp_path)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("inner", ["", "0_Transformer"])
def test_a_sentence_transformers_folder_reads(tmp_path, inner):
    (model := llama()).save_pretrained(tmp_path / inner)
    (tmp_path / "modules.json").write_text(json.dumps([{"idx": 0, "path": inner}]))
    assert_reads_as(tmp_path, model)

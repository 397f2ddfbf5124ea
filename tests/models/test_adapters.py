import os
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from ffnserve import Client, ModelChangedError, load_offloaded, offload
from ffnserve_export.sources import open_source
from ffnserve_models.readers.choice import reader_for, revision_of
from ffnserve_models.readers.sources.files import CheckpointError, Files
from tests.judges import sample_inputs
from tests.models.lora import FFN, adapted, assert_reads_as, change_config, save_merged
from tests.support import hosted, row_error

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:Model with `tie_word", "ignore:`lora_bias=True`")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True, "target_modules": r".*\.up_proj"}),
        ("llama", {"rank_pattern": {r"1\.mlp\.up_proj": 2, "up_proj": 3}, "alpha_pattern": {"down_proj": 20}}),
        ("llama", {"use_dora": True}),
        ("llama", {"lora_bias": True, "target_modules": ["up_proj"], "layers_to_transform": [1]}),
        ("llama", {"bias": "lora_only", "settings": {"mlp_bias": True}}),
        ("llama", {"target_modules": ["up_proj"], "modules_to_save": ["down_proj", "post_attention_layernorm"]}),
        ("phi3", {"target_modules": ["gate_up_proj"], "use_dora": True}),
        ("gpt2", {"target_modules": ["c_fc", "mlp.c_proj"], "fan_in_fan_out": True, "use_dora": True}),
        ("gpt2", {"target_modules": "all-linear", "bias": "all"}),
        ("bert", {"target_modules": ["dense"]}),
        ("vit", {"target_modules": ["fc1", "fc2"]}),
        ("llama4_text", {}),
    ],
    ids=str,
)
def test_an_adapter_is_merged_as_peft_applies_it(tmp_path, model_type, options):
    model = adapted(tmp_path, model_type, **options)
    with warnings.catch_warnings(action="ignore"):
        assert_reads_as(reader_for(Files(str(tmp_path / "adapter"))), model)


def test_an_adapter_may_lie_beside_its_base_or_be_given_apart(tmp_path):
    model, base = adapted(tmp_path), Files(str(tmp_path / "base"))
    adapter, before = change_config(tmp_path, base_model_name_or_path="./moved"), revision_of(base)
    with pytest.raises(CheckpointError, match=r"no folder \./moved.*--adapter"):
        reader_for(adapter)
    assert_reads_as(reader_for(base, adapter), model)
    for path in (tmp_path / "adapter").glob("adapter_*"):
        path.rename(tmp_path / "base" / path.name)
    with pytest.raises(CheckpointError, match=r"no folder \./moved.*--adapter.*already merged"):
        reader_for(base)
    assert_reads_as(reader_for(base, base), model)
    assert revision_of(base) != before


def test_weights_beside_an_adapter_are_used_only_if_they_are_its_bases(tmp_path):
    model, folder = adapted(tmp_path), Files(str(tmp_path / "adapter"))
    shutil.copy(tmp_path / "base/config.json", tmp_path / "adapter")
    assert_reads_as(reader_for(folder), model)
    shutil.copy(tmp_path / "base/model.safetensors", tmp_path / "adapter")
    assert_reads_as(reader_for(folder), model)
    save_merged(tmp_path, tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=r"differ from.*base model's.*--adapter.*already merged"):
        reader_for(folder)
    assert_reads_as(reader_for(Files(str(tmp_path / "base")), folder), model)


def test_an_adapter_in_the_folder_that_it_names_is_applied_unless_the_weights_were_saved_later(tmp_path):
    model, base = adapted(tmp_path), Files(str(tmp_path / "base"))
    save_merged(tmp_path, tmp_path / "merged")
    for path in (tmp_path / "adapter").glob("adapter_*"):
        shutil.copy(path, tmp_path / "base")
    assert_reads_as(reader_for(base), model)
    with pytest.raises(CheckpointError, match="has an adapter too"):
        reader_for(Files(str(tmp_path / "adapter")))
    os.utime(tmp_path / "base/adapter_model.safetensors", (0, 0))
    shutil.copy(tmp_path / "merged/model.safetensors", tmp_path / "base")
    with pytest.raises(CheckpointError, match="written after it"):
        reader_for(base)


def test_a_broken_link_is_not_an_absent_adapter(tmp_path):
    adapted(tmp_path)
    (tmp_path / "base/adapter_config.json").symlink_to("gone")
    with pytest.raises(CheckpointError, match="broken link"):
        reader_for(Files(str(tmp_path / "base")))


def test_weights_for_attention_get_a_warning(tmp_path):
    model = adapted(tmp_path, target_modules=["q_proj", "up_proj"])
    with pytest.warns(UserWarning, match="6 of the adapter's 12 tensors.*q_proj.*attention"):
        assert_reads_as(reader_for(Files(str(tmp_path / "adapter"))), model)


def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(tmp_path):
    adapted(tmp_path)
    original = (tmp_path / "adapter/adapter_config.json").read_text()
    for changes, phrase in [
        *(({key: [1]}, key) for key in ("target_parameters", "layer_replication", "alora_invocation_tokens")),
        *(({key: {"a": 1}}, key) for key in ("use_qalora", "use_bdlora", "arrow_config", "a_future_option")),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"r": 5}, "does not fit"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"exclude_modules": ["up_proj"]}, "does not target"),
        ({"layers_to_transform": 1}, "does not target"),
    ]:
        with pytest.raises(CheckpointError, match=phrase):
            reader_for(change_config(tmp_path, **changes)).read("0")
        (tmp_path / "adapter/adapter_config.json").write_text(original)
    path = tmp_path / "adapter/adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for extra, phrase in [
        ("0.mlp.up_proj.lora_E", "lora_E"),
        ("0.mlp.wi.lora_A.weight", "wi"),
        ("3.mlp.a.b", "layer 3"),
    ]:
        save_file(tensors | {f"base_model.model.model.layers.{extra}": torch.ones(1)}, path)
        with pytest.raises(CheckpointError, match=phrase):
            reader_for(Files(str(path.parent))).read("0")


@pytest.mark.filterwarnings("ignore:.*no part of an FFN")
def test_an_adapted_model_is_served_under_its_own_fingerprint_and_offloads(tmp_path):
    model = adapted(tmp_path, settings={"num_hidden_layers": 1}, target_modules=["q_proj", *FFN])
    merged = open_source(str(tmp_path / "base"), adapter=str(tmp_path / "adapter")).export(tmp_path / "m", None, "fp32")
    plain = open_source(str(tmp_path / "base")).export(tmp_path / "plain", None, "fp32")
    assert (merged.source, merged.fingerprint != plain.fingerprint) == ("base with the adapter adapter", True)
    with hosted(tmp_path / "m", tmp_path / "plain") as server, Client(server.url) as client, torch.no_grad():
        local = model(**sample_inputs(model)).logits
        with pytest.raises(ModelChangedError):
            offload(model, client, "plain")
        with pytest.raises(ModelChangedError):
            load_offloaded(str(tmp_path / "base"), client, "m")
        offload(model, client, "m")
        assert row_error(model(**sample_inputs(model)).logits, local) < 1e-5

import json
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from ffnserve_models.readers.checkpoint import Checkpoint
from ffnserve_models.readers.families.table import FAMILIES, WRAPPERS
from ffnserve_models.readers.sources.files import Files
from tests.judges import (
    MIXTURES,
    SPREAD_MIXTURES,
    assert_matches,
    judged_layers,
    sample_inputs,
    small_model,
    text_model,
)

VARIANTS = [
    ("t5", {"feed_forward_proj": "gated-gelu"}),
    ("opt", {"do_layer_norm_before": False}),
    ("opt", {"layer_norm_elementwise_affine": False, "enable_bias": False}),
    ("dinov2", {"use_swiglu_ffn": True}),
    ("modernbert", {"mlp_bias": True, "norm_bias": True}),
    ("gemma", {"hidden_act": "gelu"}),
    ("bert", {"hidden_act": "relu", "layer_norm_eps": 0.1}),
    ("stablelm", {"use_parallel_residual": True}),
    ("falcon", {"parallel_attn": False, "bias": True}),
    ("falcon", {"new_decoder_architecture": True}),
    ("falcon", {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1}),
    ("gemma4_text", {"hidden_size_per_layer_input": 4}),
    *SPREAD_MIXTURES,
    *((name, settings | {"save_original_format": False}) for name, settings in SPREAD_MIXTURES),
    ("qwen3_vl_moe", {"save_original_format": False}),
    ("ernie4_5", {"use_bias": True}),
    ("nemotron", {"mlp_bias": True}),
    ("deepseek_v2", {"topk_method": "greedy", "norm_topk_prob": True}),
    ("deepseek_v3", {"n_group": 1, "topk_group": 1, "n_shared_experts": 0}),
    *((name, {"norm_topk_prob": False}) for name in ("qwen2_moe", "qwen3_moe", "olmoe")),
    # transformers can also save a model under the names that it has in memory, with a mixture's experts stacked.
    *((name, {"save_original_format": False}) for name in (*MIXTURES, "vit", "llava", "qwen2_5_vl")),
    ("dinov2", {"use_swiglu_ffn": True, "save_original_format": False}),
]
# A reader takes sizes, and which layers are mixtures, from the tensors.
SHAPES = {
    *("hidden_size", "d_model", "dim", "n_embd", "hidden_dim", "d_ff", "n_inner", "ffn_dim", "ffn_hidden_size"),
    *("encoder_ffn_dim", "decoder_ffn_dim", "intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"),
    *("shared_expert_intermediate_size", "mlp_ratio", "use_double_wide_mlp", "kv_sharing_modes"),
    *("block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"),
    *("first_k_dense_replace", "mlp_only_layers", "decoder_sparse_step", "moe_layers", "mlp_layer_types"),
    "shared_intermediate_size",
}
# These concern attention or training, or change only the order of the work.
ELSEWHERE = {
    *("num_attention_heads", "n_head", "n_heads", "encoder_attention_heads", "decoder_attention_heads", "is_decoder"),
    *(
        "add_cross_attention",
        "layer_types",
        "layers_block_type",
        "use_sliding_window",
        "multi_query",
        "chunk_size_feed_forward",
    ),
    *("drop_path_rate", "layerscale_value", "router_jitter_noise", "input_jitter_noise", "attribute_map"),
}
# And these change nothing that the block or the MLP computes in these families.
HARMLESS = {
    "gpt_neox": {"use_parallel_residual"},  # The same norm comes before the MLP.
    "bloom": {"slow_but_exact"},  # It is refused where pretraining_tp gives it an effect.
    "falcon": {"num_ln_in_parallel_attn"},  # It is read where new_decoder_architecture gives it an effect.
    "deepseek_v2": {"n_group", "topk_group"},  # They are read where topk_method gives them an effect.
    "phimoe": {"num_experts_per_tok"},  # Its router always takes two.
}


def saved(folder, model_type, settings):
    model = small_model(model_type, **settings)
    model.save_pretrained(folder, save_original_format=settings.get("save_original_format", True))
    return model


class Recording(dict):
    """A config.json that notes which keys are looked for."""

    def __init__(self, content, asked):
        super().__init__(
            {key: Recording(value, asked) if isinstance(value, dict) else value for key, value in content.items()}
        )
        self.asked = asked

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key, default=None):
        self.asked.add(key)
        return super().get(key, default)


def keys_read_by_transformers(model, monkeypatch):
    """What the layers and their FFNs' own modules ask of the config, as they are built and as they run."""
    ffn = {type(layer) for layer, *_ in judged_layers(model).values()}
    for layer, *parts in judged_layers(model).values():
        holders = [child for child in layer.children() if set(child.modules()) & set(parts)]
        ffn |= {type(module) for holder in holders for module in holder.modules()}
    asked, plain = set(), transformers.PreTrainedConfig.__getattribute__

    def noting(config, key):
        if type(sys._getframe(1).f_locals.get("self")) in ffn:
            asked.add(key)
        return plain(config, key)

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(transformers.PreTrainedConfig, "__getattribute__", noting)
        type(model)(model.config).eval()(**sample_inputs(model))
    return {key for key in asked if not key.startswith("_") and "drop" not in key}


@pytest.mark.filterwarnings("ignore:Initializing zero-element")  # transformers builds shared experts of no width.
@pytest.mark.parametrize(
    ("model_type", "settings"), [*((name, {}) for name in (*FAMILIES, *WRAPPERS)), *VARIANTS], ids=str
)
def test_both_parts_of_every_family_match_transformers(tmp_path, model_type, settings):
    model = saved(tmp_path, model_type, settings)
    assert_matches(Checkpoint(Files(str(tmp_path))), model)


@pytest.mark.parametrize(("model_type", "settings"), [*((name, {}) for name in FAMILIES), *SPREAD_MIXTURES], ids=str)
def test_every_key_that_transformers_reads_for_an_ffn_is_read_with_the_same_default(
    tmp_path, monkeypatch, model_type, settings
):
    model, asked, files = saved(tmp_path, model_type, settings), set(), Files(str(tmp_path))
    theirs, config = keys_read_by_transformers(model, monkeypatch), files.read_json("config.json")
    # A config.json may leave out whatever has its default value.
    default = type(model.config)().to_dict()
    config = {key: value for key, value in config.items() if key == "model_type" or value != default.get(key)}
    monkeypatch.setattr(files, "read_json", lambda _: Recording(config, asked))
    assert_matches(Checkpoint(files), model)
    assert theirs
    assert theirs - asked - SHAPES - ELSEWHERE - HARMLESS.get(model_type, set()) == set()


def rewritten(folder, model, **changes):
    """transformers is the judge of what the changed config means."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "changes"),
    [
        ("t5", {"feed_forward_proj": "gated-gelu"}, {"dense_act_fn": "gelu"}),
        ("t5", {"feed_forward_proj": "gated-silu"}, {"feed_forward_proj": "relu"}),
        ("clip", {}, {"text_config_dict": {"hidden_act": "gelu", "layer_norm_eps": 0.1}}),
        ("llama", {}, {"num_hidden_layers": 2}),
        ("gpt2", {}, {"num_hidden_layers": 2}),
        ("llama", {}, {"rms_norm_eps": 0.0}),
    ],
    ids=str,
)
def test_a_config_that_says_one_thing_twice_means_what_transformers_takes_it_to(
    tmp_path, model_type, settings, changes
):
    model = saved(tmp_path, model_type, settings)
    if "text_config_dict" in changes:
        sizes = model.config.text_config.to_diff_dict()
        changes = {"text_config_dict": sizes | changes["text_config_dict"]}
    model = rewritten(tmp_path, model, **changes)
    assert_matches(Checkpoint(Files(str(tmp_path))), model)


def test_a_wrapper_may_hold_another_family_or_keep_its_settings_at_the_top(tmp_path):
    inner = small_model("gemma2").config.to_dict()
    model = saved(tmp_path / "a", "llava", {"text_config": inner})
    assert_matches(Checkpoint(Files(str(tmp_path / "a"))), model)
    model = saved(tmp_path, "qwen2_5_vl", {})
    flat = model.config.text_config.to_dict() | {"model_type": "qwen2_5_vl", "text_config": None, "rms_norm_eps": 0.3}
    model = rewritten(tmp_path, model, **flat)
    assert text_model(model).config.rms_norm_eps == 0.3
    assert_matches(Checkpoint(Files(str(tmp_path))), model)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k25"])
def test_kimi_k2_is_deepseek_v3_alone_or_in_its_wrapper(tmp_path, model_type):
    model, path = saved(tmp_path, model_type, {}), tmp_path / "config.json"
    path.write_text(path.read_text().replace('"deepseek_v3"', '"kimi_k2"'))
    assert 'kimi_k2"' in path.read_text()
    assert_matches(Checkpoint(Files(str(tmp_path))), model)


@pytest.mark.parametrize("width", [12, 8])
def test_the_shapes_of_qwen3_vls_experts_tell_their_layout_unless_they_are_square(tmp_path, width):
    model = saved(tmp_path, "qwen3_vl_moe_text", {"moe_intermediate_size": width, "save_original_format": False})
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    state |= {name: tensor.mT.contiguous() for name, tensor in state.items() if ".experts." in name}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="square matrices") if 2 * width == model.config.hidden_size else nullcontext():
        assert_matches(Checkpoint(Files(str(tmp_path))), model)


@pytest.mark.parametrize("name", ["other.safetensors", "weights/other.safetensors", "other.safetensors.index.json"])
def test_the_config_may_name_its_file_of_weights(tmp_path, name):
    model = saved(tmp_path, "llama", {})
    for parameter in model.parameters():
        parameter.data *= 1.5
    model.save_pretrained(tmp_path / "weights", max_shard_size="2KB" if "index" in name else "1GB")
    for path in list((tmp_path / "weights").glob("model*")):
        path.rename(tmp_path / (path.name if path.name.startswith("model-") else name))
    loaded = rewritten(tmp_path, model, transformers_weights=name)
    assert np.array_equal(loaded.norm.weight.data, model.norm.weight.data)
    assert_matches(Checkpoint(Files(str(tmp_path))), loaded)

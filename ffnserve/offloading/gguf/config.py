"""A GGUF model's config for transformers, whose own reading of the metadata leaves out settings that change answers."""

from pathlib import Path
from typing import Any

import transformers

from ffnserve_models.readers.gguf.checkpoint import GgufCheckpoint

# Each architecture that can be offloaded, and the one as which transformers reads its tensors.
READ_AS = {
    **{name: name for name in ("llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "phi3")},
    **{name: name for name in ("gemma2", "gemma3", "gemma4", "gpt-oss", "minimax-m2", "lfm2", "nemotron")},
    **{name: name for name in ("stablelm", "starcoder2", "falcon", "bloom", "gpt2", "t5")},
    **dict.fromkeys(("granite", "granitemoe"), "llama"),
}
# These hold settings of the position embedding, and no weights.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# The file's key for each of these, in a config that has it.
_KEYS = {
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "logits_scaling": "logit_scale",
    "n_positions": "context_length",
    "n_inner": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_ROPE_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
# No file says so, but the 27B Gemmas, which have this many layers, do not scale queries by the size of a head.
_GEMMA_27B = (("gemma2", 46), ("gemma3", 62))


def config_of(checkpoint: GgufCheckpoint, path: Path) -> Any:
    """`path` is the file that transformers will read."""
    architecture, own, infos = checkpoint.architecture, checkpoint.settings, checkpoint.tensors.infos
    found, _ = transformers.PreTrainedConfig.get_config_dict(path.parent, gguf_file=path.name)
    # Without its FFNs, Mixtral is Llama.
    if checkpoint.config["model_type"] != "mixtral":
        found |= {key: value for key, value in checkpoint.config.items() if value is not None}
    default = transformers.AutoConfig.for_model(found["model_type"]).to_dict()
    found |= {ours: own[key] or None for ours, key in _KEYS.items() if ours in default and key in own}
    found |= {"vocab_size": infos["token_embd.weight"].shape[0], "pad_token_id": found.get("pad_token_id")}
    found |= dict.fromkeys(default.keys() & {"attention_bias", "qkv_bias"}, "blk.0.attn_q.bias" in infos)
    if not own.get("attention.causal", True):
        raise ValueError(f"{checkpoint.files.label} is not a causal model, which load_offloaded does not implement")
    if architecture == "t5":
        del found["is_gated_act"]  # It follows from feed_forward_proj.
    elif architecture == "falcon" and own["attention.head_count_kv"] > 1:
        raise ValueError("transformers cannot read the attention of a Falcon with several key heads from GGUF")
    elif architecture == "gemma4":
        found = {key: value for key, value in found.items() if key != "head_dim"} | _gemma4(checkpoint)
    elif architecture in ("gemma2", "gemma3"):
        is_27b = (architecture, own["block_count"]) in _GEMMA_27B
        found["query_pre_attn_scalar"] = (
            found["hidden_size"] // own["attention.head_count"] if is_27b else found["head_dim"]
        )
        if "attention.sliding_window" not in own:
            found["layer_types"] = ["full_attention"] * own["block_count"]
    config = transformers.AutoConfig.for_model(**found)
    if rope := getattr(config, "rope_parameters", None):
        if "sliding_attention" in rope and "rope.freq_base_swa" in own:
            rope["sliding_attention"]["rope_theta"] = own["rope.freq_base_swa"]
        rope.get("full_attention", rope).update(_rope(checkpoint))
    return config


def _rope(checkpoint: GgufCheckpoint) -> dict[str, Any]:
    own, tensors = checkpoint.settings, checkpoint.tensors
    rope = {"rope_theta": own["rope.freq_base"]} if "rope.freq_base" in own else {}
    for key in own:
        if (name := key.removeprefix("rope.scaling.")) not in (key, "finetuned"):
            if name not in _ROPE_SCALING:
                raise ValueError(f"{tensors.label} sets {key}, which load_offloaded does not implement")
            rope[_ROPE_SCALING[name]] = "default" if name == "type" and own[key] == "none" else own[key]
    if checkpoint.architecture in ("phi3", "stablelm", "nemotron", "minimax-m2") and "rope.dimension_count" in own:
        head = own.get("attention.key_length", own["embedding_length"] // own["attention.head_count"])
        rope["partial_rotary_factor"] = own["rope.dimension_count"] / head
    if "rope_factors_long.weight" in tensors:
        rope |= {f"{kind}_factor": tensors[f"rope_factors_{kind}.weight"].tolist() for kind in ("long", "short")}
        rope |= {"rope_type": "longrope", "factor": own["context_length"] / rope["original_max_position_embeddings"]}
    return rope


def _gemma4(checkpoint: GgufCheckpoint) -> dict[str, Any]:
    """Its layers of full attention have heads of their own size and number, and may use keys as values."""
    own, infos = checkpoint.settings, checkpoint.tensors.infos
    slides = list(map(bool, own["attention.sliding_window_pattern"]))
    heads, widths = (
        [value] * len(slides) if isinstance(value, int) else value.tolist()
        for value in (own["attention.head_count_kv"], own["feed_forward_length"])
    )
    full = slides.index(False)
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "head_dim": own["attention.key_length_swa"],
        "global_head_dim": own["attention.key_length"],
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in infos,
        "num_kv_shared_layers": own.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "vocab_size_per_layer_input": infos["token_embd.weight"].shape[0],
    }

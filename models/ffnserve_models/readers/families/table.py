"""Where each family of transformers checkpoints keeps its FFNs, and what they compute.

A family is chosen by the config's `model_type`, never by tensor names: bart and whisper, bert and vit, and llama
and olmo2 share names and compute different things. `in_gguf` adds the architecture under which llama.cpp stores it.
"""

from dataclasses import replace

from ..sources.files import CheckpointError
from . import dense_rows as rows
from . import mixture_rows as experts
from .dense_rows import GEMMA, GEMMA2, LLAMA, LLAMA_1E5, LLAMA_WITH_BIAS
from .family import Config, Family, Projections, Setting, Stack, setting

# transformers' names, and ours.
ACTIVATION_NAMES = {
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}

EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")

_AFTER_ATTENTION, _ROUTER = ("post_attention_norm",), "ffn_gate_inp.weight"


def _t5_form(tensors: Config) -> str:
    return "gated-gelu" if "ffn_gate.weight" in tensors else "relu"


FAMILIES = {
    "gpt2": rows.GPT2.in_gguf("gpt2"),
    "gptj": rows.GPTJ,
    "gpt_neo": rows.GPT_NEO,
    "gpt_neox": rows.GPT_NEOX,
    "gpt_bigcode": rows.GPT_BIGCODE,
    "starcoder2": rows.STARCODER2.in_gguf("starcoder2"),
    "bloom": rows.BLOOM.in_gguf("bloom"),
    "falcon": rows.FALCON.in_gguf("falcon", input_norms=("attn_norm",)),
    "phi": rows.PHI,
    "opt": rows.OPT,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet"), rows.BERT),
    "distilbert": rows.DISTILBERT,
    "modernbert": rows.MODERNBERT,
    "t5": rows.T5.in_gguf("t5", final_norm="dec.output_norm", fixed={"feed_forward_proj": _t5_form}),
    "bart": replace(rows.WHISPER, **rows.FINAL_NORM_LAST),
    "whisper": rows.WHISPER,
    "vit": rows.VIT,
    "dinov2": rows.DINOV2,
    "clip": rows.CLIP,
    "siglip": rows.SIGLIP,
    **{name: LLAMA_WITH_BIAS.in_gguf(name) for name in ("llama", "smollm3")},
    "seed_oss": LLAMA_WITH_BIAS,
    **dict.fromkeys(("mistral", "ministral", "qwen3_vl_text"), LLAMA),
    **{name: LLAMA.in_gguf(name) for name in ("qwen2", "qwen3")},
    **dict.fromkeys(("ministral3", "hunyuan_v1_dense", "qwen2_vl_text", "qwen2_5_vl_text"), LLAMA_1E5),
    "eurobert": replace(LLAMA_WITH_BIAS, eps=LLAMA_1E5.eps),
    "ernie4_5": replace(LLAMA_1E5, bias=Setting("use_bias", False)),
    "qwen3_5_text": replace(LLAMA, norm_offset=1.0).in_gguf("qwen35", input_norms=_AFTER_ATTENTION),
    "granite": rows.GRANITE.in_gguf("granite"),
    "minicpm3": rows.MINICPM3,
    "lfm2": rows.LFM2.in_gguf("lfm2", final_norm="token_embd_norm"),
    "phi3": rows.PHI3.in_gguf("phi3", is_fused=True),
    "glm": rows.GLM,
    "glm4": replace(rows.GLM, output_norm="post_mlp_layernorm", placement="sandwich"),
    "olmo": replace(LLAMA, norm="layer", affine=False, eps=Setting(None, 1e-5)),
    **dict.fromkeys(("olmo2", "olmo3", "exaone4"), rows.OLMO2),
    "stablelm": rows.STABLELM.in_gguf("stablelm", input_norms=("ffn_norm", "attn_norm")),
    **dict.fromkeys(("cohere", "cohere2"), rows.COHERE),
    "arcee": rows.ARCEE,
    "nemotron": replace(rows.ARCEE, norm="layer", norm_offset=1.0, eps=Setting("norm_eps", 1e-5)).in_gguf("nemotron"),
    "gemma": GEMMA.in_gguf("gemma"),
    "vaultgemma": replace(GEMMA2, output_norm=None, placement="pre"),
    "gemma2": GEMMA2.in_gguf("gemma2"),
    "gemma3_text": GEMMA2.in_gguf("gemma3"),
    "gemma4_text": rows.GEMMA4.in_gguf(
        "gemma4",
        keys={"hidden_size_per_layer_input": "embedding_length_per_layer_input"},
        fixed={"enable_moe_block": lambda tensors: _ROUTER in tensors},
    ),
    "mixtral": replace(LLAMA_1E5, mixture=experts.MIXTRAL).in_gguf("llama", sign=_ROUTER),
    "qwen2_moe": replace(LLAMA, mixture=experts.QWEN2_MOE).in_gguf("qwen2moe", fixed={"norm_topk_prob": False}),
    "qwen3_moe": replace(LLAMA, mixture=experts.QWEN3_MOE).in_gguf("qwen3moe", fixed={"norm_topk_prob": True}),
    "qwen3_next": replace(LLAMA, mixture=experts.QWEN3_NEXT, norm_offset=1.0).in_gguf(
        "qwen3next", input_norms=_AFTER_ATTENTION, fixed={"norm_topk_prob": True}
    ),
    "qwen3_5_moe_text": replace(LLAMA, mixture=experts.QWEN3_5_MOE, norm_offset=1.0).in_gguf(
        "qwen35moe", input_norms=_AFTER_ATTENTION
    ),
    "qwen3_vl_moe_text": replace(LLAMA, mixture=experts.QWEN3_VL_MOE).in_gguf("qwen3vlmoe"),
    "olmoe": replace(LLAMA_1E5, mixture=experts.QWEN3_MOE).in_gguf("olmoe", fixed={"norm_topk_prob": False}),
    "granitemoe": replace(rows.GRANITE, bias=False, mixture=experts.GRANITEMOE).in_gguf("granitemoe"),
    "granitemoehybrid": rows.GRANITE4.in_gguf("granitehybrid"),
    "deepseek_v2": replace(LLAMA_WITH_BIAS, mixture=experts.DEEPSEEK_V2).in_gguf(
        "deepseek2", fixed={"topk_method": "group_limited_greedy"}
    ),
    "deepseek_v3": replace(LLAMA, mixture=experts.deepseek_v3(groups=8, top_groups=4, scale=2.5)).in_gguf(
        "deepseek2", sign="exp_probs_b.bias"
    ),
    "glm4_moe": replace(LLAMA_1E5, mixture=experts.deepseek_v3(groups=1, top_groups=1, scale=1.0)).in_gguf(
        "glm4moe", input_norms=_AFTER_ATTENTION
    ),
    "deepseek_v32": replace(LLAMA, mixture=experts.deepseek_v3(groups=8, top_groups=4, scale=2.5)).in_gguf(
        "deepseek32"
    ),
    "glm4_moe_lite": replace(LLAMA_1E5, mixture=experts.deepseek_v3(groups=1, top_groups=1, scale=1.8, top_k=4)),
    "glm_moe_dsa": replace(LLAMA_1E5, mixture=experts.deepseek_v3(groups=1, top_groups=1, scale=2.5)).in_gguf(
        "glm-dsa"
    ),
    "minimax_m2": replace(LLAMA, mixture=experts.MINIMAX_M2).in_gguf("minimax-m2"),
    "gpt_oss": replace(LLAMA_1E5, mixture=experts.GPT_OSS, activation=Setting(None, "silu")).in_gguf(
        "gpt-oss", input_norms=_AFTER_ATTENTION
    ),
    "llama4_text": replace(
        LLAMA_1E5,
        projections=(Projections("feed_forward.up_proj", "feed_forward.down_proj", gate="feed_forward.gate_proj"),),
        mixture=experts.LLAMA4,
    ).in_gguf("llama4"),
    "phimoe": replace(LLAMA_1E5, mixture=experts.PHIMOE, norm="layer"),
}
# Each multimodal model, and the family of its text layers unless its text_config names another.
WRAPPERS = {
    **dict.fromkeys(("llava", "llava_next", "idefics3", "smolvlm"), "llama"),
    **dict.fromkeys(("mistral3", "idefics2"), "mistral"),
    **dict.fromkeys(("llava_onevision", "internvl"), "qwen2"),
    **{
        name: f"{name}_text" for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "llama4")
    },
    **{name: f"{name}_text" for name in ("qwen3_5_moe", "qwen3_vl_moe")},
    "kimi_k25": "deepseek_v3",
    "paligemma": "gemma",
    "aya_vision": "cohere2",
    "lfm2_vl": "lfm2",
}
# transformers has no class for these, and runs them as another family.
_RUN_AS = {"kimi_k2": "deepseek_v3"}
_OTHER_TOWERS = r".*(vision|visual|audio|connector|projector)"


def family_of(config: Config, label: str) -> Family:
    """The row for this config, with its variants settled."""
    model_type = outer = str(config.get("model_type"))
    if outer in WRAPPERS:
        # Older configs of Qwen's have the text model's settings at the top.
        config = config.get("text_config") or config
        inner = str(config.get("model_type", model_type))
        model_type = WRAPPERS.get(inner, inner)
    model_type = _RUN_AS.get(model_type, model_type)
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"{label} has model_type {config.get('model_type') or config.get('architecture')!r}; "
            f"supported are {', '.join([*FAMILIES, *_RUN_AS, *WRAPPERS])}, and timm's gMLP"
        )
    family = FAMILIES[model_type]
    for (condition, is_true), changes in family.variants.items():
        if bool(setting(config, condition)) == is_true:
            family = replace(family, **changes)
    for key in filter(config.get, family.refused):
        raise CheckpointError(f"{label} sets {key}, which changes what its FFNs compute and is not implemented")
    # Gemma 4 may give a number of experts while its switch for them is off.
    has_experts = any(config.get(key) for key in EXPERT_KEYS) and model_type != "gemma4_text"
    if has_experts and not family.mixture:
        raise CheckpointError(f"{label} is a mixture of experts, which no {model_type} model should be")
    if outer == "kimi_k25":  # transformers saves its layers under this name, and loads either.
        family = replace(family, stacks=(*family.stacks, Stack("blocks.{}")))
    if outer in WRAPPERS:
        stacks = tuple(stack._replace(configs=("text_config",)) for stack in family.stacks)
        family = replace(family, stacks=stacks, ignored=f"{family.ignored}|{_OTHER_TOWERS}")
    return family

"""Where each family of transformers checkpoints keeps its FFNs, and what they compute.

A family is chosen by the config's `model_type`, never by tensor names: bart and whisper, bert and vit, and llama
and olmo2 share names and compute different things.
"""

from dataclasses import replace
from typing import Any

from .family import Family, Mixture, Projections, Setting, Stack

# transformers' names, and ours.
ACTIVATION_NAMES = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}

GPT2 = Family(
    (Stack("h.{}"),),
    (Projections("mlp.c_fc", "mlp.c_proj"),),
    Setting("activation_function", "gelu_new"),
    Setting("layer_norm_epsilon", 1e-5),
    input_norm="ln_2",
    final_norm="ln_f",
    transposed=True,
)
BERT = Family(
    (Stack("encoder.layer.{}"),),
    (Projections("intermediate.dense", "output.dense"),),
    Setting("hidden_act", "gelu"),
    Setting("layer_norm_eps", 1e-12),
    output_norm="output.LayerNorm",
    placement="post",
)
LLAMA = Family(
    (Stack("layers.{}"),),
    (Projections("mlp.up_proj", "mlp.down_proj", gate="mlp.gate_proj"),),
    Setting("hidden_act", "silu"),
    Setting("rms_norm_eps", 1e-6),
    input_norm="post_attention_layernorm",
    final_norm="norm",
    norm="rms",
)
DISTILBERT = Family(
    (Stack("transformer.layer.{}"),),
    (Projections("ffn.lin1", "ffn.lin2"),),
    Setting("activation", "gelu"),
    Setting(None, 1e-12),
    output_norm="output_layer_norm",
    placement="post",
)
MODERNBERT = Family(
    (Stack("layers.{}"),),
    (Projections("mlp.Wi", "mlp.Wo", gate="mlp.Wi"),),
    Setting("hidden_activation", "gelu"),
    Setting("norm_eps", 1e-5),
    input_norm="mlp_norm",
    final_norm="final_norm",
)
T5 = Family(
    (Stack("encoder.block.{}.layer.1", "encoder"), Stack("decoder.block.{}.layer.2", "decoder")),
    (
        Projections("DenseReluDense.wi", "DenseReluDense.wo"),
        Projections("DenseReluDense.wi_1", "DenseReluDense.wo", gate="DenseReluDense.wi_0"),
    ),
    Setting("feed_forward_proj", "relu"),
    Setting("layer_norm_epsilon", 1e-6),
    input_norm="layer_norm",
    final_norm="decoder.final_layer_norm",
    norm="rms",
    activation_aliases={"gated-gelu": "gelu_new"} | {f"gated-{name}": name for name in ("relu", "silu", "gelu_new")},
)
WHISPER = Family(
    (Stack("encoder.layers.{}", "encoder"), Stack("decoder.layers.{}", "decoder")),
    (Projections("fc1", "fc2"),),
    Setting("activation_function", "gelu"),
    Setting(None, 1e-5),
    input_norm="final_layer_norm",
    final_norm="decoder.layer_norm",
)
_FINAL_NORM_LAST: dict[str, Any] = {"input_norm": None, "output_norm": "final_layer_norm", "placement": "post"}
OPT = replace(
    WHISPER,
    stacks=(Stack("decoder.layers.{}"),),
    activation=Setting("activation_function", "relu"),
    final_norm="decoder.final_layer_norm",
    variants={
        ("do_layer_norm_before", False): _FINAL_NORM_LAST,
        ("layer_norm_elementwise_affine", False): {"affine": False},
    },
)
DINOV2 = Family(
    (Stack("encoder.layer.{}"),),
    (Projections("mlp.fc1", "mlp.fc2"), Projections("mlp.weights_in", "mlp.weights_out", gate="mlp.weights_in")),
    Setting("hidden_act", "gelu"),
    Setting("layer_norm_eps", 1e-6),
    input_norm="norm2",
    layer_scale="layer_scale2.lambda1",
    variants={("use_swiglu_ffn", True): {"activation": Setting(None, "silu")}},
)
CLIP = Family(
    (
        Stack("text_model.encoder.layers.{}", "text", "text_config"),
        Stack("vision_model.encoder.layers.{}", "vision", "vision_config"),
    ),
    (Projections("mlp.fc1", "mlp.fc2"),),
    Setting("hidden_act", "quick_gelu"),
    Setting("layer_norm_eps", 1e-5),
    input_norm="layer_norm2",
)
GPT_NEOX = Family(
    (Stack("layers.{}"),),
    (Projections("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),),
    Setting("hidden_act", "gelu"),
    Setting("layer_norm_eps", 1e-5),
    input_norm="post_attention_layernorm",
    final_norm="final_layer_norm",
)
PHI3 = replace(
    LLAMA,
    projections=(Projections("mlp.gate_up_proj", "mlp.down_proj", gate="mlp.gate_up_proj"),),
    eps=Setting("rms_norm_eps", 1e-5),
)
OLMO2 = replace(LLAMA, eps=PHI3.eps, input_norm=None, output_norm="post_feedforward_layernorm", placement="out")
GEMMA = replace(
    LLAMA,
    activation=Setting("hidden_act", "gelu_pytorch_tanh"),
    activation_aliases={"gelu": "gelu_pytorch_tanh"},  # The published configs name the wrong one.
    norm_offset=1.0,
)
GEMMA2 = replace(
    LLAMA,
    activation=Setting("hidden_activation", "gelu_pytorch_tanh"),
    input_norm="pre_feedforward_layernorm",
    output_norm="post_feedforward_layernorm",
    placement="sandwich",
    norm_offset=1.0,
)

_APART = Projections("experts.{}.up_proj", "experts.{}.down_proj", gate="experts.{}.gate_proj")
_NUMBERED = Projections("experts.{}.w3", "experts.{}.w2", gate="experts.{}.w1")
_STACKED = Projections("experts.gate_up_proj", "experts.down_proj", gate="experts.gate_up_proj")
_TOP_K, _RENORMALISE = "num_experts_per_tok", "norm_topk_prob"
MIXTRAL = Mixture(("block_sparse_moe.gate", "mlp.gate"), (_NUMBERED, _STACKED), Setting(_TOP_K, 2))
MINIMAX_M2 = replace(
    MIXTRAL, top_k=Setting(_TOP_K, 8), routing={"scoring": "sigmoid"}, choice_bias="e_score_correction_bias"
)
PHIMOE = replace(
    MIXTRAL,
    routers=("block_sparse_moe.gate", "mlp.router"),
    top_k=Setting(None, 2),
    routing={"scoring": "sparse_mixer", "renormalise": False, "jitter": Setting("router_jitter_noise", 0.01)},
)
QWEN3_MOE = Mixture(
    ("mlp.gate",), (_APART, _STACKED), Setting(_TOP_K, 8), {"renormalise": Setting(_RENORMALISE, False)}
)
QWEN2_MOE = replace(QWEN3_MOE, top_k=Setting(_TOP_K, 4), shared="shared_expert", shared_gate="shared_expert_gate")
QWEN3_NEXT = replace(QWEN2_MOE, top_k=Setting(_TOP_K, 10), routing={"renormalise": Setting(_RENORMALISE, True)})
GRANITEMOE = Mixture(
    ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
    (Projections("input_linear", "output_linear", gate="input_linear"), _STACKED),
    Setting(_TOP_K, 2),
)
DEEPSEEK_V2 = replace(
    QWEN3_MOE,
    top_k=Setting(_TOP_K, None),
    # transformers does not renormalise here, whatever the config says.
    routing={"renormalise": False, "scale": Setting("routed_scaling_factor", 1.0)},
    method=Setting("topk_method", "greedy"),
    methods={
        "greedy": {},
        "group_limited_greedy": {"groups": Setting("n_group", None), "top_groups": Setting("topk_group", None)},
    },
    shared="shared_experts",
)


def _deepseek_v3(groups: int, top_groups: int, scale: float) -> Mixture:
    """The arguments are what holds if the config does not say."""
    routing = {
        "scoring": "sigmoid",
        "renormalise": Setting(_RENORMALISE, True),
        "groups": Setting("n_group", groups),
        "top_groups": Setting("topk_group", top_groups),
        "group_best": 2,
        "scale": Setting("routed_scaling_factor", scale),
    }
    return replace(QWEN3_MOE, routing=routing, choice_bias="gate.e_score_correction_bias", shared="shared_experts")


GPT_OSS = Mixture(
    ("mlp.router",),
    (_STACKED,),
    Setting(_TOP_K, 4),
    transposed=True,
    interleaved=True,
    clamp=(Setting("swiglu_alpha", 1.702), Setting("swiglu_limit", 7.0)),
    returns_pair=True,
)
_LLAMA_1E5 = replace(LLAMA, eps=PHI3.eps)
LLAMA4 = replace(
    _LLAMA_1E5,
    stacks=(Stack("layers.{}", config="text_config"),),
    projections=(Projections("feed_forward.up_proj", "feed_forward.down_proj", gate="feed_forward.gate_proj"),),
    mixture=Mixture(
        ("feed_forward.router",),
        (_STACKED,),
        Setting(_TOP_K, 1),
        {"scoring": "sigmoid", "renormalise": False, "weigh_inputs": True},
        shared="shared_expert",
        transposed=True,
        returns_pair=True,
    ),
)

FAMILIES = {
    "gpt2": GPT2,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet"), BERT),
    "distilbert": DISTILBERT,
    "modernbert": MODERNBERT,
    "t5": T5,
    "bart": replace(WHISPER, **_FINAL_NORM_LAST),
    "whisper": WHISPER,
    "opt": OPT,
    "vit": replace(BERT, input_norm="layernorm_after", output_norm=None, placement="pre"),
    "dinov2": DINOV2,
    "clip": CLIP,
    "gpt_neox": GPT_NEOX,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), LLAMA),
    "phi3": PHI3,
    "olmo2": OLMO2,
    "gemma": GEMMA,
    **dict.fromkeys(("gemma2", "gemma3_text"), GEMMA2),
    "gemma3": replace(GEMMA2, stacks=(Stack("layers.{}", config="text_config"),)),
    "mixtral": replace(_LLAMA_1E5, mixture=MIXTRAL),
    "qwen2_moe": replace(LLAMA, mixture=QWEN2_MOE),
    "qwen3_moe": replace(LLAMA, mixture=QWEN3_MOE),
    "qwen3_next": replace(LLAMA, mixture=QWEN3_NEXT, norm_offset=1.0),
    "olmoe": replace(_LLAMA_1E5, mixture=QWEN3_MOE),
    "granitemoe": replace(LLAMA, mixture=GRANITEMOE, residual_scale=Setting("residual_multiplier", 1.0)),
    "deepseek_v2": replace(LLAMA, mixture=DEEPSEEK_V2),
    "deepseek_v3": replace(LLAMA, mixture=_deepseek_v3(groups=8, top_groups=4, scale=2.5)),
    "glm4_moe": replace(_LLAMA_1E5, mixture=_deepseek_v3(groups=1, top_groups=1, scale=1.0)),
    "minimax_m2": replace(LLAMA, mixture=MINIMAX_M2),
    "gpt_oss": replace(_LLAMA_1E5, mixture=GPT_OSS, activation=Setting(None, "silu")),
    **dict.fromkeys(("llama4", "llama4_text"), LLAMA4),
    "phimoe": replace(_LLAMA_1E5, mixture=PHIMOE, norm="layer"),
}

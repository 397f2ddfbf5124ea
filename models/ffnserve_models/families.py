"""Where each family of transformers checkpoints keeps its FFNs, and what they compute.

A family is chosen by the config's `model_type`, never by tensor names: bart and whisper, bert and vit, and llama
and olmo2 share names and compute different things.
"""

from dataclasses import replace
from typing import Any

from . import mixture_rows
from .family import Family, Projections, Setting, Stack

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

_LLAMA_1E5 = replace(LLAMA, eps=PHI3.eps)
LLAMA4 = replace(
    _LLAMA_1E5,
    stacks=(Stack("layers.{}", config="text_config"),),
    projections=(Projections("feed_forward.up_proj", "feed_forward.down_proj", gate="feed_forward.gate_proj"),),
    mixture=mixture_rows.LLAMA4,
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
    "mixtral": replace(_LLAMA_1E5, mixture=mixture_rows.MIXTRAL),
    "qwen2_moe": replace(LLAMA, mixture=mixture_rows.QWEN2_MOE),
    "qwen3_moe": replace(LLAMA, mixture=mixture_rows.QWEN3_MOE),
    "qwen3_next": replace(LLAMA, mixture=mixture_rows.QWEN3_NEXT, norm_offset=1.0),
    "olmoe": replace(_LLAMA_1E5, mixture=mixture_rows.QWEN3_MOE),
    "granitemoe": replace(LLAMA, mixture=mixture_rows.GRANITEMOE, residual_scale=Setting("residual_multiplier", 1.0)),
    "deepseek_v2": replace(LLAMA, mixture=mixture_rows.DEEPSEEK_V2),
    "deepseek_v3": replace(LLAMA, mixture=mixture_rows.deepseek_v3(groups=8, top_groups=4, scale=2.5)),
    "glm4_moe": replace(_LLAMA_1E5, mixture=mixture_rows.deepseek_v3(groups=1, top_groups=1, scale=1.0)),
    "minimax_m2": replace(LLAMA, mixture=mixture_rows.MINIMAX_M2),
    "gpt_oss": replace(_LLAMA_1E5, mixture=mixture_rows.GPT_OSS, activation=Setting(None, "silu")),
    **dict.fromkeys(("llama4", "llama4_text"), LLAMA4),
    "phimoe": replace(_LLAMA_1E5, mixture=mixture_rows.PHIMOE, norm="layer"),
}

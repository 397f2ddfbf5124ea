"""Where transformers' dense models keep their FFNs, and what those compute. The family table uses these rows."""

from dataclasses import replace
from typing import Any

from . import mixture_rows
from .family import Config, Family, Projections, Setting, Stack


def _depth(key: str) -> Setting:
    """A family may have a key of its own for the number of layers. The usual key still wins over it."""
    return Setting("num_hidden_layers", Setting(key, None))


GPT2 = Family(
    (Stack("h.{}", depth=_depth("n_layer")),),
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
    bias=False,
    input_norm="post_attention_layernorm",
    final_norm="norm",
    norm="rms",
)
DISTILBERT = Family(
    (Stack("transformer.layer.{}", depth=_depth("n_layers")),),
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
    bias=Setting("mlp_bias", False),
    norm_bias=Setting("norm_bias", False),
    input_norm="mlp_norm",
    final_norm="final_norm",
)


def _t5_activation(config: Config) -> str:
    name = str(config.get("feed_forward_proj", "relu"))
    return "gelu_new" if name == "gated-gelu" else name.removeprefix("gated-")


_T5_IS_GATED = Setting("is_gated_act", lambda config: str(config.get("feed_forward_proj")).startswith("gated-"))
T5 = Family(
    (
        Stack("encoder.block.{}.layer.1", "encoder", depth=_depth("num_layers")),
        Stack("decoder.block.{}.layer.2", "decoder", depth=Setting("num_decoder_layers", Setting("num_layers", None))),
    ),
    (Projections("DenseReluDense.wi", "DenseReluDense.wo"),),
    Setting("dense_act_fn", _t5_activation),
    Setting("layer_norm_epsilon", 1e-6),
    bias=False,
    input_norm="layer_norm",
    final_norm="decoder.final_layer_norm",
    norm="rms",
    variants={
        (_T5_IS_GATED, True): {
            "projections": (Projections("DenseReluDense.wi_1", "DenseReluDense.wo", gate="DenseReluDense.wi_0"),)
        }
    },
)
WHISPER = Family(
    (
        Stack("encoder.layers.{}", "encoder", depth=_depth("encoder_layers")),
        Stack("decoder.layers.{}", "decoder", depth=Setting("decoder_layers", None)),
    ),
    (Projections("fc1", "fc2"),),
    Setting("activation_function", "gelu"),
    Setting(None, 1e-5),
    input_norm="final_layer_norm",
    final_norm="decoder.layer_norm",
)
FINAL_NORM_LAST: dict[str, Any] = {"input_norm": None, "output_norm": "final_layer_norm", "placement": "post"}
OPT = replace(
    WHISPER,
    stacks=(Stack("decoder.layers.{}"),),
    activation=Setting("activation_function", "relu"),
    bias=Setting("enable_bias", True),
    final_norm="decoder.final_layer_norm",
    variants={
        (Setting("do_layer_norm_before", True), False): FINAL_NORM_LAST,
        (Setting("layer_norm_elementwise_affine", True), False): {"affine": False},
    },
)
DINOV2 = Family(
    (Stack("encoder.layer.{}"),),
    (Projections("mlp.fc1", "mlp.fc2"),),
    Setting("hidden_act", "gelu"),
    Setting("layer_norm_eps", 1e-6),
    input_norm="norm2",
    layer_scale="layer_scale2.lambda1",
    variants={
        (Setting("use_swiglu_ffn", False), True): {
            "activation": Setting(None, "silu"),
            "projections": (
                Projections("mlp.weights_in", "mlp.weights_out", gate="mlp.weights_in"),
                *LLAMA.projections,
            ),
        }
    },
)
VIT = replace(
    BERT,
    stacks=(*BERT.stacks, *LLAMA.stacks),
    projections=BERT.projections + DINOV2.projections,
    input_norm="layernorm_after",
    output_norm=None,
    placement="pre",
)
CLIP = Family(
    (
        Stack("text_model.encoder.layers.{}", "text", ("text_config_dict", "text_config")),
        Stack("vision_model.encoder.layers.{}", "vision", ("vision_config_dict", "vision_config")),
    ),
    (Projections("mlp.fc1", "mlp.fc2"),),
    Setting("hidden_act", "quick_gelu"),
    Setting("layer_norm_eps", 1e-5),
    input_norm="layer_norm2",
)
SIGLIP = replace(
    CLIP,
    stacks=tuple(stack._replace(configs=stack.configs[1:]) for stack in CLIP.stacks),
    activation=Setting("hidden_act", "gelu_pytorch_tanh"),
    eps=Setting("layer_norm_eps", 1e-6),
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
GEMMA4 = replace(
    GEMMA2,
    norm_offset=0.0,
    output_scale="layer_scalar",
    variants={
        # A branch for each layer's own input then comes before that scale, so the block ends before both.
        (Setting("hidden_size_per_layer_input", 256), True): {"output_scale": None},
        # Each branch of the mixture has an input norm of its own, and the dense MLP is one of them.
        (Setting("enable_moe_block", False), True): {
            "projections": (),
            "mixture": mixture_rows.GEMMA4,
            "input_norm": None,
            "placement": "out",
        },
    },
)
LLAMA_1E5 = replace(LLAMA, eps=PHI3.eps)
LLAMA_WITH_BIAS = replace(LLAMA, bias=Setting("mlp_bias", False))
GRANITE = replace(LLAMA_WITH_BIAS, residual_scale=Setting("residual_multiplier", 1.0))
GRANITE4 = replace(
    GRANITE,
    projections=tuple(filter(None, [mixture_rows.GRANITE4.shared])),
    bias=False,
    variants={(Setting("num_local_experts", 8), True): {"projections": (), "mixture": mixture_rows.GRANITE4}},
)
MINICPM3 = replace(
    LLAMA_WITH_BIAS,
    eps=PHI3.eps,
    residual_scale=lambda config: config.get("scale_depth", 1.4) / config.get("num_hidden_layers", 62) ** 0.5,
)
GLM = replace(PHI3, eps=Setting("rms_norm_eps", 1.5625e-7))
LFM2 = replace(
    LLAMA,
    projections=(Projections("feed_forward.w3", "feed_forward.w2", gate="feed_forward.w1"),),
    activation=Setting(None, "silu"),
    eps=MODERNBERT.eps,
    input_norm="ffn_norm",
    final_norm="embedding_norm",
)
ARCEE = replace(
    LLAMA_WITH_BIAS,
    projections=(Projections("mlp.up_proj", "mlp.down_proj"),),
    activation=Setting("hidden_act", "relu2"),
    eps=PHI3.eps,
)
_BESIDE_ATTENTION: dict[str, Any] = {"input_norm": "input_layernorm"}
STABLELM = replace(
    LLAMA, norm="layer", eps=GPT_NEOX.eps, variants={(Setting("use_parallel_residual", False), True): _BESIDE_ATTENTION}
)
COHERE = replace(LLAMA, norm="layer", norm_bias=False, eps=GPT_NEOX.eps, **_BESIDE_ATTENTION)
PHI = replace(
    GPT_NEOX,
    projections=CLIP.projections,
    activation=Setting("hidden_act", "gelu_new"),
    final_norm="final_layernorm",
    **_BESIDE_ATTENTION,
)
GPTJ = replace(GPT2, projections=(Projections("mlp.fc_in", "mlp.fc_out"),), input_norm="ln_1", transposed=False)
GPT_BIGCODE = replace(GPT2, activation=Setting("activation_function", "gelu_pytorch_tanh"), transposed=False)
GPT_NEO = replace(GPT2, stacks=(Stack("h.{}", depth=_depth("num_layers")),), transposed=False)
STARCODER2 = replace(
    GPT_NEOX,
    projections=GPT2.projections,
    activation=SIGLIP.activation,
    eps=Setting("norm_epsilon", 1e-5),
    bias=Setting("use_bias", True),
    final_norm="norm",
)
BLOOM = replace(
    GPT_NEOX,
    stacks=GPT2.stacks,
    activation=Setting(None, "gelu_new"),
    eps=GPT2.eps,
    final_norm="ln_f",
    refused=("apply_residual_connection_post_layernorm",),
    # With its products cut into slices, transformers leaves the second bias out.
    variants={
        (lambda config: config.get("pretraining_tp", 1) > 1, True): {
            "refused": ("apply_residual_connection_post_layernorm", "slow_but_exact")
        }
    },
)


def _falcon_has_two_norms(config: Config) -> bool:
    return bool(config.get("new_decoder_architecture")) and config.get("num_ln_in_parallel_attn") in (None, 2)


FALCON = replace(
    GPT_NEOX,
    stacks=GPT2.stacks,
    activation=Setting("activation", "gelu"),
    eps=GPT2.eps,
    bias=Setting("bias", False),
    final_norm="ln_f",
    variants={
        (Setting("parallel_attn", True), True): _BESIDE_ATTENTION,
        (_falcon_has_two_norms, True): {"input_norm": "ln_mlp"},
    },
)

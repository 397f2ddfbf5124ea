"""Where each family of transformers checkpoints keeps its FFNs, and what they compute.

A family is chosen by the config's `model_type`, never by tensor names: bart and whisper, bert and vit, and llama
and olmo2 share names and compute different things.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Setting(NamedTuple):
    """A key of config.json (None if the family has no such key), and the value that holds without it."""

    key: str | None
    default: str | float | bool


class Stack(NamedTuple):
    path: str  # of one layer, below any task head's prefix; {} is its number
    name: str = ""  # before the number in our layer names
    config: str | None = None  # the part of config.json that describes it, where there is one


class Projections(NamedTuple):
    """Module names within a layer. If `up` and `gate` are the same, its first half is the gate."""

    up: str
    down: str
    gate: str | None = None


@dataclass(frozen=True)
class Family:
    stacks: tuple[Stack, ...]
    projections: tuple[Projections, ...]  # alternatives; a checkpoint holds one of them
    activation: Setting
    eps: Setting
    input_norm: str | None = None
    output_norm: str | None = None
    norm: str = "layer"
    placement: str = "pre"
    transposed: bool = False  # matrices are [in, out]
    norm_offset: float = 0.0  # added to the stored norm weights
    layer_scale: str | None = None
    activation_aliases: Mapping[str, str] = field(default_factory=dict)
    # Fields that change when a config key has a given value.
    variants: Mapping[tuple[str, object], Mapping[str, object]] = field(default_factory=dict)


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
    norm="rms",
)

FAMILIES = {
    "gpt2": GPT2,
    "bert": BERT,
    "llama": LLAMA,
}

"""How each family lays out its mixtures of experts, and routes tokens to them. The family table uses these."""

from dataclasses import replace

from .family import Mixture, Projections, Setting

_APART = Projections("experts.{}.up_proj", "experts.{}.down_proj", gate="experts.{}.gate_proj")
_NUMBERED = Projections("experts.{}.w3", "experts.{}.w2", gate="experts.{}.w1")
_STACKED = Projections("experts.gate_up_proj", "experts.down_proj", gate="experts.gate_up_proj")
_TOP_K, _RENORMALISE = "num_experts_per_tok", "norm_topk_prob"


def _mlp(path: str) -> Projections:
    return Projections(f"{path}.up_proj", f"{path}.down_proj", gate=f"{path}.gate_proj")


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
QWEN2_MOE = replace(QWEN3_MOE, top_k=Setting(_TOP_K, 4), shared=_mlp("shared_expert"), shared_gate="shared_expert_gate")
QWEN3_NEXT = replace(QWEN2_MOE, top_k=Setting(_TOP_K, 10), routing={"renormalise": Setting(_RENORMALISE, True)})
QWEN3_5_MOE = replace(QWEN2_MOE, top_k=Setting(_TOP_K, 8), routing={})
QWEN3_VL_MOE = replace(QWEN3_MOE, top_k=Setting(_TOP_K, 4), routing={}, transposed=None)
GRANITEMOE = Mixture(
    ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
    (Projections("input_linear", "output_linear", gate="input_linear"), _STACKED),
    Setting(_TOP_K, 2),
)
GRANITE4 = replace(
    GRANITEMOE,
    experts=tuple(Projections(*(f"block_sparse_moe.{name}" for name in layout)) for layout in GRANITEMOE.experts),
    shared=Projections("shared_mlp.input_linear", "shared_mlp.output_linear", gate="shared_mlp.input_linear"),
    has_module=False,
)
GEMMA4 = Mixture(
    ("router.proj",),
    (_STACKED,),
    Setting("top_k_experts", None),
    shared=_mlp("mlp"),
    has_module=False,
    norms={
        "router_input": "router.scale",
        "routed_input": "pre_feedforward_layernorm_2.weight",
        "routed_output": "post_feedforward_layernorm_2.weight",
        "shared_input": "pre_feedforward_layernorm.weight",
        "shared_output": "post_feedforward_layernorm_1.weight",
    },
    expert_scales="router.per_expert_scale",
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
    shared=_mlp("shared_experts"),
)


def deepseek_v3(groups: int, top_groups: int, scale: float, top_k: int = 8) -> Mixture:
    """The arguments are what holds if the config does not say."""
    routing = {
        "scoring": "sigmoid",
        "renormalise": Setting(_RENORMALISE, True),
        "groups": Setting("n_group", groups),
        "top_groups": Setting("topk_group", top_groups),
        "group_best": 2,
        "scale": Setting("routed_scaling_factor", scale),
    }
    return replace(
        QWEN3_MOE,
        top_k=Setting(_TOP_K, top_k),
        routing=routing,
        choice_bias="gate.e_score_correction_bias",
        shared=DEEPSEEK_V2.shared,
    )


GPT_OSS = Mixture(
    ("mlp.router",),
    (_STACKED,),
    Setting(_TOP_K, 4),
    transposed=True,
    bias=True,
    interleaved=True,
    clamp=(Setting("swiglu_alpha", 1.702), Setting("swiglu_limit", 7.0)),
    returns_pair=True,
)
LLAMA4 = Mixture(
    ("feed_forward.router",),
    (_STACKED, _APART),
    Setting(_TOP_K, 1),
    {"scoring": "sigmoid", "renormalise": False, "weigh_inputs": True},
    shared=QWEN2_MOE.shared,
    transposed=True,
    returns_pair=True,
)

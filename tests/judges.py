"""What transformers itself feeds to, and gets from, each FFN. The names here are those of its modules in memory."""

import copy
from collections import defaultdict

import torch
import transformers

from ffnserve import Client
from ffnserve_models.readers.choice import reader_for
from ffnserve_models.readers.families.table import WRAPPERS
from ffnserve_models.readers.gguf.files import open_files
from tests.support import computed, randomised, row_error

# model_type: (stacks, where the block starts, where the MLP starts, where the MLP ends); "" is the layer itself.
LLAMA = ({"": "layers"}, "post_attention_layernorm", "mlp", "mlp")
BERT = ({"": "encoder.layer"}, "intermediate", "intermediate", "output.dense")
GEMMA2 = ({"": "layers"}, "pre_feedforward_layernorm", "mlp", "mlp")
TWO_STACKS = {"encoder": "encoder.layers", "decoder": "decoder.layers"}
JUDGES = {
    "gpt2": ({"": "h"}, "ln_2", "mlp", "mlp"),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet"), BERT),
    "distilbert": ({"": "transformer.layer"}, "ffn", "ffn", "ffn"),
    "modernbert": ({"": "layers"}, "mlp_norm", "mlp", "mlp"),
    "t5": ({"encoder": "encoder.block", "decoder": "decoder.block"}, "layer_norm", "DenseReluDense", "DenseReluDense"),
    "bart": (TWO_STACKS, "fc1", "fc1", "fc2"),
    "whisper": (TWO_STACKS, "final_layer_norm", "fc1", "fc2"),
    "opt": ({"": "decoder.layers"}, "final_layer_norm", "fc1", "fc2"),
    "vit": ({"": "layers"}, "layernorm_after", "mlp", "mlp"),
    "dinov2": ({"": "encoder.layer"}, "norm2", "mlp", "mlp"),
    "clip": (
        {"text": "text_model.encoder.layers", "vision": "vision_model.encoder.layers"},
        "layer_norm2",
        "mlp",
        "mlp",
    ),
    **dict.fromkeys(("gpt_neox", "llama", "mistral", "qwen2", "qwen3", "phi3", "gemma"), LLAMA),
    "olmo2": ({"": "layers"}, "mlp", "mlp", "mlp"),
    **dict.fromkeys(("gemma2", "gemma3_text"), GEMMA2),
    **dict.fromkeys(("vaultgemma", "gemma4_text"), GEMMA2),
    **dict.fromkeys(("smollm3", "ministral", "ministral3", "seed_oss", "ernie4_5", "hunyuan_v1_dense"), LLAMA),
    **dict.fromkeys(("eurobert", "glm", "glm4", "granite", "minicpm3", "olmo", "stablelm", "starcoder2"), LLAMA),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_5_text", "nemotron", "arcee"), LLAMA),
    **dict.fromkeys(("olmo3", "exaone4"), ({"": "layers"}, "mlp", "mlp", "mlp")),
    **dict.fromkeys(("gpt_bigcode", "gpt_neo"), ({"": "h"}, "ln_2", "mlp", "mlp")),
    **dict.fromkeys(("cohere", "cohere2", "phi"), ({"": "layers"}, "input_layernorm", "mlp", "mlp")),
    "gptj": ({"": "h"}, "ln_1", "mlp", "mlp"),
    "falcon": ({"": "h"}, "input_layernorm", "mlp", "mlp"),
    "bloom": ({"": "h"}, "post_attention_layernorm", "mlp", "mlp.dense_4h_to_h"),
    "lfm2": ({"": "layers"}, "ffn_norm", "feed_forward", "feed_forward"),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "olmoe", "minimax_m2", "phimoe"), LLAMA),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe", "gpt_oss"), LLAMA),
    **dict.fromkeys(("deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "qwen3_5_moe_text", "qwen3_vl_moe_text"), LLAMA),
    "granitemoehybrid": (*LLAMA[:2], "shared_mlp", "shared_mlp"),
    "granitemoe": (*LLAMA[:2], "block_sparse_moe", "block_sparse_moe"),
    "llama4_text": (*LLAMA[:2], "feed_forward", "feed_forward"),
}
JUDGES["siglip"] = JUDGES["clip"]
# Each config takes those of these that it knows.
SIZES = (
    dict.fromkeys(("hidden_size", "word_embed_proj_dim"), 16)
    | dict.fromkeys(("intermediate_size", "hidden_dim", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 24)
    | dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), 3)
    | dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2)
    | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    | {"vocab_size": 50, "image_size": 32, "patch_size": 16, "max_source_positions": 8, "use_parallel_residual": False}
    | dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 16)
    | {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 20, "intermediate_size_mlp": 28}
    | {"depth": 1, "num_heads": 2, "embed_dim": 16, "out_hidden_size": 16, "projector_hidden_size": 16}
)
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
_GROUPS = {
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
_LINEAR_ATTENTION = {
    f"linear_{size}": 2 for size in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
}
_INDEXER = {"index_head_dim": 8, "index_n_heads": 2}
_LLAMA4 = {"num_experts_per_tok": 2, "interleave_moe_layer_step": 2, "head_dim": 8}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
# What else a small model of each family needs.
NEEDS = {
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _SECTIONS),
    "qwen3_5_text": {"full_attention_interval": 2} | _LINEAR_ATTENTION,
    **dict.fromkeys(("ministral", "hunyuan_v1_dense"), {"head_dim": 8}),  # noqa: RUF024
    "minicpm3": _LATENT,
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {"num_layers": 3, "attention_types": [[["global"], 3]]},
    "granite": {"residual_multiplier": 0.22},
    "granitemoehybrid": {"residual_multiplier": 0.22, "num_local_experts": 0, "shared_intermediate_size": 20}
    | {"layer_types": ["full_attention"] * 3, "mamba_n_heads": 2},
    "gemma4_text": {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 0},
}
# None of these is its family's default. Where a family can mix dense layers in, it does.
MIXTURES = {
    "mixtral": {"num_experts_per_tok": 3, "hidden_act": "gelu"},
    "qwen2_moe": {"num_experts_per_tok": 3, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_moe": {"num_experts_per_tok": 3, "norm_topk_prob": True, "decoder_sparse_step": 2},
    "qwen3_next": {"num_experts_per_tok": 3, "norm_topk_prob": False, "full_attention_interval": 2} | _LINEAR_ATTENTION,
    "olmoe": {"num_experts_per_tok": 3, "norm_topk_prob": True},
    "granitemoe": {"num_experts_per_tok": 3, "residual_multiplier": 0.22},
    "deepseek_v2": {"num_experts_per_tok": 3, "topk_method": "group_limited_greedy", "mlp_bias": True}
    | _GROUPS
    | _LATENT,
    "deepseek_v3": {"num_experts_per_tok": 3} | _GROUPS | _LATENT,
    "glm4_moe": {"num_experts_per_tok": 3, "norm_topk_prob": False} | _GROUPS,
    "deepseek_v32": {"num_experts_per_tok": 3} | _GROUPS | _LATENT | _INDEXER,
    "glm4_moe_lite": {"num_experts_per_tok": 3, "norm_topk_prob": False} | _GROUPS | _LATENT,
    "glm_moe_dsa": {"num_experts_per_tok": 3} | _GROUPS | _LATENT | _INDEXER,
    "qwen3_5_moe_text": {"num_experts_per_tok": 3} | NEEDS["qwen3_5_text"],
    "qwen3_vl_moe_text": {"num_experts_per_tok": 3, "decoder_sparse_step": 2},
    "minimax_m2": {"num_experts_per_tok": 3, "head_dim": 8},
    "gpt_oss": {"num_experts_per_tok": 3, "swiglu_limit": 0.9, "swiglu_alpha": 1.3},
    "llama4_text": _LLAMA4,
    "llama4": _LLAMA4,
    "phimoe": {"router_jitter_noise": 0.2},
}
# With these settings, a dense family has a mixture, which transformers spreads over several modules of the layer.
SPREAD_MIXTURES = [
    ("granitemoehybrid", {"num_local_experts": 16, "num_experts_per_tok": 3}),
    ("gemma4_text", {"enable_moe_block": True, "top_k_experts": 3}),
]


def small_config(model_type, **settings):
    def known(config):
        sizes = {key: value for key, value in SIZES.items() if hasattr(config, key)}
        return sizes | NEEDS.get(config.model_type, {}) | MIXTURES.get(config.model_type, {})

    default = transformers.AutoConfig.for_model(model_type)
    towers = {name: getattr(default, name, None) for name in ("text_config", "vision_config")}
    sizes = {name: known(tower) | {"model_type": tower.model_type} for name, tower in towers.items() if tower}
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy((sizes or known(default)) | settings))


def small_model(model_type, **settings):
    auto = transformers.AutoModelForImageTextToText if model_type in WRAPPERS else transformers.AutoModel
    return randomised(auto.from_config(small_config(model_type, **settings)))


def text_model(model):
    """The part of a model that holds its stacks."""
    if model.config.model_type not in WRAPPERS:
        return model.model if model.base_model is model and hasattr(model, "model") else model.base_model
    found = [module for module in model.modules() if getattr(module, "config", None) is model.config.text_config]
    return next(module for module in found if hasattr(module, "layers"))


def judged_layers(model):
    """{name: (layer, where its block starts, where its MLP starts, where its MLP ends)}"""
    inner = text_model(model)
    config, found = inner.config, {}
    stacks, block_start, mlp_start, mlp_end = JUDGES[config.model_type]
    if getattr(config, "do_layer_norm_before", None) is False:
        block_start = mlp_start
    elif config.model_type == "falcon" and (config.new_decoder_architecture or not config.parallel_attn):
        block_start = {None: "post_attention_layernorm", 1: block_start, 2: "ln_mlp"}[config.num_ln_in_parallel_attn]
    elif config.model_type == "stablelm" and config.use_parallel_residual:
        block_start = "input_layernorm"
    elif getattr(config, "enable_moe_block", False):
        mlp_start, mlp_end = "router", "post_feedforward_layernorm"
    for stack, path in stacks.items():
        for number, layer in enumerate(inner.get_submodule(path)):
            layer = layer.layer[-1] if config.model_type == "t5" else layer
            found[f"{stack}.{number}".lstrip(".")] = layer, *map(layer.get_submodule, (block_start, mlp_start, mlp_end))
    return found


def sample_inputs(model):
    config, tokens = model.config, torch.arange(2, 11)[None]
    side = getattr(getattr(config, "vision_config", config), "image_size", 0)
    inputs = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    if config.model_type in ("vit", "dinov2", "clip", "siglip"):
        inputs["pixel_values"] = torch.randn(1, 3, side, side)
    if config.model_type == "whisper":
        inputs["input_features"] = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif config.model_type not in ("vit", "dinov2"):
        inputs["input_ids"] = tokens
    return inputs


def observe(model, **inputs):
    """{(layer, part): (input, output)}, from one ordinary forward pass."""
    seen, hooks = defaultdict(lambda: [None, None]), []

    def watch(module, key, side, takes=None, adds=False):
        def record(_, arguments, output):
            value = (arguments, output)[side if takes is None else takes]
            value = value[0] if isinstance(value, tuple) else value
            value = value.detach().reshape(-1, value.shape[-1]).numpy().copy()
            seen[key][side] = seen[key][side] + value if adds else value

        hooks.append(module.register_forward_hook(record))

    for name, (layer, block_start, mlp_start, mlp_end) in judged_layers(model).items():
        watch(block_start, (name, "block"), 0)
        watch(layer, (name, "block"), 1)
        watch(mlp_start, (name, "mlp"), 0)
        # Gemma 4 sums its branches on the way into a norm, and Granite 4 adds its shared experts to the routed ones.
        has_two = model.config.model_type == "granitemoehybrid" and model.config.num_local_experts
        if has_two:
            watch(layer.block_sparse_moe, (name, "mlp"), 1)
        watch(mlp_end, (name, "mlp"), 1, takes=0 if getattr(layer, "enable_moe_block", False) else None, adds=has_two)
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return dict(seen)


def assert_matches(checkpoint, model):
    seen, layers = observe(model, **sample_inputs(model)), judged_layers(model)
    assert {(layer, part) for layer in checkpoint.layers for part in ("block", "mlp")} == set(seen)
    for (layer, part), (x, y) in seen.items():
        block, (theirs, norm, *_) = checkpoint.read(layer), layers[layer]
        is_beside_attention = any(norm is getattr(theirs, name, None) for name in ("input_layernorm", "ln_1", "ln_mlp"))
        if part == "block" and is_beside_attention:
            y = x + seen[layer, "mlp"][1]
        elif part == "block" and getattr(theirs, "hidden_size_per_layer_input", 0):
            y = x + computed(theirs.post_feedforward_layernorm, seen[layer, "mlp"][1])
        assert row_error(computed(block if part == "block" else block.mlp, x), y) < 1e-5
        # On inputs of ordinary size, a wrong epsilon hides below the tolerance.
        epsilons = {
            getattr(m, "eps", getattr(m, "variance_epsilon", 1e-5 if m is norm else None)) for m in theirs.modules()
        }
        assert {each.eps for each in (block.input_norm, block.output_norm) if each is not None} <= epsilons


class BlocksClient(Client):
    """Answers from the checkpoint's own blocks, so that every family is tried without an export for each."""

    def __init__(self, folder):
        self.checkpoint = reader_for(open_files(str(folder)))
        self.digests = {layer: self.checkpoint.weight_digests(layer) for layer in self.checkpoint.layers}

    def describe(self, name, layer):
        digests = self.checkpoint.tensors.digests
        return {
            "name": name,
            "fingerprint": "f",
            "tf32": False,
            "precision": "fp32",
            "source": "blocks",
            "measured_error": {"max": 0},
            "layers": [{"d_in": 16, "weight_digests": self.digests[layer]}],
            "source_digests": digests,
        }

    def transform(self, name, x, layer, part, **_):
        return self.checkpoint.read(layer).mlp(x)

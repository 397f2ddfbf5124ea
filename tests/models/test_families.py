import pytest

from ffnserve_models.checkpoint import Checkpoint
from ffnserve_models.families import FAMILIES
from ffnserve_models.files import Files
from tests.judges import MIXTURES, observe, sample_inputs, small_model
from tests.support import computed, row_error

VARIANTS = [
    ("t5", {"feed_forward_proj": "gated-gelu"}),
    ("opt", {"do_layer_norm_before": False}),
    ("opt", {"layer_norm_elementwise_affine": False, "enable_bias": False}),
    ("dinov2", {"use_swiglu_ffn": True}),
    ("modernbert", {"mlp_bias": True, "norm_bias": True}),
    ("gemma", {"hidden_act": "gelu"}),
    ("bert", {"hidden_act": "relu", "layer_norm_eps": 0.1}),
    ("deepseek_v2", {"topk_method": "greedy", "norm_topk_prob": True}),
    ("deepseek_v3", {"n_group": 1, "topk_group": 1, "n_shared_experts": 0}),
    *((name, {"norm_topk_prob": False}) for name in ("qwen2_moe", "qwen3_moe", "olmoe")),
    # transformers can also save a mixture as it holds it, with its experts stacked.
    *((name, {"save_original_format": False}) for name in MIXTURES),
]


@pytest.mark.filterwarnings("ignore:Initializing zero-element")  # transformers builds shared experts of no width.
@pytest.mark.parametrize(("model_type", "settings"), [*((name, {}) for name in FAMILIES), *VARIANTS], ids=str)
def test_both_parts_of_every_family_match_transformers(tmp_path, model_type, settings):
    model = small_model(model_type, **settings)
    model.save_pretrained(tmp_path, save_original_format=settings.get("save_original_format", True))
    checkpoint, seen = Checkpoint(Files(str(tmp_path))), observe(model, **sample_inputs(model))
    assert {(layer, part) for layer in checkpoint.layers for part in ("block", "mlp")} == set(seen)
    for (layer, part), (x, y) in seen.items():
        block = checkpoint.read(layer)
        assert row_error(computed(block if part == "block" else block.mlp, x), y) < 1e-5
        # On inputs of ordinary size, a wrong epsilon hides below the tolerance.
        theirs = {getattr(m, "eps", getattr(m, "variance_epsilon", None)) for m in model.modules()}
        assert {norm.eps for norm in (block.input_norm, block.output_norm) if norm is not None} <= theirs

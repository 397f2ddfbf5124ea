import json

import pytest
import safetensors.torch
import torch
import transformers

from ffnserve_models import Block, MixtureOfExperts, Routing
from ffnserve_models.readers.checkpoint import Checkpoint
from ffnserve_models.readers.sources.files import CheckpointError, Files
from tests.judges import small_config
from tests.mixtures import inside
from tests.support import computed, randomised, row_error, rows


def test_a_mixture_in_a_block_learns_with_its_router():
    block = Block(MixtureOfExperts(8, 16, 4, 2, d_shared=4, shared_gate=True), norm="rms")
    x, optimiser, losses = torch.randn(4, 32, 8), torch.optim.Adam(block.parameters(), 1e-2), []
    for _ in range(60):
        optimiser.zero_grad()
        losses.append((block(x) - x.abs()).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 4
    assert all(parameter.grad.abs().sum() > 0 for parameter in block.parameters())


@pytest.mark.parametrize("weigh_inputs", [False, True])
def test_computing_only_the_chosen_experts_gives_what_computing_all_would(weigh_inputs):
    mlp = randomised(MixtureOfExperts(8, 5, 6, 3, routing=Routing(weigh_inputs=weigh_inputs), bias=True, d_shared=3))
    assert row_error(computed(mlp, rows(30, 8)), inside(mlp, rows(30, 8))[1]) < 1e-5
    assert computed(mlp, rows(2, 0, 8)).shape == (2, 0, 8)


@pytest.mark.parametrize(
    ("top_k", "rule", "message"),
    [
        (9, {}, "top_k is 9"),
        (5, {"groups": 2}, "4 experts to choose from"),
        (1, {"groups": 3}, "3 equal groups"),
        (1, {"scoring": "hash"}, "scoring"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused(top_k, rule, message):
    with pytest.raises(ValueError, match=message):
        MixtureOfExperts(8, 8, 8, top_k, routing=Routing(**rule))


def test_the_margin_is_the_gap_to_the_first_expert_left_out():
    router = MixtureOfExperts(8, 8, 4, 2).router
    assert router.margin(torch.tensor([[4.0, 1, 3, -8], [2, 2, 2, 0]])).tolist() == [0.25, 0]


@pytest.mark.parametrize(
    ("dropped", "settings", "message"),
    [
        ("layers.1.mlp.experts.9.down_proj.weight", {}, r"no tensor .*experts\.9\.down_proj"),
        ("layers.1.mlp.shared_experts.up_proj.weight", {}, r"no tensor .*shared_experts\.up_proj"),
        (None, {"n_routed_experts": 8}, "routes to 16 experts"),
        (None, {"topk_method": "noaux_tc"}, "topk_method is 'noaux_tc'"),
        (None, {"n_group": 5}, "5 equal groups"),
    ],
)
def test_a_checkpoint_that_does_not_make_a_mixture_says_why(tmp_path, dropped, settings, message):
    transformers.AutoModel.from_config(small_config("deepseek_v2")).save_pretrained(tmp_path)
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    safetensors.torch.save_file(
        {key: tensors[key] for key in tensors if key != dropped}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | settings))
    with pytest.raises(CheckpointError, match=message):
        list(Checkpoint(Files(str(tmp_path))).read("1").mlp.experts)

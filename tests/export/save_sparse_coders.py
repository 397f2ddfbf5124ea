"""Run in an environment with sae-lens and eai-sparsify: saves small coders, each with the library's own answers."""

import sys
from pathlib import Path

import numpy as np
import sae_lens
import sparsify
import torch
from sae_lens.saes.sae import SAEMetadata

TRANSCODER = {"d_out": 5, "apply_b_dec_to_input": False}
SAE_LENS = {
    "standard": {"architecture": "standard", "apply_b_dec_to_input": False},
    "layer-norm": {"architecture": "standard", "normalize_activations": "layer_norm"},
    "rescaled": {"architecture": "jumprelu", "normalize_activations": "constant_norm_rescale"},
    "top-k": {"architecture": "topk", "k": 4, "rescale_acts_by_decoder_norm": True},
    "transcoder": {"architecture": "transcoder", "normalize_activations": "layer_norm", **TRANSCODER},
    "skip": {"architecture": "jumprelu_skip_transcoder", **TRANSCODER},
}
SPARSIFY = {
    "layers.0": {},
    "layers.1.mlp": {"activation": "groupmax", "transcode": True, "skip_connection": True},
}

torch.manual_seed(0)
torch.set_grad_enabled(False)
out, x = Path(sys.argv[1]), torch.randn(9, 8) * 3 + 1


def randomised(module):
    for parameter in module.parameters():
        parameter.normal_(std=0.5)
    return module


for name, settings in SAE_LENS.items():
    coder = randomised(sae_lens.SAE.from_dict({"d_in": 8, "d_sae": 24, **settings}))
    coder.cfg.metadata = SAEMetadata(
        hook_name="blocks.3.hook_resid_pre", model_from_pretrained_kwargs={"center_writing_weights": True}
    )
    coder.save_model(out / name)
    np.savez(out / name / "answers", x=x, y=coder(x), features=coder.encode(x))
for name, settings in SPARSIFY.items():
    coder = randomised(sparsify.SparseCoder(8, sparsify.SparseCoderConfig(expansion_factor=3, k=4, **settings)))
    coder.save_to_disk(out / name)
    result = coder(x)
    features = torch.zeros(9, 24).scatter(1, result.latent_indices, result.latent_acts)
    np.savez(out / name / "answers", x=x, y=result.sae_out, features=features)

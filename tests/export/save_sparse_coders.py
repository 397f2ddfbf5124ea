"""Run in an environment with sae-lens and eai-sparsify: saves small coders, each with the library's own answers."""

import json
import sys
from pathlib import Path

import numpy as np
import sae_lens
import sparsify
import torch
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import save_file

TRANSCODER = {"d_out": 5, "apply_b_dec_to_input": False}
SAE_LENS = {
    "standard": {"architecture": "standard", "apply_b_dec_to_input": False},
    "layer-norm": {"architecture": "standard", "normalize_activations": "layer_norm"},
    "rescaled": {"architecture": "jumprelu", "normalize_activations": "constant_norm_rescale"},
    "top-k": {"architecture": "topk", "k": 4, "rescale_acts_by_decoder_norm": True},
    "transcoder": {"architecture": "transcoder", "normalize_activations": "layer_norm", **TRANSCODER},
    "skip": {"architecture": "jumprelu_skip_transcoder", **TRANSCODER},
    "gated": {"architecture": "gated"},
}
GEMMA_SCOPE = {
    "scope": ("gemma-scope-2b-pt-res", "layer_3/width_16k", loaders.gemma_2_sae_huggingface_loader),
    "scope-transcoder": (
        "gemma-scope-2b-pt-transcoders",
        "layer_3/width_16k",
        loaders.gemma_2_transcoder_huggingface_loader,
    ),
    "scope-2-transcoder": (
        "gemma-scope-2-1b-pt",
        "transcoder/layer_3_width_16k_affine",
        loaders.gemma_3_sae_huggingface_loader,
    ),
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
# Gemma Scope's files are made here as they are published, and SAELens's own loaders then read them from the disk.
for name, (repository, subfolder, loader) in GEMMA_SCOPE.items():
    (folder := out / name).mkdir(parents=True, exist_ok=True)
    shapes = {"W_enc": (8, 24), "W_dec": (24, 8), "b_enc": (24,), "b_dec": (8,), "threshold": (24,)}
    tensors = {key: torch.randn(shape) / 2 + (key == "threshold") for key, shape in shapes.items()}
    if loader is loaders.gemma_3_sae_huggingface_loader:
        tensors = {key.lower(): tensor for key, tensor in tensors.items()} | {
            "affine_skip_connection": torch.randn(8, 8)
        }
        save_file(tensors, folder / "params.safetensors")
        config = {"architecture": "jump_relu", "model_name": "gemma-3-1b-pt", "affine_connection": True}
        (folder / "config.json").write_text(
            json.dumps(config | {"hf_hook_point_in": "model.layers.3.pre_feedforward_layernorm.output"})
        )
    else:
        np.savez(folder / "params", **tensors)
    loaders.hf_hub_download = lambda repo_id, filename, folder=folder, **_: str(folder / Path(filename).name)
    loaders.get_safetensors_tensor_shapes = lambda *_: {"w_enc": [8, 24], "w_dec": [24, 8]}
    sizes = {"d_in": 8, "d_sae": 24} | ({"d_out": 8} if "transcoder" in name else {})
    config, state, _ = loader(repository, subfolder, cfg_overrides=sizes)
    coder = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(config))
    coder.load_state_dict(state)
    np.savez(folder / "answers", x=x, y=coder(x), features=coder.encode(x))
for name, settings in SPARSIFY.items():
    coder = randomised(sparsify.SparseCoder(8, sparsify.SparseCoderConfig(expansion_factor=3, k=4, **settings)))
    coder.save_to_disk(out / name)
    result = coder(x)
    features = torch.zeros(9, 24).scatter(1, result.latent_indices, result.latent_acts)
    np.savez(out / name / "answers", x=x, y=result.sae_out, features=features)

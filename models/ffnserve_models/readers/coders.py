"""Reads the folders of SAELens, sparsify and Gemma Scope. A setting that we do not implement is refused."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.feed_forward import check_choice
from ..blocks.sparse import NORMALISATIONS, SparseCoder, SparseMLP
from .filling import filled
from .sources.files import CheckpointError, Files
from .sources.tensors import Tensors

_ARCHITECTURES = (
    *("standard", "topk", "jumprelu", "gated"),
    *("transcoder", "skip_transcoder", "jumprelu_transcoder", "jumprelu_skip_transcoder"),
)
# Such a coder was trained on scaled inputs. Once SAELens has folded the scale into the weights, it writes "none".
_UNFOLDED = (True, "expected_average_only_in")
# SAELens's list of published coders overrides the cfg.json of these.
_CORRECTIONS = {"Mistral-7B-Residual-Stream-SAEs": {"normalize_activations": "constant_norm_rescale"}}
_SPARSIFY_SETTINGS = {
    *("activation", "expansion_factor", "normalize_decoder", "num_latents"),
    *("k", "multi_topk", "skip_connection", "transcode", "d_in", "signed"),
}
_GEMMA_SCOPE_HOOKS = {
    "res": "hook_resid_post",
    "mlp": "hook_mlp_out",
    "att": "attn.hook_z",
    "transcoders": "ln2.hook_normalized",
}


class SaeLens:
    def __init__(self, files: Files, config: dict[str, Any], input_scale: float | None = None) -> None:
        config = config | next((fields for name, fields in _CORRECTIONS.items() if name in files.location), {})
        self.layers, self._label, self._input_scale = ["0"], files.label, input_scale
        # The fingerprint covers the config, and must tell two scales apart.
        self.config = config if input_scale is None else config | {"input_scale": float(input_scale)}
        # Before version 6 there was no metadata, and the activation was a setting of its own.
        activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
        self._architecture = "topk" if activation == "topk" else config.get("architecture", "standard")
        self._keep: Any = (config.get("activation_fn_kwargs") or config).get("k") if self._architecture == "topk" else 0
        normalisation = config.get("normalize_activations")
        self._normalisation = "none" if normalisation in (None, False, *_UNFOLDED) else normalisation
        _check_input_scale(input_scale, normalisation, files.label)
        check_choice("activation_fn", activation, ("relu", "topk"))
        check_choice("architecture", self._architecture, _ARCHITECTURES)
        check_choice("normalize_activations", self._normalisation, NORMALISATIONS)
        check_choice("reshape_activations", config.get("reshape_activations", "none"), ("none", "hook_z"))
        check_choice("finetuning_scaling_factor", config.get("finetuning_scaling_factor", False), (False,))
        if not isinstance(self._keep, int):
            raise CheckpointError(f"cfg.json of {files.label} is for top-k, but gives no k")
        self.tensors = Tensors(files, ("sae_weights.safetensors",))
        metadata = config.get("metadata") or config
        loading = metadata.get("model_from_pretrained_kwargs") or {}
        self.notes: dict[str, Any] = {
            "hook_point": metadata.get("hook_name") or metadata.get("hook_point"),
            "centred_inputs": loading.get("center_writing_weights", False if "metadata" in config else None),
            "transcoder": "transcoder" in self._architecture,
        }

    def read(self, layer: str) -> nn.Module:
        tensors, is_transcoder = self.tensors, "transcoder" in self._architecture
        is_gated = self._architecture == "gated"
        up, up_bias, down = tensors["W_enc"].T, tensors["b_mag" if is_gated else "b_enc"], tensors["W_dec"].T
        if is_gated:
            up = up * tensors["r_mag"].exp()[:, None]
        if self.config.get("rescale_acts_by_decoder_norm"):
            norms = down.norm(dim=0)
            up, up_bias, down = up * norms[:, None], up_bias * norms, down / norms
        if "scaling_factor" in tensors and not (tensors["scaling_factor"] == 1).all():
            raise CheckpointError(f"{self._label} has a fine-tuned scaling_factor, which is not implemented")
        down_bias = tensors["b_dec"]
        if scale := self._input_scale:  # The answer is sae(scale * x) / scale. In a skip, the two cancel.
            up, down, down_bias = up * scale, down / scale, down_bias / scale
        state = _projections(up, up_bias, down, down_bias)
        if not is_transcoder and self.config.get("apply_b_dec_to_input", True):
            state["centre"] = down_bias.clone()
        if "jumprelu" in self._architecture:
            state["mlp.threshold"] = tensors["threshold"]
        elif is_gated:
            # The gate and the magnitude share a direction, so the gate opens where the magnitude passes a threshold.
            state["mlp.threshold"] = up_bias - tensors["r_mag"].exp() * tensors["b_gate"]
        if "skip" in self._architecture:
            state["skip_proj.weight"] = tensors["W_skip"]
        return _coder(state, tensors, self._keep, 1, self._normalisation, undo=not is_transcoder)


class Sparsify:
    def __init__(self, files: Files, config: dict[str, Any]) -> None:
        self.config, self.layers = config, ["0"]
        for name in config.keys() - _SPARSIFY_SETTINGS:
            raise CheckpointError(f"cfg.json of {files.label} has the setting {name!r}, which is not implemented")
        check_choice("activation", config.get("activation", "topk"), ("topk", "groupmax"))
        check_choice("signed", config.get("signed", False), (False,))
        self.tensors = Tensors(files, ("sae.safetensors",))
        self.notes: dict[str, Any] = {
            "hook_point": files.folder_name,
            "centred_inputs": False,
            "transcoder": bool(config.get("transcode")),
        }

    def read(self, layer: str) -> nn.Module:
        tensors, k = self.tensors, self.config.get("k", 32)
        state = _projections(tensors["encoder.weight"], tensors["encoder.bias"], tensors["W_dec"].T, tensors["b_dec"])
        if not self.config.get("transcode"):
            state["centre"] = tensors["b_dec"]
        if self.config.get("skip_connection"):
            state["skip_proj.weight"] = tensors["W_skip"]
        keep, groups = (1, k) if self.config.get("activation") == "groupmax" else (k, 1)
        return _coder(state, tensors, keep, groups, "none", undo=False)


class GemmaScope:
    """JumpReLU coders that take their input as it is. The first release has no config, only telling names."""

    def __init__(self, files: Files, config: dict[str, Any]) -> None:
        self.config, self.layers = config, ["0"]
        check_choice("architecture", config.get("architecture", "jump_relu"), ("jump_relu",))
        self.tensors = Tensors(files, ("params.safetensors", "params.npz"))
        hook_point = config.get("hf_hook_point_in") or _hook_from_names(files.location)
        # Its transcoders read the norm before an MLP, and write the MLP's output.
        reads_a_norm = any(name in (hook_point or "") for name in (".ln2.", "pre_feedforward_layernorm"))
        writes_elsewhere = reads_a_norm or config.get("hf_hook_point_out") not in (None, hook_point)
        self.notes: dict[str, Any] = {"hook_point": hook_point, "centred_inputs": False, "transcoder": writes_elsewhere}

    def read(self, layer: str) -> nn.Module:
        tensors = self.tensors
        up, down = (tensors[name if name in tensors else name.lower()] for name in ("W_enc", "W_dec"))
        if down.ndim != 2:
            raise CheckpointError(f"{tensors.label} writes to several layers at once, which is not implemented")
        state = _projections(up.T, tensors["b_enc"], down.T, tensors["b_dec"]) | {"mlp.threshold": tensors["threshold"]}
        if self.config.get("affine_connection", "affine_skip_connection" in tensors):
            state["skip_proj.weight"] = tensors["affine_skip_connection"].T
        return _coder(state, tensors, 0, 1, "none", undo=False)


def _check_input_scale(scale: float | None, normalisation: object, label: str) -> None:
    setting = f"{label} has normalize_activations {normalisation!r}"
    if scale is None:
        if normalisation in _UNFOLDED:
            raise CheckpointError(
                f"{setting}, so it takes its inputs times a factor that is not in its files; export it with "
                "--input-scale F, where F is its norm_scaling_factor in SAELens's pretrained_saes.yaml, "
                "or 1 if the weights already include it"
            )
    elif normalisation not in _UNFOLDED:
        raise CheckpointError(f"{setting}, so it has no scale left to apply; leave out --input-scale")
    elif not 0 < scale < math.inf:
        raise CheckpointError(f"--input-scale is {scale}; it must be a finite number above 0")


def _hook_from_names(location: str) -> str | None:
    """As in gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71."""
    match = re.search(rf"gemma-scope-[^/]*-({'|'.join(_GEMMA_SCOPE_HOOKS)})\b.*/layer_(\d+)/", f"{location}/")
    return match and f"blocks.{match[2]}.{_GEMMA_SCOPE_HOOKS[match[1]]}"


def _projections(up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> dict[str, Tensor]:
    tensors = {"up_proj.weight": up, "up_proj.bias": up_bias, "down_proj.weight": down, "down_proj.bias": down_bias}
    return {f"mlp.{name}": tensor.contiguous() for name, tensor in tensors.items()}


def _coder(
    state: dict[str, Tensor], tensors: Tensors, keep: int, groups: int, normalisation: str, undo: bool
) -> nn.Module:
    tensors.refuse_unused(tensors.locations)
    (d_sae, d_in), d_out = state["mlp.up_proj.weight"].shape, len(state["mlp.down_proj.weight"])
    with torch.device("meta"):
        mlp = SparseMLP(d_in, d_sae, d_out, "mlp.threshold" in state, keep, groups)
        coder = SparseCoder(mlp, normalisation, undo, "centre" in state, "skip_proj.weight" in state)
    return filled(coder, state, tensors.label)

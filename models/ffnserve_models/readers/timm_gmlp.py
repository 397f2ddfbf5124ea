"""Builds one block at a time from a gMLP checkpoint of timm's."""

from typing import Any

import torch
from torch import nn

from ..blocks.gmlp import GMLP
from .filling import filled
from .sources.files import CheckpointError, Files
from .sources.tensors import Tensors

# Our modules, and timm's.
_NAMES = {
    "norm": "norm",
    "mlp.up_proj": "mlp_channels.fc1",
    "mlp.unit.norm": "mlp_channels.gate.norm",
    "mlp.unit": "mlp_channels.gate.proj",
    "mlp.down_proj": "mlp_channels.fc2",
}


class TimmGMLP:
    def __init__(self, files: Files) -> None:
        self.files, self.config, self.tensors = files, files.read_json("config.json"), Tensors(files)
        self.notes: dict[str, Any] = {}
        depth = sum(name.endswith(".mlp_channels.gate.proj.weight") for name in self.tensors.locations)
        if not depth:
            raise CheckpointError(f"{files.label} has none of the tensors of a gMLP")
        self.layers = [str(number) for number in range(depth)]

    def read(self, layer: str) -> nn.Module:
        state = {
            f"blocks.0.{ours}.{kind}": self.tensors[f"blocks.{layer}.{theirs}.{kind}"]
            for ours, theirs in _NAMES.items()
            for kind in ("weight", "bias")
        }
        self.tensors.refuse_unused(name for name in self.tensors.locations if name.startswith(f"blocks.{layer}."))
        (d_ff, d_model), seq_len = state["blocks.0.mlp.up_proj.weight"].shape, len(state["blocks.0.mlp.unit.bias"])
        with torch.device("meta"):
            module = GMLP(d_model, d_ff, seq_len, fixed_length=True)
            module.blocks[0].norm = nn.LayerNorm(d_model, eps=1e-6)  # The gate's norm has the default.
        return filled(module, state, f"layer {layer} of {self.files.label}")

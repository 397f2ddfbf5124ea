"""Builds one block at a time from a gMLP checkpoint of timm's."""

from typing import Any, Literal

import torch
from torch import nn

from ..blocks.gmlp import GMLP, PooledHead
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
_POOLING: dict[str, Literal["mean", "max"]] = {"avg": "mean", "max": "max"}
_EPS = 1e-6


class TimmGMLP:
    def __init__(self, files: Files) -> None:
        self.files, self.config, self.tensors = files, files.read_json("config.json"), Tensors(files)
        self.notes: dict[str, Any] = {}
        self._output = ""
        depth = sum(name.endswith(".mlp_channels.gate.proj.weight") for name in self.tensors.locations)
        if not depth:
            raise CheckpointError(f"{files.label} has none of the tensors of a gMLP")
        self.layers = [str(number) for number in range(depth)]

    def add_head(self, output: str) -> None:
        """Its last norm and its pooling become one more layer, and with `logits`, so does its classifier."""
        outputs = ["logits", "pre_logits"] if "head.weight" in self.tensors.locations else ["pre_logits"]
        if output not in outputs:
            raise CheckpointError(f"{self.files.label} has no output {output!r}; it has {' and '.join(outputs)}")
        self.config = self.config | {"ffnserve_output": output}  # The fingerprint follows this.
        self.layers.append(str(len(self.layers)))
        self._output = output

    def read(self, layer: str) -> nn.Module:
        return self._head() if self._output and layer == self.layers[-1] else self._block(layer)

    def _head(self) -> nn.Module:
        pooling = self.config.get("global_pool", self.config.get("model_args", {}).get("global_pool", "avg"))
        if pooling not in _POOLING:
            raise CheckpointError(f"{self.files.label} has global_pool {pooling!r}; ffnserve knows avg and max")
        names = ["norm", "head"] if self._output == "logits" else ["norm"]
        state = {f"{name}.{kind}": self.tensors[f"{name}.{kind}"] for name in names for kind in ("weight", "bias")}
        seq_len, classes = len(self.tensors["blocks.0.mlp_channels.gate.proj.bias"]), len(state.get("head.bias", ()))
        with torch.device("meta"):
            module = PooledHead(len(state["norm.weight"]), seq_len, _POOLING[pooling], classes, _EPS)
        return filled(module, state, f"the head of {self.files.label}")

    def _block(self, layer: str) -> nn.Module:
        state = {
            f"blocks.0.{ours}.{kind}": self.tensors[f"blocks.{layer}.{theirs}.{kind}"]
            for ours, theirs in _NAMES.items()
            for kind in ("weight", "bias")
        }
        self.tensors.refuse_unused(name for name in self.tensors.locations if name.startswith(f"blocks.{layer}."))
        (d_ff, d_model), seq_len = state["blocks.0.mlp.up_proj.weight"].shape, len(state["blocks.0.mlp.unit.bias"])
        with torch.device("meta"):
            module = GMLP(d_model, d_ff, seq_len, fixed_length=True)
            module.blocks[0].norm = nn.LayerNorm(d_model, eps=_EPS)  # The gate's norm has the default.
        return filled(module, state, f"layer {layer} of {self.files.label}")

"""Chooses the reader for a checkpoint, from its configuration alone."""

from typing import Any, Protocol

from torch import nn

from .checkpoint import Checkpoint
from .files import Files
from .sparse_readers import SaeLens, Sparsify
from .tensors import Tensors
from .timm_gmlp import TimmGMLP


class Reader(Protocol):
    config: dict[str, Any]
    tensors: Tensors
    layers: list[str]
    notes: dict[str, Any]  # fields for the manifest

    def read(self, layer: str) -> nn.Module: ...


def reader_for(files: Files) -> Reader:
    if files.config_name() == "cfg.json":
        config = files.read_json("cfg.json")
        return (Sparsify if "expansion_factor" in config and "d_sae" not in config else SaeLens)(files, config)
    if str(files.read_json("config.json").get("architecture")).startswith("gmlp_"):
        return TimmGMLP(files)
    return Checkpoint(files)

"""Chooses the reader for a checkpoint, from its configuration alone."""

from typing import Any, Protocol

from torch import nn

from .checkpoint import Checkpoint
from .files import Files, Tensors
from .timm_gmlp import TimmGMLP


class Reader(Protocol):
    config: dict[str, Any]
    tensors: Tensors
    layers: list[str]

    def read(self, layer: str) -> nn.Module: ...


def reader_for(files: Files) -> Reader:
    if str(files.read_json("config.json").get("architecture")).startswith("gmlp_"):
        return TimmGMLP(files)
    return Checkpoint(files)

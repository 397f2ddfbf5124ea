"""Reads the Dense and Normalize modules with which a sentence-transformers model may end."""

import warnings
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.feed_forward import check_choice
from .filling import filled
from .sources.files import CheckpointError, Files, HubUnreachableError
from .sources.tensors import Tensors

_MODULES = "modules.json"
# A config names a class to import. Only these are ever built.
_ACTIVATIONS: dict[str, type[nn.Module]] = {
    name: kind
    for kind in (
        *(nn.Identity, nn.Tanh, nn.Sigmoid, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU),
        *(nn.ELU, nn.SELU, nn.Mish, nn.Softplus, nn.Softsign, nn.Hardtanh),
    )
    for name in (f"{kind.__module__}.{kind.__name__}", f"torch.nn.{kind.__name__}")
}
_DENSE_SETTINGS = {
    *("in_features", "out_features", "bias", "activation_function", "use_residual"),
    *("module_input_name", "module_output_name"),
}


class Head(nn.Module):
    """Scales each row to length 1. A Dense one computes something else."""

    def __init__(self, d_in: int) -> None:
        super().__init__()
        self.d_in = d_in

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class _Dense(Head):
    def __init__(self, d_in: int, d_out: int, bias: bool, activation: nn.Module, has_residual: bool) -> None:
        super().__init__(d_in)
        self.linear, self.activation = nn.Linear(d_in, d_out, bias), activation
        self.residual: nn.Module | None = None
        if has_residual:
            self.residual = nn.Identity() if d_in == d_out else nn.Linear(d_in, d_out, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class DenseReader:
    def __init__(self, files: Files, config: dict[str, Any]) -> None:
        self.config, self.layers = config, ["0"]
        self.notes: dict[str, Any] = {}
        for name in config.keys() - _DENSE_SETTINGS:
            raise CheckpointError(f"config.json of {files.label} has the setting {name!r}, which is not implemented")
        activation = config.get("activation_function", "torch.nn.Tanh")
        if activation not in _ACTIVATIONS:
            check_choice("activation_function", activation, [name for name in _ACTIVATIONS if "modules" not in name])
        self._activation, self.tensors = _ACTIVATIONS[activation], Tensors(files)

    def read(self, layer: str) -> nn.Module:
        config, tensors = self.config, self.tensors
        sizes = config["in_features"], config["out_features"]
        with torch.device("meta"):
            dense = _Dense(*sizes, config.get("bias", True), self._activation(), config.get("use_residual", False))
        state = {name: tensors[name] for name in dense.state_dict()}
        tensors.refuse_unused(tensors.locations)
        return filled(dense, state, tensors.label)


class NormalizeReader:
    """The module has no files of its own, so its width is that of what comes before it."""

    tensors = None

    def __init__(self, files: Files, before: list[dict[str, Any]]) -> None:
        self.config: dict[str, Any] = {"module": "Normalize", "width": _width(files, before)}
        self.layers = ["0"]
        self.notes: dict[str, Any] = {}

    def read(self, layer: str) -> nn.Module:
        return Head(self.config["width"]).eval()


def normalize_reader(files: Files) -> NormalizeReader | None:
    """None unless the model in the folder above lists this folder as its Normalize module."""
    modules = _modules(files.relative("..")) if files.folder_name else []
    for number, module in enumerate(modules):
        if _kind(module) == "Normalize" and module.get("path") == files.folder_name:
            return NormalizeReader(files, modules[:number])
    return None


def warn_of_head(files: Files) -> None:
    try:
        modules = _modules(files.relative("."))
    except HubUnreachableError:  # No answer depends on this file.
        return
    if heads := [module["path"] for module in modules if _kind(module) in ("Dense", "Normalize")]:
        warnings.warn(
            f"this serves the transformer's FFNs. The model also has a head, {' then '.join(heads)}, which takes "
            f"pooled embeddings; export each such module apart, as with --subfolder {heads[0]}",
            stacklevel=1,
        )


def _modules(files: Files) -> list[dict[str, Any]]:
    listed = files.parse_json(_MODULES) if files.has(_MODULES) else []
    return [module for module in listed if isinstance(module, dict)] if isinstance(listed, list) else []


def _kind(module: dict[str, Any]) -> str:
    return str(module.get("type")).rpartition(".")[2]


def _width(files: Files, before: list[dict[str, Any]]) -> int:
    module: dict[str, Any] = next(
        (each for each in reversed(before) if _kind(each) not in ("Normalize", "Dropout", "LayerNorm")), {}
    )
    if _kind(module) not in ("Dense", "Pooling"):
        raise CheckpointError(f"{files.label} follows no Dense or Pooling module, so its width cannot be told")
    config = files.relative(f"../{PurePath(module['path']).name}").read_json("config.json")
    if _kind(module) == "Dense":
        return int(config["out_features"])
    # Each way of pooling adds one embedding to the row. Older configs have a switch for each.
    modes = config.get("pooling_mode") or [key for key in config if key.startswith("pooling_mode_") and config[key]]
    width = config.get("embedding_dimension") or config["word_embedding_dimension"]
    return int(width) * (1 if isinstance(modes, str) else len(modes) or 1)

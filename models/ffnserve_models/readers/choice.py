"""Chooses the reader for a checkpoint, from its configuration alone."""

from typing import Any, Protocol

from torch import nn

from .adapters.base import base_of, check_unmerged
from .adapters.lora import ADAPTER_CONFIG
from .checkpoint import Checkpoint
from .coders import GemmaScope, SaeLens, Sparsify
from .gguf.checkpoint import GgufCheckpoint
from .gguf.files import GgufFiles
from .sentence_heads import DenseReader, normalize_reader
from .sources.files import CheckpointError, Files
from .sources.tensors import Tensors
from .timm_gmlp import TimmGMLP


class Reader(Protocol):
    config: dict[str, Any]
    layers: list[str]
    notes: dict[str, Any]  # fields for the manifest

    @property
    def tensors(self) -> Tensors | None: ...

    def read(self, layer: str) -> nn.Module: ...


def reader_for(
    files: Files, adapter: Files | None = None, input_scale: float | None = None, output: str | None = None
) -> Reader:
    if isinstance(files, GgufFiles):
        reader: Reader = GgufCheckpoint(files)
    else:
        reader = normalize_reader(files) or _reader_by_config(files, adapter, input_scale)
    if adapter and type(reader) is not Checkpoint:
        raise CheckpointError("--adapter is only for the checkpoints of transformers models")
    if input_scale is not None and not isinstance(reader, SaeLens):
        raise CheckpointError("--input-scale is only for the sparse coders of SAELens")
    if output is not None:
        if not isinstance(reader, TimmGMLP):
            raise CheckpointError("--output is only for .onnx and .pt2 files, and for timm's gMLP")
        reader.add_head(output)
    return reader


def revision_of(files: Files) -> object:
    """A value that changes whenever anything that `reader_for` would read does."""
    if isinstance(files, GgufFiles):
        return files.revision()
    if normalize := normalize_reader(files):
        return normalize.config
    own, base = files.revision(), base_of(files)
    return own if base is files else [own, base.revision()]


def _reader_by_config(files: Files, adapter: Files | None, input_scale: float | None) -> Reader:
    name = files.config_name()
    if name in ("config.json", ADAPTER_CONFIG) and files.has(ADAPTER_CONFIG):
        return _with_own_adapter(files, adapter)
    config = files.read_json(name) if name.endswith(".json") else {}
    if name == "cfg.json":
        is_sparsify = "expansion_factor" in config and "d_sae" not in config
        return Sparsify(files, config) if is_sparsify else SaeLens(files, config, input_scale)
    if name.startswith("params.") or "hf_hook_point_in" in config or config.get("architecture") == "jump_relu":
        return GemmaScope(files, config)
    if str(config.get("architecture")).startswith("gmlp_"):
        return TimmGMLP(files)
    if {"in_features", "out_features"} <= config.keys() and "model_type" not in config:
        return DenseReader(files, config)
    return Checkpoint(files, adapter)


def _with_own_adapter(files: Files, given: Files | None) -> Checkpoint:
    """To give a folder as its own --adapter is to say that its weights are the base's."""
    base = base_of(files)
    if given is None:
        check_unmerged(files)
    elif base is not files:
        raise CheckpointError(f"{files.label} is an adapter itself; with --adapter, name the base model")
    elif files.revision() != given.revision():
        raise CheckpointError(f"{files.label} has an adapter in its own folder; only one adapter can be applied")
    return Checkpoint(base, files)

"""Chooses the reader for a checkpoint, from its configuration alone."""

from typing import Any, Protocol

from torch import nn

from .adapter import ADAPTER_CONFIG
from .checkpoint import Checkpoint
from .files import CheckpointError, Files
from .sentence_heads import DenseReader, normalize_reader
from .sparse_readers import GemmaScope, SaeLens, Sparsify
from .tensors import Tensors
from .timm_gmlp import TimmGMLP


class Reader(Protocol):
    config: dict[str, Any]
    layers: list[str]
    notes: dict[str, Any]  # fields for the manifest

    @property
    def tensors(self) -> Tensors | None: ...

    def read(self, layer: str) -> nn.Module: ...


def reader_for(files: Files, adapter: Files | None = None) -> Reader:
    if normalize := normalize_reader(files):
        reader: Reader = normalize
    elif (base := base_of(files)) is not files:
        if adapter:
            raise CheckpointError(f"{files.label} is an adapter itself; with --adapter, name the base model")
        return Checkpoint(base, files)
    else:
        reader = _reader_by_config(files, adapter)
    if adapter and not isinstance(reader, Checkpoint):
        raise CheckpointError("--adapter is only for the checkpoints of transformers models")
    return reader


def base_of(files: Files) -> Files:
    """The model that an adapter names, or `files` if they are a model themselves."""
    if files.config_name() != ADAPTER_CONFIG:
        return files
    config = files.read_json(ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    try:
        if not name:
            raise CheckpointError("it names none")
        base = Files(name, revision=revision)
        base.get("config.json")
    except CheckpointError as error:
        raise CheckpointError(
            f"{files.label} is an adapter whose base model cannot be had ({error}); "
            "name the base as the source, and give this as --adapter"
        ) from error
    return base


def revision_of(files: Files) -> object:
    """It changes whenever anything that `reader_for` would read does."""
    if normalize := normalize_reader(files):
        return normalize.config
    base = base_of(files)
    return files.revision() if base is files else [files.revision(), base.revision()]


def _reader_by_config(files: Files, adapter: Files | None) -> Reader:
    name = files.config_name()
    config = files.read_json(name) if name.endswith(".json") else {}
    if name == "cfg.json":
        return (Sparsify if "expansion_factor" in config and "d_sae" not in config else SaeLens)(files, config)
    if name.startswith("params.") or "hf_hook_point_in" in config or config.get("architecture") == "jump_relu":
        return GemmaScope(files, config)
    if str(config.get("architecture")).startswith("gmlp_"):
        return TimmGMLP(files)
    if {"in_features", "out_features"} <= config.keys() and "model_type" not in config:
        return DenseReader(files, config)
    if adapter and files.has(ADAPTER_CONFIG) and files.revision() != adapter.revision():
        raise CheckpointError(f"{files.label} has an adapter in its own folder; only one adapter can be applied")
    return Checkpoint(files, adapter)

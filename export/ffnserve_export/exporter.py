"""From a module or a checkpoint to a published model, one layer at a time."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.export import ExportedProgram
from tqdm import tqdm

from ffnserve_ir.folder.manifest import Manifest, Readout
from ffnserve_ir.selection import select_layers
from ffnserve_ir.weight_formats import Precision
from ffnserve_models.readers.checkpoint import Checkpoint
from ffnserve_models.readers.choice import Reader, reader_for
from ffnserve_models.readers.sources.files import Files
from ffnserve_models.readers.vocabulary import Vocabulary

from .errors import ExportError
from .folder import Folder
from .frontends.modules import as_module, evaluating, plans_for
from .stages import Plan
from .writer import LayerWriter

_FINGERPRINT_RULE = 1  # Callers pin fingerprints, so this does not follow the format's version.


def export(
    module: nn.Module | ExportedProgram,
    path: str | os.PathLike[str],
    *,
    d_in: int | None = None,
    seq_len: int | None = None,
    precision: Precision = "fp32",
    force: bool = False,
) -> Path:
    """Writes `module`, as it computes in eval mode, to the model folder `path`, and returns that folder.

    A module of your own needs `d_in`, its input width, unless it is TorchScript or an exported program. If it mixes
    tokens it also needs `seq_len`, and then takes exactly that many.

    Raises ValueError, and leaves any previous model whole, unless the export matches PyTorch.
    """
    with evaluating(as_module(module)) as ready:
        source = f"PyTorch module {type(module).__name__}"
        export_plans(lambda: plans_for(ready, d_in, seq_len), Path(path), source, precision, force)
    return Path(path)


def export_plans(
    make_plans: Callable[[], list[Plan]],
    path: Path,
    source: str,
    precision: Precision = "fp32",
    force: bool = False,
    **notes: Any,
) -> Manifest:
    with torch.no_grad(), Folder(path, force) as folder:
        writer, plans = LayerWriter(folder, precision, identify=True), make_plans()
        for number, plan in enumerate(plans):
            writer.write(str(number), plan)
        fields, fingerprint = writer.manifest_fields(), _fingerprint(precision, writer.identity)
        manifest = Manifest(**fields, **notes, fingerprint=fingerprint, source=source, source_layers=len(plans))
        folder.publish(manifest)
    return manifest


def export_checkpoint(
    files: Files,
    path: Path,
    layers: str | None = None,
    precision: Precision = "fp32",
    force: bool = False,
    vocab: bool = False,
    adapter: Files | None = None,
    input_scale: float | None = None,
) -> Manifest:
    with torch.no_grad(), Folder(path, force) as folder:
        reader = reader_for(files, adapter, input_scale)
        chosen = select_layers(reader.layers, layers)
        vocabulary = _vocabulary(reader) if vocab else None
        writer = LayerWriter(folder, precision)
        with tqdm(chosen, desc="exporting", unit="layer") as names:
            for name in names:
                plan = plans_for(reader.read(name))[0]
                writer.write(name, plan, _store_readout(vocabulary, name, plan, folder) if vocabulary else None)
                del plan  # Only one layer is in memory at a time.
        manifest = Manifest(
            **writer.manifest_fields(),
            **reader.notes,
            **_origin(reader, files, precision),
            **(_store_vocabulary(vocabulary, folder) if vocabulary else {}),
            source_layers=len(reader.layers),
            weight_digests=_weight_digests(reader, chosen),
        )
        folder.publish(manifest)
    return manifest


def _origin(reader: Reader, files: Files, precision: Precision) -> dict[str, Any]:
    """The manifest's fields that say which weights these are."""
    source, digests, configs = files.label, reader.tensors.digests if reader.tensors else {}, [reader.config]
    if isinstance(reader, Checkpoint) and (adapter := reader.adapter):
        source = f"{reader.files.label} with the adapter {adapter.label}"
        digests, configs = digests | adapter.tensors.digests, [*configs, adapter.config]
    return {"source": source, "source_digests": digests, "fingerprint": _fingerprint(precision, [*configs, digests])}


def _weight_digests(reader: Reader, layers: list[str]) -> dict[str, dict[str, str]]:
    if not isinstance(reader, Checkpoint):
        return {}
    return {name: digests for name in layers if (digests := reader.weight_digests(name))}


def _vocabulary(reader: Reader) -> Vocabulary:
    if not isinstance(reader, Checkpoint):
        raise ExportError("--vocab is only for the checkpoints of language models")
    return Vocabulary(reader)


def _store_readout(vocabulary: Vocabulary, name: str, plan: Plan, folder: Folder) -> Readout | None:
    gains = vocabulary.gains(name, plan.references["block"])
    return None if gains is None else Readout(gains=folder.add_array(gains.numpy()), centred=vocabulary.is_centred)


def _store_vocabulary(vocabulary: Vocabulary, folder: Folder) -> dict[str, Any]:
    matrix = {"weight": vocabulary.matrix.contiguous()}
    return {
        "vocabulary": folder.add_bytes(".json", json.dumps(vocabulary.tokens).encode()),
        "unembedding": folder.add(".safetensors", lambda path: safetensors.torch.save_file(matrix, path)),
    }


def _fingerprint(precision: Precision, content: object) -> str:
    return hashlib.sha256(json.dumps([_FINGERPRINT_RULE, precision, content], sort_keys=True).encode()).hexdigest()[:32]

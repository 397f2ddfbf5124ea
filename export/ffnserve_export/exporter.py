"""From a module or a checkpoint to a published model, one layer at a time."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.export import ExportedProgram
from tqdm import tqdm

from ffnserve_ir.folder.manifest import Manifest, Readout
from ffnserve_ir.selection import select_layers
from ffnserve_ir.weight_formats import FORMATS, Precision, WeightFormat
from ffnserve_models.readers.checkpoint import Checkpoint
from ffnserve_models.readers.choice import Reader, reader_for
from ffnserve_models.readers.digests import settings_digest
from ffnserve_models.readers.sources.files import Files
from ffnserve_models.readers.vocabulary import Vocabulary

from .errors import DifferenceError, ExportError
from .folder import Folder
from .frontends.adapters import convert_adapted
from .frontends.calling import Output
from .frontends.converter import Options
from .frontends.modules import NOTHING_GIVEN, Given, as_module, convert, evaluating
from .writer import LayerWriter

_FINGERPRINT_RULE = 1  # Callers pin fingerprints, so this does not follow the format's version.


def export(
    module: nn.Module | ExportedProgram,
    path: str | os.PathLike[str],
    *,
    d_in: int | None = None,
    seq_len: int | None = None,
    max_len: int | None = None,
    output: Output = None,
    precision: Precision = "fp32",
    force: bool = False,
) -> Path:
    """Writes `module`, as it computes in eval mode, to a model folder, and returns that folder.

        export(nn.Sequential(nn.Linear(384, 64), nn.GELU(), nn.Linear(64, 384)), "repository/adapter", d_in=384)

    Args:
        module: One of our blocks, any module of your own, TorchScript, or what torch.export.export returns.
        path: The model's own folder, whose name is the model's.
        d_in: The width of its input. Only a plain module of your own needs it.
        seq_len: For a module that mixes or pools a fixed number of tokens, that number.
        max_len: For one that takes any number, with or without a mask, the most that a sequence may have.
        output: A key or an index, if it returns several things.
        precision: How exact the answers must be: fp32, fp16, bf16, int8 or int4.
        force: Whether to replace a model that is already there.

    Raises ValueError, and leaves any previous model whole, unless the export matches the module.
    """
    source, given = f"PyTorch module {type(module).__name__}", Given(d_in, seq_len, max_len, output)
    with evaluating(as_module(module)) as ready:
        export_module(ready, Path(path), source, precision, force, given)
    return Path(path)


def export_module(
    module: nn.Module,
    path: Path,
    source: str,
    precision: Precision = "fp32",
    force: bool = False,
    given: Given = NOTHING_GIVEN,
    **notes: Any,
) -> Manifest:
    """`notes` are more fields of the manifest. A file's `source_digests` identify it."""
    options = Options(_format_of(precision), identifies="source_digests" not in notes)
    with torch.no_grad(), Folder(path, force) as folder:
        for lifts in (True, False):
            writer, identity, was_lifted = LayerWriter(folder, options.precision), list[object](), False
            try:
                for number, layer in enumerate(convert(module, replace(options, lifts=lifts), given)):
                    was_lifted = lifts and bool(layer.converter.traced)
                    writer.write(str(number), layer)
                    identity.append([layer.converter.identity(), layer.lengths])
                break
            except DifferenceError:
                # The kernels refuse any overflow, and sum in another order. onnxruntime may yet match the source.
                if not was_lifted:
                    raise
        if not options.identifies:
            chosen = {name: value for name, value in given._asdict().items() if value is not None}
            identity = [*sorted(notes["source_digests"].values()), *chosen.items()]
        fingerprint = _fingerprint(precision, identity)
        manifest = Manifest(
            **writer.manifest_fields(), **notes, fingerprint=fingerprint, source=source, source_layers=number + 1
        )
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
    output: str | None = None,
) -> Manifest:
    with torch.no_grad(), Folder(path, force) as folder:
        reader = reader_for(files, adapter, input_scale, output)
        chosen = select_layers(reader.layers, layers)
        vocabulary = _vocabulary(reader) if vocab else None
        options = Options(_format_of(precision), identifies=False)
        writer = LayerWriter(folder, options.precision)
        with tqdm(chosen, desc="exporting", unit="layer") as names:
            for name in names:
                module, base = reader.read(name), reader.read_base(name) if isinstance(reader, Checkpoint) else None
                (layer,) = convert(module, options) if base is None else [convert_adapted(module, base, options)]
                writer.write(name, layer, _store_readout(vocabulary, name, module, folder) if vocabulary else None)
                del layer, module, base  # Only one layer is in memory at a time.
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


def _format_of(precision: str) -> WeightFormat:
    if precision not in FORMATS:
        raise ExportError(f"precision is {precision!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[precision]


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
    settings = settings_digest(reader.config, reader.adapter.config if reader.adapter else None)
    return {name: (reader.weight_digests(name) or {}) | {"settings": settings} for name in layers}


def _vocabulary(reader: Reader) -> Vocabulary:
    if not isinstance(reader, Checkpoint):
        raise ExportError("--vocab is only for the checkpoints of language models")
    return Vocabulary(reader)


def _store_readout(vocabulary: Vocabulary, name: str, block: nn.Module, folder: Folder) -> Readout | None:
    gains = vocabulary.gains(name, block)
    return None if gains is None else Readout(gains=folder.add_array(gains.numpy()), centred=vocabulary.is_centred)


def _store_vocabulary(vocabulary: Vocabulary, folder: Folder) -> dict[str, Any]:
    matrix = {"weight": vocabulary.matrix.contiguous()}
    return {
        "vocabulary": folder.add_bytes(".json", json.dumps(vocabulary.tokens).encode()),
        "unembedding": folder.add(".safetensors", lambda path: safetensors.torch.save_file(matrix, path)),
    }


def _fingerprint(precision: Precision, content: object) -> str:
    return hashlib.sha256(json.dumps([_FINGERPRINT_RULE, precision, content], sort_keys=True).encode()).hexdigest()[:32]

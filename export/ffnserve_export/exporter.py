"""From a module or a checkpoint to a published model, one layer at a time."""

import copy
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from ffnserve_models import GMLP, Block, FeedForward, MixtureOfExperts
from ffnserve_models.checkpoint import Checkpoint
from ffnserve_models.files import Files
from ffnserve_models.readers import Reader, reader_for
from ffnserve_models.vocabulary import Vocabulary
from ffnserve_server.format.manifest import Manifest
from ffnserve_server.format.selection import select_layers
from ffnserve_server.format.weight_formats import Precision

from .errors import ExportError
from .folder import Folder
from .foreign import plan_fixed_length, plan_position_wise
from .layers import LayerWriter
from .stages import Plan, plan_feed_forward, plan_gmlp

_FINGERPRINT_RULE = 1  # Callers pin fingerprints, so this does not follow the format's version.
_PROMOTED_TOKENS = 10


def export(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    d_in: int | None = None,
    seq_len: int | None = None,
    precision: Precision = "fp32",
    force: bool = False,
) -> Path:
    """Writes `module`, as it computes in eval mode, to the model folder `path`, and returns that folder.

    A module of your own needs `d_in`, its input width. If it mixes tokens it also needs `seq_len`, and then takes
    exactly that many. Raises ValueError, and leaves any previous model whole, unless the export matches PyTorch.
    """
    export_module(module, Path(path), f"PyTorch module {type(module).__name__}", d_in, seq_len, precision, force)
    return Path(path)


def export_module(
    module: nn.Module,
    path: Path,
    source: str,
    d_in: int | None = None,
    seq_len: int | None = None,
    precision: Precision = "fp32",
    force: bool = False,
    **notes: Any,
) -> Manifest:
    if not isinstance(module, nn.Module):
        raise ExportError(
            f"expected a torch.nn.Module, not {type(module).__name__}; `ffnserve export` takes checkpoints"
        )
    with torch.no_grad(), _evaluating(module) as ready, Folder(path, force) as folder:
        plans = _plans(ready, d_in, seq_len)
        writer = LayerWriter(folder, precision, identify=True)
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
) -> Manifest:
    with torch.no_grad(), Folder(path, force) as folder:
        checkpoint = reader_for(files)
        chosen = select_layers(checkpoint.layers, layers)
        vocabulary = _vocabulary(checkpoint) if vocab else None
        writer = LayerWriter(folder, precision)
        with tqdm(chosen, desc="exporting", unit="layer") as names:
            for name in names:
                plan = _plans(checkpoint.read(name))[0]
                writer.write(name, plan, _store_promoted(vocabulary, name, plan, folder) if vocabulary else None)
                del plan  # Only one layer is in memory at a time.
        tokens = vocabulary and folder.add(".json", lambda path: path.write_text(json.dumps(vocabulary.tokens)))
        digests = checkpoint.tensors.digests
        manifest = Manifest(
            **writer.manifest_fields(),
            **checkpoint.notes,
            vocabulary=tokens,
            fingerprint=_fingerprint(precision, [checkpoint.config, digests]),
            source=files.label,
            source_digests=digests,
            source_layers=len(checkpoint.layers),
        )
        folder.publish(manifest)
    return manifest


def _vocabulary(checkpoint: Reader) -> Vocabulary:
    if not isinstance(checkpoint, Checkpoint):
        raise ExportError("--vocab is only for the checkpoints of language models")
    return Vocabulary(checkpoint)


def _store_promoted(vocabulary: Vocabulary, name: str, plan: Plan, folder: Folder) -> str | None:
    best = vocabulary.promoted(name, plan.references["block"], _PROMOTED_TOKENS)
    return best and folder.add_array(
        np.rec.fromarrays([best[1].numpy(), best[0].numpy()], [("id", "<i4"), ("score", "<f4")])
    )


def _plans(module: nn.Module, d_in: int | None = None, seq_len: int | None = None) -> list[Plan]:
    for name, value in (("d_in", d_in), ("seq_len", seq_len)):
        if value is not None and value < 1:
            raise ExportError(f"{name} is {value}; it must be at least 1")
    # A subclass with its own forward may compute anything, so it counts as the user's own module.
    mlp = module.mlp if isinstance(module, Block) and type(module).forward is Block.forward else module
    is_ours = type(mlp).forward in (FeedForward.forward, MixtureOfExperts.forward)
    if isinstance(module, Block | FeedForward | MixtureOfExperts) and is_ours and seq_len is None:
        plans = [plan_feed_forward(module)]
    elif any(isinstance(child, MixtureOfExperts) for child in module.modules()):
        raise ExportError("a MixtureOfExperts cannot be traced; export it alone or in a Block, with no seq_len")
    elif isinstance(module, GMLP) and type(module).forward is GMLP.forward and seq_len in (None, module.seq_len):
        plans = plan_gmlp(module)
    elif d_in is None:
        raise ExportError(f"pass d_in, the width of the input that this {type(module).__name__} takes")
    else:
        plans = [plan_position_wise(module, d_in) if seq_len is None else plan_fixed_length(module, d_in, seq_len)]
    if d_in not in (None, plans[0].d_in):
        raise ExportError(f"d_in is {d_in}, but the module takes {plans[0].d_in}")
    return plans


def _fingerprint(precision: Precision, content: object) -> str:
    return hashlib.sha256(json.dumps([_FINGERPRINT_RULE, precision, content], sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[nn.Module]:
    """The module in eval mode, in float32 and on the CPU. The caller's own is left as it was."""
    tensors = [*module.parameters(), *module.buffers()]
    if any(not tensor.is_cpu or (tensor.is_floating_point() and tensor.dtype != torch.float32) for tensor in tensors):
        module = copy.deepcopy(module).to("cpu", torch.float32)
    modes = {child: child.training for child in module.modules()}
    try:
        yield module.eval()
    finally:
        for child, training in modes.items():
            child.training = training

"""What the routes that show weights give: one neuron's, and a gMLP's spatial ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ffnserve_ir.folder.files import ChangedFileError
from ffnserve_ir.folder.manifest import Layer, Manifest
from ffnserve_ir.operations import Spatial

from ..engine import Array, LoadedLayer
from ..errors import RequestError, files_changed
from .vocabulary import Vocabulary


class WeightInspector:
    """What these routes need beside the engine's weights. It is read and checked at load."""

    def __init__(self, folder: Path, manifest: Manifest, layers: Sequence[Layer]) -> None:
        self._vocabulary = Vocabulary(folder, manifest, layers)
        sequence_layers = layers if manifest.kind == "sequence" else ()
        self.spatial = {layer.name: _read_spatial(folder, layer) for layer in sequence_layers}

    def neuron(self, layer: LoadedLayer, index: int) -> dict[str, Any]:
        expert, place = layer.spec.mixture.locate(index) if layer.spec.mixture else (0, index)
        try:
            weights = layer.neuron_weights(expert)
        except ChangedFileError:
            raise files_changed() from None
        except ValueError as error:
            raise RequestError("no_hidden_layer", f"this layer's neurons have no plain weights: {error}") from None
        writes = weights.down.column(place)
        fields: dict[str, Any] = {"index": index, "writes": writes.tolist()}
        for prefix, projection in (("", weights.up), ("gate_", weights.gate)):
            if projection:
                matrix, bias = projection
                fields[f"{prefix}reads"] = matrix.row(place).tolist()
                fields[f"{prefix}bias"] = 0.0 if bias is None else float(bias[place])
        if tokens := self._vocabulary.promoted(layer.spec, index, writes):
            fields["tokens"] = tokens
        return fields


def _read_spatial(folder: Path, layer: Layer) -> dict[str, Array] | None:
    """A gMLP layer's W [tokens out, tokens in] and b."""
    # An older folder's layer is opaque, but its tensors have the names of our own.
    name, *others = [op.weight for _, op, _ in layer.graph.nodes if isinstance(op, Spatial)] or ["mlp.unit"]
    tensors = layer.tensors(folder)
    if others or (weights := tensors.own.get(f"{name}.weight")) is None:
        return None
    bias = tensors.bias(name, len(weights))
    return {
        "weights": weights.astype("f4"),
        "bias": np.zeros(len(weights), "f4") if bias is None else bias.astype("f4"),
    }

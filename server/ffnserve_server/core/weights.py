"""What the routes that show weights give: one neuron's, and a gMLP's spatial ones."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..engine import Array, LoadedLayer
from ..errors import LoadError, RequestError
from ..format.files import ChangedFileError, read_array, read_checked, read_tensors
from ..format.manifest import Layer, Manifest


class Exhibits:
    """What these routes need beside the engine's weights. It is small, so it is read and checked at load."""

    def __init__(self, folder: Path, manifest: Manifest, layers: Sequence[Layer]) -> None:
        self._tokens = _read_vocabulary(folder, manifest.vocabulary) if manifest.vocabulary else []
        self._promoted = {
            layer.name: self._read_promoted(folder, layer, layer.promotes)
            for layer in layers
            if layer.promotes and manifest.vocabulary
        }
        sequence_layers = layers if manifest.kind == "sequence" else ()
        self.spatial = {layer.name: _read_spatial(folder, layer) for layer in sequence_layers}

    def neuron(self, layer: LoadedLayer, index: int) -> dict[str, Any]:
        expert, place = layer.spec.mixture.locate(index) if layer.spec.mixture else (0, index)
        try:
            weights = layer.neuron_weights(expert)
        except ChangedFileError:
            message = "the model's files have changed since it was loaded; ask again once the server has the new ones"
            raise RequestError("wrong_fingerprint", message) from None
        except ValueError as error:
            raise RequestError("no_hidden_layer", f"this layer's neurons have no plain weights: {error}") from None
        fields: dict[str, Any] = {"index": index, "writes": weights.down.column(place).tolist()}
        for prefix, matrix, bias in (("", weights.up, weights.up_bias), ("gate_", weights.gate, weights.gate_bias)):
            if matrix is not None:
                fields[f"{prefix}reads"] = matrix.row(place).tolist()
                fields[f"{prefix}bias"] = 0.0 if bias is None else float(bias[place])
        if (promoted := self._promoted.get(layer.spec.name)) is not None:
            best = promoted[index].tolist()
            fields["tokens"] = [{"token": self._tokens[number], "id": number, "score": score} for number, score in best]
        return fields

    def _read_promoted(self, folder: Path, layer: Layer, name: str) -> Array:
        best = read_array(folder, name)
        is_table = best.ndim == 2 and len(best) == layer.d_hidden and best.dtype.names == ("id", "score")
        if not (is_table and np.isin(best["id"], np.arange(len(self._tokens))).all()):
            raise LoadError(f"the promoted tokens of layer {layer.name} do not fit its neurons and the vocabulary")
        return best


def _read_vocabulary(folder: Path, name: str) -> list[str]:
    tokens = json.loads(read_checked(folder, name))
    if not (isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)):
        raise LoadError("its vocabulary is not a list of texts")
    return tokens


def _read_spatial(folder: Path, layer: Layer) -> dict[str, Array] | None:
    """A gMLP layer's W [tokens out, tokens in] and b."""
    tensors = read_tensors(folder, layer.stages["whole"].weights) if "whole" in layer.stages else {}
    if not {"mlp.unit.weight", "mlp.unit.bias"} <= tensors.keys():
        return None
    return {
        "weights": tensors["mlp.unit.weight"].astype(np.float32),
        "bias": tensors["mlp.unit.bias"].astype(np.float32),
    }

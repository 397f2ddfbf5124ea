"""Finds the tokens that a neuron promotes. It takes one product with the output matrix, so it waits to be asked."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.files import read_array, read_checked, read_tensors
from ffnserve_ir.folder.manifest import Layer, Manifest

from ..engine import Array

_PROMOTED_TOKENS = 10
_ROWS_AT_ONCE = 1024  # A matrix in 16 bits is widened a piece at a time.
# A model and its adapters hold one output matrix. The key is its file's name, which is a digest.
_SHARED: WeakValueDictionary[str | None, Array] = WeakValueDictionary()


class Vocabulary:
    def __init__(self, folder: Path, manifest: Manifest, layers: Sequence[Layer]) -> None:
        self._tokens = _read_tokens(folder, manifest.vocabulary) if manifest.vocabulary else []
        matrix = read_tensors(folder, manifest.unembedding).get("weight", np.empty(0))
        self._matrix = _SHARED.setdefault(manifest.unembedding, matrix)
        self._gains = {layer.name: read_array(folder, layer.readout.gains) for layer in layers if layer.readout}
        # Format 1 has each neuron's tokens ready.
        self._tables = {
            layer.name: read_array(folder, layer.promotes) for layer in layers if layer.promotes and manifest.vocabulary
        }
        for layer in layers:
            if not self._fits(layer):
                raise LoadError(f"the promoted tokens of layer {layer.name} do not fit its neurons and the vocabulary")

    def promoted(self, layer: Layer, index: int, writes: Array) -> list[dict[str, Any]] | None:
        """`writes` is the neuron's column of the down projection."""
        if layer.name in self._tables:
            best = self._tables[layer.name][index].tolist()
        elif layer.readout:
            # A norm's division is the same for every token of the vocabulary, so only its centring and gain count.
            for gain in self._gains[layer.name]:
                writes = (writes - writes.mean() * layer.readout.centred) * gain
            pieces = np.split(self._matrix, range(_ROWS_AT_ONCE, len(self._matrix), _ROWS_AT_ONCE))
            scores = np.concatenate([piece.astype(np.float32, copy=False) @ writes for piece in pieces])
            best = [(int(number), float(scores[number])) for number in np.argsort(-scores)[:_PROMOTED_TOKENS]]
        else:
            return None
        return [{"token": self._tokens[number], "id": number, "score": score} for number, score in best]

    def _fits(self, layer: Layer) -> bool:
        if (best := self._tables.get(layer.name)) is not None:
            is_table = best.ndim == 2 and len(best) == layer.d_hidden and best.dtype.names == ("id", "score")
            return is_table and bool(np.isin(best["id"], np.arange(len(self._tokens))).all())
        if (gains := self._gains.get(layer.name)) is not None:
            return (*gains.shape[1:], *self._matrix.shape) == (layer.d_out, len(self._tokens), layer.d_out)
        return True


def _read_tokens(folder: Path, name: str) -> list[str]:
    tokens = json.loads(read_checked(folder, name))
    if not (isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)):
        raise LoadError("its vocabulary is not a list of texts")
    return tokens

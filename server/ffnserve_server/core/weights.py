"""Reads a few weights from a model's files when they are asked for, so that none is held twice."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..engine import Array
from ..errors import RequestError
from ..format.manifest import INT8_BLOCK, INT8_ZERO, Layer
from ..format.tensor_file import map_tensors
from .model import Model


def neuron(model: Model, layer: Layer, index: int) -> dict[str, Any]:
    with _unchanged_files():
        tensors = _tensors(model, layer, "up") | _tensors(model, layer, "down")
        fields: dict[str, Any] = {"index": index, "writes": _column(tensors, "down_proj", index).tolist()}
        for name, row, bias in (("up_proj", "reads", "bias"), ("gate_proj", "gate_reads", "gate_bias")):
            if f"{name}.weight" in tensors:
                fields[row] = _row(tensors, name, index)[: layer.d_in].tolist()
                fields[bias] = float(tensors[f"{name}.bias"][index]) if f"{name}.bias" in tensors else 0.0
        if layer.promotes and model.manifest.vocabulary:
            tokens = json.loads((model.folder / model.manifest.vocabulary).read_bytes())
            best = np.load(model.folder / layer.promotes, mmap_mode="r")[index].tolist()
            fields["tokens"] = [{"token": tokens[number], "id": number, "score": score} for number, score in best]
    return fields


def spatial(model: Model, layer: Layer) -> dict[str, Array] | None:
    """A gMLP layer's W [tokens out, tokens in] and b."""
    with _unchanged_files():
        tensors = _tensors(model, layer, "whole") if model.manifest.kind == "sequence" else {}
    if "mlp.unit.weight" not in tensors:
        return None
    return {
        "weights": tensors["mlp.unit.weight"].astype(np.float32),
        "bias": tensors["mlp.unit.bias"].astype(np.float32),
    }


@contextmanager
def _unchanged_files() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        message = "the model's files have been replaced since it was loaded; ask again once the server has the new ones"
        raise RequestError("wrong_fingerprint", message) from None


def _tensors(model: Model, layer: Layer, stage: str) -> dict[str, Array]:
    weights = layer.stages[stage].weights
    return map_tensors(model.folder / weights) if weights else {}


def _row(tensors: dict[str, Array], name: str, index: int) -> Array:
    row: Array = tensors[f"{name}.weight"][index].astype(np.float32)
    if (scales := tensors.get(f"{name}.scales")) is not None:
        row = ((row - INT8_ZERO) * scales[index, :, None]).ravel()
    return row


def _column(tensors: dict[str, Array], name: str, index: int) -> Array:
    weight = tensors[f"{name}.weight"]
    column: Array = weight.reshape(len(weight), -1)[:, index].astype(np.float32)
    if (scales := tensors.get(f"{name}.scales")) is not None:
        column = (column - INT8_ZERO) * scales[:, index // INT8_BLOCK]
    return column

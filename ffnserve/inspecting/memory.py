"""The memory that a layer's weights take on each backend, from the shapes and types of its tensors."""

from pathlib import Path
from typing import Literal

from ffnserve_ir.folder.manifest import Layer
from ffnserve_ir.folder.tensor_file import map_tensors
from ffnserve_ir.matrix import StoredMatrix
from ffnserve_ir.operations import Linear, Opaque
from ffnserve_ir.tensors import ExpertTensors, Tensors
from ffnserve_ir.weight_formats import Precision
from ffnserve_server.engine.onnx.codes import session_bytes

Backend = Literal["kernels", "onnxruntime", "cuda"]


def matrix_bytes(matrix: StoredMatrix, precision: Precision, backend: Backend) -> int:
    """The kernels keep every format as it is stored."""
    if backend == "kernels":
        return sum(tensor.nbytes for tensor in matrix.tensors("").values())
    return session_bytes(matrix, precision, is_cpu=backend != "cuda")


def is_opaque(layer: Layer) -> bool:
    """Such a layer runs on onnxruntime, even in a model whose other layers run on the kernels."""
    return any(isinstance(node.op, Opaque) for node in layer.graph.nodes)


def layer_bytes(folder: Path, layer: Layer, backend: Backend) -> int:
    """Raises ValueError if its tensors do not fit its graph."""
    own = {key: tensor for name in layer.weights for key, tensor in map_tensors(folder / name).items()}
    if is_opaque(layer):
        return sum(4 * each.size if each.itemsize == 2 and backend != "cuda" else each.nbytes for each in own.values())
    total = _tensors_bytes(layer, Tensors(own), backend)
    if layer.experts:  # They all take the same room once they are loaded.
        expert = ExpertTensors(map_tensors(folder / layer.experts[0]), storage=layer.storage)
        total += len(layer.experts) * _tensors_bytes(layer, expert, backend)
    return total


def _tensors_bytes(layer: Layer, tensors: Tensors, backend: Backend) -> int:
    sizes = {key: 4 * each.size for key, each in tensors.own.items()}  # Vectors and spatial weights are widened.
    for _, op, inputs in layer.graph.nodes:
        if isinstance(op, Linear) and (len(inputs) == 2) == isinstance(tensors, ExpertTensors):
            matrix = tensors.matrix(op.weight, op.outputs, layer.graph.types[inputs[0]].width)
            sizes |= dict.fromkeys(matrix.tensors(op.weight), 0)
            sizes[op.weight] = matrix_bytes(matrix, op.precision, backend)
    return sum(sizes.values())

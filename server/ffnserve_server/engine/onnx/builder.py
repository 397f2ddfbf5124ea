"""Writes an ONNX model node by node."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ffnserve_ir.matrix import Array, StoredMatrix
from ffnserve_ir.weight_formats import FORMATS, FP32, Precision

from .codes import CodeLayout, code_layout, operands

# From 23, GELU and RMSNorm are single nodes with CUDA kernels in every precision.
OPSET = 23
# Nodes whose names start so only work out shapes, and may stay on the CPU.
SHAPE_NODE = "shape/"
_CONTRIB = "com.microsoft"
_IR_VERSION = 10

DType = np.dtype[Any]


class OnnxModel(NamedTuple):
    """Its weights are outside it: as external initializers, or as inputs, each with the type that it must be given."""

    proto: onnx.ModelProto
    weights: Mapping[str, Array] = {}
    weight_inputs: Mapping[str, tuple[Array, DType]] = {}
    widened: Mapping[str, StoredMatrix] = {}  # The quantised matrices that it takes as floats, by their weights' names


class Target(NamedTuple):
    """What a model is built for."""

    is_cpu: bool  # The CPU provider has no bf16, and its sigmoid loses small values.
    rounds: bool = True  # Whether products obey their precision. A CPU rounds what goes in and out, as a card would.
    weights_as_inputs: bool = False  # Layers of one shape can then share a session.


def element_of(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class OnnxBuilder:
    """A value is its name. In its place, a node takes a number or a list of them, as a constant in float32 or int64."""

    def __init__(self, target: Target) -> None:
        self.target, self.graph = target, onnx.GraphProto(name="ffnserve")
        self.halves: dict[str, DType] = {}  # These values have 16 bits.
        self._constants: dict[str, str] = {}
        self._shapes: set[str] = set()
        self._weights: dict[str, Array] = {}
        self._weight_inputs: dict[str, tuple[Array, DType]] = {}
        self._widened: dict[str, StoredMatrix] = {}

    def input(self, name: str, shape: Sequence[int | str], dtype: Any = FP32.dtype) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, element_of(dtype), shape))
        return self._noted(name, dtype)

    def output(self, name: str, value: str, shape: Sequence[int | str]) -> None:
        self.graph.node.append(helper.make_node("Identity", [value], [name], f"output_{name}"))
        self.graph.output.append(helper.make_tensor_value_info(name, element_of(self.dtype(value)), shape))

    def weight(self, name: str, array: Array, dtype: Any = FP32.dtype) -> str:
        """onnxruntime casts a weight once, at load."""
        is_new = name not in self._weights and name not in self._weight_inputs
        if self.target.weights_as_inputs:
            self._weight_inputs[name] = array, np.dtype(dtype)
            return self.input(name, array.shape, dtype) if is_new else name
        if is_new:
            self._weights[name] = array
            stored = {"data_type": element_of(array.dtype), "dims": array.shape, "data_location": TensorProto.EXTERNAL}
            self.graph.initializer.add(name=name, **stored).external_data.add(key="location", value="weights")
        return self._noted(name, dtype) if array.dtype == dtype else self.cast(name, dtype)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.node_with_outputs(1, operator, *inputs, **attributes)[0]

    def node_with_outputs(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """A result has 16 bits if its first input has."""
        name = f"{operator}_{len(self.graph.node)}"
        outputs, values = [f"{name}_{number}" for number in range(count)], [v for v in inputs if isinstance(v, str)]
        if operator == "Shape" or (operator != "Range" and self._shapes.issuperset(values)):
            self._shapes.update(outputs)
            name = SHAPE_NODE + name
        elif values[0] in self.halves and operator != "Cast":
            self.halves |= dict.fromkeys(outputs, self.halves[values[0]])
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        domain = _CONTRIB if operator == "MatMulNBits" else None
        self.graph.node.append(helper.make_node(operator, names, outputs, name, domain=domain, **attributes))
        return outputs

    def cast(self, value: str, dtype: Any) -> str:
        return self._noted(self.node("Cast", value, to=element_of(dtype)), dtype)

    def dtype(self, value: str) -> DType:
        """That of a value in floats."""
        return self.halves.get(value, FP32.dtype)

    def wide(self, value: str) -> str:
        return self.cast(value, FP32.dtype) if value in self.halves else value

    def rounded(self, value: str, precision: Precision) -> str:
        """A product's input in the type that it is multiplied in. On a CPU, that is float32 with the same rounding."""
        row = FORMATS[precision]
        if not (row.is_half and self.target.rounds):
            return self.wide(value)
        narrow = value if self.dtype(value) == row.dtype else self.cast(self.wide(value), row.dtype)
        return self.wide(narrow) if self.target.is_cpu else narrow

    def product(self, x: str, name: str, matrix: StoredMatrix, bias: Array | None, precision: Precision) -> str:
        """[rows, inputs] -> [rows, outputs], in x's type."""
        dtype, is_quantised = self.dtype(x), matrix.format.is_quantised
        biases = [] if bias is None else [self.weight(f"{name}.bias", bias, dtype)]
        if layout := code_layout(matrix, precision, self.target.is_cpu):
            y = self._product_of_codes(x, name, matrix, layout, FORMATS[precision].is_quantised)
            return self.node("Add", y, *biases) if biases else y
        if is_quantised:
            self._widened[f"{name}.weight"] = matrix
        weight = self.weight(f"{name}.weight", matrix.values() if is_quantised else matrix.weight, dtype)
        return self.node("Gemm", x, weight, *biases, transB=1)

    def _product_of_codes(self, x: str, name: str, matrix: StoredMatrix, layout: CodeLayout, rounds: bool) -> str:
        given = {
            key: self.weight(f"{name}.{key}", array, array.dtype if array.dtype == np.uint8 else self.dtype(x))
            for key, array in operands(matrix, layout).items()
        }
        if matrix.order is not None:
            x = self.node("Gather", x, self.weight(f"{name}.order", matrix.order, np.int32), axis=1)
        offsets = given.pop("offsets", None)
        settings = {"K": matrix.inputs, "N": len(matrix), "bits": layout.bits, "block_size": layout.block}
        # At level 4 a CPU rounds x to int8. It scales each row apart, so requests cannot affect each other.
        y = self.node("MatMulNBits", x, *given.values(), accuracy_level=4 if rounds else 0, **settings)
        if not offsets:
            return y
        sums = self.node("ReduceSum", self.node("Reshape", x, [-1, layout.blocks, layout.block]), [2], keepdims=0)
        return self.node("Add", y, self.node("Gemm", sums, offsets, transB=1))

    def transposed_product(self, x: str, name: str, matrix: StoredMatrix) -> str:
        """[rows, outputs] -> [rows, inputs], in float32."""
        return self.node(
            "Gemm", x, self.weight(f"{name}.weight", matrix.values() if matrix.format.is_quantised else matrix.weight)
        )

    def finish(self, opsets: Iterable[tuple[str, int]] = (("", OPSET),)) -> OnnxModel:
        contrib = {_CONTRIB: 1} if any(node.domain == _CONTRIB for node in self.graph.node) else {}
        imports = [helper.make_opsetid(*each) for each in (contrib | dict(opsets)).items()]
        proto = helper.make_model(self.graph, ir_version=_IR_VERSION, opset_imports=imports)
        return OnnxModel(proto, self._weights, self._weight_inputs, self._widened)

    def _noted(self, value: str, dtype: Any) -> str:
        if np.dtype(dtype).itemsize == 2:
            self.halves[value] = np.dtype(dtype)
        return value

    def constant(self, value: Any) -> str:
        if (key := repr(value)) not in self._constants:
            array = np.array(value, np.float32 if np.array(value).dtype.kind == "f" else np.int64)
            self._constants[key] = f"constant_{len(self._constants)}"
            self.graph.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

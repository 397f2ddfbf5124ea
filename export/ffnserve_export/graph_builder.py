"""Writes an ONNX graph node by node, for the stages that are too large to trace."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ffnserve_ir.folder.manifest import SHAPE_NODE

from .frontends.tracing import OPSET

_CONTRIB = "com.microsoft"


class GraphBuilder:
    """A value is its name. In its place, a node takes a float for a float32 constant, and a list or int for int64."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="stage")
        self._constants: dict[str, str] = {}

    def input(self, name: str, *shape: int | str, element: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def weight(self, name: str, dtype: np.dtype[Any], shape: Sequence[int]) -> str:
        """The server supplies it by this name."""
        element = helper.np_dtype_to_tensor_dtype(dtype)
        tensor = self._graph.initializer.add(
            name=name, data_type=element, dims=shape, data_location=TensorProto.EXTERNAL
        )
        tensor.external_data.add(key="location", value="experts")
        return name

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.node_with_outputs(1, operator, *inputs, **attributes)[0]

    def node_with_outputs(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        name = f"{operator}_{len(self._graph.node)}"
        outputs = [f"{name}_{number}" for number in range(count)]
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        label, domain = SHAPE_NODE * (operator == "Shape") + name, _CONTRIB if operator == "MatMulNBits" else ""
        self._graph.node.append(helper.make_node(operator, names, outputs, label, domain=domain, **attributes))
        return outputs

    def cast(self, value: str, dtype: Any) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def columns(self, value: str, start: int, count: int) -> str:
        return self.node("Slice", value, [start], [start + count], [1])

    def finish(self, *shape: int | str) -> bytes:
        """The last node's output becomes `y`."""
        self._graph.node[-1].output[0] = "y"
        self._graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, shape))
        imports = [helper.make_opsetid("", OPSET), helper.make_opsetid(_CONTRIB, 1)]
        return bytes(helper.make_model(self._graph, ir_version=10, opset_imports=imports).SerializeToString())

    def _constant(self, value: Any) -> str:
        if (key := repr(value)) not in self._constants:
            array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
            self._constants[key] = f"constant_{len(self._constants)}"
            self._graph.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

"""An adapter's change to a linear layer, as operations beside it: y = base(x) * scale + B A x + shift.

The base's tensors stay as they are, so that models can share them. The scale is DoRA's, and the shift is any change to
the bias.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .graph import Graph, Node
from .matrix import Array, Matrix
from .operations import Constant, Elementwise, Linear, Operation


class UpdateNames(NamedTuple):
    """The two matrices and the two vectors that may adapt one matrix. Each applies wherever it exists."""

    a: str
    b: str
    scale: str
    shift: str

    @classmethod
    def of(cls, matrix: str) -> "UpdateNames":
        return cls(*(f"{matrix}.lora_{field}" for field in cls._fields))


def with_updates(graph: Graph, tensors: Mapping[str, Array]) -> Graph:
    """Adds the operations for each update in `tensors`. Routed experts take none."""
    return replace(graph, nodes=tuple(each for node in graph.nodes for each in _updated(node, tensors)))


def _updated(node: Node, tensors: Mapping[str, Array]) -> list[Node]:
    if not isinstance(node.op, Linear) or len(node.inputs) > 1:
        return [node]
    names, width, nodes = UpdateNames.of(node.op.weight), node.op.outputs, list[Node]()

    def add(label: str, op: Operation, *inputs: str) -> str:
        nodes.append(Node(f"{node.name}/{label}", op, inputs))
        return nodes[-1].name

    # Of the products that one sum reads, the kernels fuse the last. That must be the base's, whose gate and values are
    # then packed together just as in the base model.
    low_rank = None
    if (first := tensors.get(f"{names.a}.weight")) is not None:
        low_rank = add("b", Linear(names.b, width), add("a", Linear(names.a, len(first)), *node.inputs))
    y = add("base", node.op, *node.inputs)
    if names.scale in tensors:
        y = add("scaled", Elementwise("mul"), y, add("scale", Constant(tensor=names.scale, width=width)))
    if low_rank:
        y = add("sum", Elementwise("add"), y, low_rank)
    if names.shift in tensors:
        add("shifted", Elementwise("add"), y, add("shift", Constant(tensor=names.shift, width=width)))
    return [*nodes[:-1], nodes[-1]._replace(name=node.name)]  # Its readers and tags now mean the adapted result.


class AdaptedMatrix(NamedTuple):
    """scale * W + B A, a row or a column at a time."""

    base: Matrix
    scale: Array | None
    a: Matrix
    b: Matrix

    def row(self, index: int) -> Array:
        change = sum(share * self.a.row(number) for number, share in enumerate(self.b.row(index)))
        return np.asarray(self.base.row(index) * (1 if self.scale is None else self.scale[index]) + change)

    def column(self, index: int) -> Array:
        change = sum(share * self.b.column(number) for number, share in enumerate(self.a.column(index)))
        return np.asarray(self.base.column(index) * (1 if self.scale is None else self.scale) + change)


def adapted(
    name: str, bias: Array | None, matrices: Mapping[str, Matrix], vectors: Mapping[str, Array]
) -> tuple[Matrix, Array | None]:
    """The matrix `name` and its bias as they act, with any update that the other matrices and the vectors hold."""
    names, matrix = UpdateNames.of(name), matrices[name]
    scale, shift = vectors.get(names.scale), vectors.get(names.shift)
    if names.a in matrices:
        matrix = AdaptedMatrix(matrix, scale, matrices[names.a], matrices[names.b])
    if bias is not None and scale is not None:
        bias = bias * scale
    if shift is not None:
        bias = shift if bias is None else bias + shift
    return matrix, bias

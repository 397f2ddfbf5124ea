"""A layer's tensors as the kernels read them. Each is copied once, however many programs and models use it."""

from collections.abc import Hashable, Sequence
from functools import partial
from weakref import WeakValueDictionary

from ffnserve_ir import operations as ops
from ffnserve_ir.graph import Graph, Node
from ffnserve_ir.low_rank import adapted
from ffnserve_ir.matrix import Array, Matrix, shaped
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import WeightFormat

from ..device import MatrixReader
from .codegen.compiler import Compiler
from .codegen.memory import owned
from .matmul.linear import Linear

# The filled matrices of every loaded model, by their content. None is written again, and each goes with its last model.
_SHARED: WeakValueDictionary[Hashable, Linear] = WeakValueDictionary()


class Weights:
    """Its methods raise ValueError if a tensor has another shape than the graph implies: kernels check no bounds."""

    def __init__(self, compiler: Compiler, threads: int, tensors: Tensors) -> None:
        self._compiler, self._threads, self._tensors = compiler, threads, tensors
        self._arrays: dict[tuple[str, tuple[int, ...]], Array] = {}
        self._linears: dict[tuple[tuple[str, ...], int, int, int], Linear] = {}
        self._unfilled: list[tuple[Hashable | None, Linear]] = []
        self._an_expert: Tensors | None = None

    def vector(self, name: str | None, *shape: int) -> Array | None:
        if name is not None and (name, shape) not in self._arrays:
            self._arrays[name, shape] = owned(shaped(self._tensors.own, name, *shape))
        return None if name is None else self._arrays[name, shape]

    def bias(self, name: str | None, width: int) -> Array | None:
        is_there = (f"{name}.bias", (width,)) in self._arrays or self._tensors.bias(name, width) is not None
        return self.vector(f"{name}.bias", width) if is_there else None

    def spatial(self, op: ops.Spatial) -> tuple[Array, Array | None]:
        weight = self.vector(f"{op.weight}.weight", op.length, op.length)
        assert weight is not None
        return weight, self.bias(op.weight, op.length)

    def pack_together(self, graph: Graph, first: Node, second: Node) -> bool:
        if not (isinstance(first.op, ops.Linear) and isinstance(second.op, ops.Linear)):
            return False
        if (
            (first.inputs, first.op.weigh, first.op.precision) != (second.inputs, second.op.weigh, second.op.precision)
            or first.op.transposed
            or second.op.transposed
        ):
            return False
        if held := self._holding(graph, first) or self._holding(graph, second):
            return held.names == (first.op.weight, second.op.weight)
        stored = self._format(graph, first)
        return stored == self._format(graph, second) and not stored.is_reordered

    def linear(self, graph: Graph, nodes: Sequence[Node]) -> Linear:
        """New matrices stay empty until `finish`. A matrix that is held already may lie beside another."""
        names = tuple(node.op.weight for node in nodes if isinstance(node.op, ops.Linear))
        result, inputs = graph.types[nodes[0].name], graph.types[nodes[0].inputs[0]].width
        if held := self._holding(graph, nodes[0]):
            return held
        key = names, result.width, inputs, result.experts
        contents = [self._tensors.identity(name, bool(result.experts)) for name in names]
        identity = (self._compiler, self._threads, key, *contents) if all(contents) else None
        if (linear := _SHARED.get(identity)) is None:
            linear = Linear(self._compiler, self._threads, self._format(graph, nodes[0]), *key)
            self._unfilled.append((identity, linear))
        self._linears[key] = linear
        return linear

    def finish(self) -> None:
        """Fills the new matrices, and lets the tensors go. Later graphs can use only what is held."""
        for _, linear in self._unfilled:
            if not linear.experts:
                linear.fill(0, self._tensors)
        # Experts that are shared are read too, or a damaged folder would load only while another model did.
        for number in range(max((linear.experts for linear in self._linears.values()), default=0)):
            if tensors := self._tensors.of_expert(number):
                for _, linear in self._unfilled:
                    if linear.experts:
                        linear.fill(number, tensors)
        _SHARED.update({identity: linear for identity, linear in self._unfilled if identity})
        self._tensors, self._an_expert, self._unfilled = Tensors({}), None, []

    def readers(self) -> dict[tuple[str, bool], MatrixReader]:
        return {
            (name, bool(linear.experts)): partial(linear.unpacked, side)
            if linear.experts
            else partial(self._read, name)
            for linear in self._linears.values()
            for side, name in enumerate(linear.names)
        }

    def _read(self, name: str, _: int) -> tuple[Matrix, Array | None]:
        """A dense matrix and its bias, with any adapter's update."""
        dense = [linear for linear in self._linears.values() if not linear.experts]
        held = {key: linear.unpacked(side, 0) for linear in dense for side, key in enumerate(linear.names)}
        vectors = {key: vector for (key, _), vector in self._arrays.items()}
        return adapted(name, held[name][1], {key: matrix for key, (matrix, _) in held.items()}, vectors)

    def _holding(self, graph: Graph, node: Node) -> Linear | None:
        assert isinstance(node.op, ops.Linear)
        result, sides = graph.types[node.name], (node.op.outputs, graph.types[node.inputs[0]].width)
        shape = (*(sides[::-1] if node.op.transposed else sides), result.experts)
        found = (each for key, each in self._linears.items() if node.op.weight in key[0] and key[1:] == shape)
        return next(found, None)

    def _format(self, graph: Graph, node: Node) -> WeightFormat:
        assert isinstance(node.op, ops.Linear)
        tensors = self._tensors
        if experts := graph.types[node.name].experts:
            tensors = self._an_expert = self._an_expert or next(filter(None, map(tensors.of_expert, range(experts))))
        return tensors.matrix(node.op.weight, node.op.outputs, graph.types[node.inputs[0]].width).format

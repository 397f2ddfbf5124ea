"""A layer as a list of operations over named values, with tags on the values that requests can ask about."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .operations import Constant, Elementwise, Opaque, Operation, Route, Type
from .routing import Routing

# A neuron's index travels as a float32, which counts exactly up to here.
_MAX_NEURONS = 1 << 24


class Node(NamedTuple):
    name: str  # This names its result too.
    op: Operation
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Hidden:
    """A run of neurons. Neuron i reads by row i of `up` and `gate`, and writes by column i of `down`."""

    value: str
    up: str | None = None  # The matrices are None if the neurons have no plain weights.
    gate: str | None = None
    down: str | None = None


class Mixture(NamedTuple):
    """The sizes of a mixture of experts. The shared experts' neurons follow the routed ones."""

    choices: str  # This is the value that `Route` gives.
    routing: Routing
    experts: int
    top_k: int
    d_ff: int
    d_shared: int

    def locate(self, neuron: int) -> tuple[int, int]:
        """The expert that has this neuron, and its place there. The shared experts count as one more expert."""
        expert = min(neuron // self.d_ff, self.experts)
        return expert, neuron - expert * self.d_ff


@dataclass(frozen=True)
class Graph:
    """Each node follows those that it reads. Making one raises ValueError unless all their types fit."""

    d_in: int
    nodes: tuple[Node, ...]
    output: str
    mlp: tuple[str, str] | None = None  # These are the input and the output of the part `mlp`.
    hidden: tuple[Hidden, ...] = ()
    input: str = "x"

    def __post_init__(self) -> None:
        if not {self.output, *(self.mlp or ()), *(each.value for each in self.hidden)} <= self.types.keys():
            raise ValueError("its output or a tag names no value")
        routes = sum(isinstance(node.op, Route) for node in self.nodes)
        if routes > 1 or any(self.types[each.value].pairs for each in self.hidden[1:]):
            raise ValueError("it has more than one mixture of experts")
        if self.types[self.output].pairs or self.types[self.output].is_constant or self.output == self.input:
            raise ValueError("its output is not a computed row for each token")
        if self.d_hidden > _MAX_NEURONS:
            raise ValueError(f"it has {self.d_hidden} neurons, and at most {_MAX_NEURONS} are allowed")

    @cached_property
    def types(self) -> dict[str, Type]:
        types = {self.input: Type(self.d_in)}
        for node in self.nodes:
            add_type(types, node)
        return types

    @property
    def d_out(self) -> int:
        return self.types[self.output].width

    @cached_property
    def d_hidden(self) -> int:
        return sum(self.neurons(each) for each in self.hidden)

    @property
    def mixes_tokens(self) -> bool:
        return any(node.op.mixes_tokens for node in self.nodes)

    @property
    def is_pooled(self) -> bool:
        return self.types[self.output].is_pooled

    @cached_property
    def mixture(self) -> Mixture | None:
        for name, op, _ in self.nodes:
            if isinstance(op, Route) and self.hidden and (routed := self.types[self.hidden[0].value]).pairs:
                d_shared = self.d_hidden - routed.experts * routed.width
                return Mixture(name, op.routing, routed.experts, op.top_k, routed.width, d_shared)
        return None

    def neurons(self, hidden: Hidden) -> int:
        return self.types[hidden.value].width * (self.types[hidden.value].experts or 1)

    def ancestors(self, names: Iterable[str], stop: Iterable[str] = ()) -> tuple[Node, ...]:
        """The nodes that compute these values from those in `stop`, in their order."""
        wanted, known, found = set(names), set(stop), []
        for node in reversed(self.nodes):
            if node.name in wanted and node.name not in known:
                wanted.update(node.inputs)
                found.append(node)
        return tuple(reversed(found))


class GraphBuilder:
    """Collects nodes. A value is its name, and `apply` takes a plain number for a constant.

    builder = GraphBuilder(d_in=8)
    hidden = builder.apply("relu", builder.add(Linear("up_proj", 32), "x"))
    graph = builder.finish(builder.add(Linear("down_proj", 8), hidden), hidden=[Hidden(hidden)])
    """

    def __init__(self, d_in: int) -> None:
        self.nodes: dict[str, Node] = {}
        self.types = {"x": Type(d_in)}

    def add(self, op: Operation, *inputs: str) -> str:
        label = op.function if isinstance(op, Elementwise) else type(op).__name__.lower()
        node = Node(f"{label}_{len(self.nodes)}", op, inputs)
        add_type(self.types, node)
        self.nodes[node.name] = node
        return node.name

    def apply(self, function: str, *arguments: str | float) -> str:
        inputs = [each if isinstance(each, str) else self.add(Constant(float(each))) for each in arguments]
        return self.add(Elementwise(function), *inputs)

    def width(self, value: str) -> int:
        return self.types[value].width

    def finish(self, output: str, mlp: tuple[str, str] | None = None, hidden: Iterable[Hidden] = ()) -> Graph:
        """Nodes that the output does not need are left out."""
        whole = Graph(self.width("x"), tuple(self.nodes.values()), output)
        return Graph(whole.d_in, whole.ancestors([output]), output, mlp, tuple(hidden))


def add_type(types: dict[str, Type], node: Node) -> None:
    if node.name in types or not types.keys() >= set(node.inputs):
        raise ValueError(f"its node {node.name} comes twice, or reads a value that is not there yet")
    inputs = [types[name] for name in node.inputs]
    try:
        is_pooled = any(each.is_pooled for each in inputs)
        types[node.name] = _pooled_result(node.op, inputs) if is_pooled else node.op.result(*inputs)
    except ValueError as error:
        raise ValueError(f"its node {node.name} is not valid: {error}") from error
    if types[node.name].width < 1:
        raise ValueError(f"its node {node.name} has no width")


def _pooled_result(op: Operation, inputs: list[Type]) -> Type:
    """After pooling, an operation takes each sequence's row as it would a token's."""
    if op.mixes_tokens or isinstance(op, Route | Opaque) or not all(x.is_pooled or x.is_constant for x in inputs):
        raise ValueError("it cannot take a pooled row")
    return op.result(*(each._replace(is_pooled=False) for each in inputs))._replace(is_pooled=True)

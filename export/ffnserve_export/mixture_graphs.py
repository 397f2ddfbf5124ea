"""The stages of a mixture of experts. docs/format.md says what passes between them.

A token and one of its chosen experts make a pair. The pairs are sorted by expert and split, so each expert multiplies
only its own rows, and one that has none does nothing. onnxruntime's MoE operator is not used: it hides the neurons, so
reading or editing them would need a second copy of every expert.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from ffnserve_ir.formula import Formula
from ffnserve_ir.mixture import Mixture
from ffnserve_ir.weight_formats import FP32, WeightFormat

from .graph_builder import GraphBuilder

# The type and the shape of each of an expert's tensors.
Tensors = Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]

_ACTIVATIONS: dict[str, Callable[[GraphBuilder, str], str]] = {
    "relu": lambda graph, x: graph.node("Relu", x),
    "relu2": lambda graph, x: graph.node("Mul", graph.node("Relu", x), graph.node("Relu", x)),
    "gelu": lambda graph, x: graph.node("Gelu", x),
    "gelu_tanh": lambda graph, x: graph.node("Gelu", x, approximate="tanh"),
    "quick_gelu": lambda graph, x: _swish(graph, x, 1.702),
    "silu": lambda graph, x: graph.node("Mul", x, graph.node("Sigmoid", x)),
}


class MixtureGraphs:
    def __init__(self, mixture: Mixture, formula: Formula, d_model: int, routed: Tensors, shared: Tensors) -> None:
        self._mixture, self._formula, self._d_model = mixture, formula, d_model
        self._routed, self._shared = routed, shared
        self._top_k, self._count = mixture.top_k, len(mixture.experts)

    def up(self, precision: WeightFormat, for_cpu: bool) -> bytes:
        graph, mixture = GraphBuilder(), self._mixture
        x = graph.input("x", "tokens", self._d_model + mixture.choice_width)
        rows, choice = graph.columns(x, 0, self._d_model), graph.columns(x, self._d_model, mixture.choice_width)
        order, counts = self._sort_pairs(graph, choice)
        inputs = graph.node("Gather", rows, graph.node("Div", order, self._top_k))
        if mixture.routing.weigh_inputs:
            weights = graph.node("Reshape", graph.columns(choice, self._top_k, self._top_k), [-1, 1])
            inputs = graph.node("Mul", inputs, graph.node("Gather", weights, order))
        products = _Products(graph, precision, for_cpu)
        names = ("gate_proj", "up_proj") if self._formula.gated else ("up_proj",)
        split = products.split(inputs, counts, self._count)
        hidden = self._activate(graph, [products.routed(name, split, self._routed, self._d_model) for name in names])
        parts = [graph.node("Reshape", _unsort(graph, hidden, order), [-1, self._top_k * mixture.d_ff])]
        if mixture.d_shared:
            sides = [products.shared(name, rows, self._shared, self._d_model) for name in names]
            parts.append(self._activate(graph, sides))
        graph.node("Concat", *parts, choice, axis=1)
        return graph.finish("tokens", mixture.hidden_width)

    def down(self, precision: WeightFormat, for_cpu: bool) -> bytes:
        graph, mixture, top_k = GraphBuilder(), self._mixture, self._top_k
        routed, shared, choice = self._take_hidden(graph)
        order, counts = self._sort_pairs(graph, choice)
        products = _Products(graph, precision, for_cpu)
        inputs = graph.node("Gather", graph.node("Reshape", routed, [-1, mixture.d_ff]), order)
        outputs = products.routed("down_proj", products.split(inputs, counts, self._count), self._routed, mixture.d_ff)
        outputs = graph.node("Reshape", _unsort(graph, outputs, order), [-1, top_k, self._d_model])
        weights = graph.node("Unsqueeze", graph.columns(choice, top_k, top_k), [1])
        if mixture.routing.weigh_inputs:
            weights = graph.node("Add", graph.node("Mul", weights, 0.0), 1.0)
        y = graph.node("Squeeze", graph.node("MatMul", weights, outputs), [1])
        if shared:
            shared = products.shared("down_proj", shared, self._shared, mixture.d_shared)
            graph.node("Add", y, graph.node("Mul", shared, graph.columns(choice, 2 * top_k, 1)))
        return graph.finish("tokens", self._d_model)

    def edit(self) -> bytes:
        """Only the chosen experts' neurons are taken back from the whole hidden layer, so other edits are lost."""
        graph, mixture = GraphBuilder(), self._mixture
        routed, shared, choice = self._take_hidden(graph)
        places, values = graph.input("places", "edits", element=TensorProto.INT64), graph.input("values", "edits")
        whole, neurons = self._spread(graph, routed, shared, choice)
        changed = graph.node("ScatterElements", graph.node("Reshape", whole, [-1]), places, values)
        whole = graph.node("Reshape", changed, [-1, mixture.d_hidden])
        parts = [graph.node("GatherElements", whole, neurons, axis=1)]
        if shared:
            parts.append(graph.columns(whole, self._count * mixture.d_ff, mixture.d_shared))
        graph.node("Concat", *parts, choice, axis=1)
        return graph.finish("tokens", mixture.hidden_width)

    def spread(self) -> bytes:
        graph = GraphBuilder()
        whole, _ = self._spread(graph, *self._take_hidden(graph))
        graph.node("Identity", whole)
        return graph.finish("tokens", self._mixture.d_hidden)

    def choices(self) -> bytes:
        graph, top_k = GraphBuilder(), self._top_k
        x = graph.input("x", "tokens", self._d_model + self._mixture.choice_width)
        halves = graph.node("Reshape", graph.columns(x, self._d_model, 2 * top_k), [-1, 2, top_k])
        graph.node("Reshape", graph.node("Transpose", halves, perm=[0, 2, 1]), [-1, 2 * top_k])
        return graph.finish("tokens", 2 * top_k)

    def _take_hidden(self, graph: GraphBuilder) -> tuple[str, str | None, str]:
        """The input's three parts: the chosen experts' neurons, the shared experts' if any, and the choice."""
        mixture, width = self._mixture, self._top_k * self._mixture.d_ff
        x = graph.input("x", "tokens", mixture.hidden_width)
        shared = graph.columns(x, width, mixture.d_shared) if mixture.d_shared else None
        return graph.columns(x, 0, width), shared, graph.columns(x, width + mixture.d_shared, mixture.choice_width)

    def _sort_pairs(self, graph: GraphBuilder, choice: str) -> tuple[str, str]:
        """The pairs' numbers in the order of their experts, and how many each expert has."""
        experts = graph.node("Reshape", graph.columns(choice, 0, self._top_k), [-1])
        _, order = graph.node_with_outputs(2, "TopK", experts, graph.node("Shape", experts), largest=0)
        is_taken = graph.node(
            "Equal", graph.cast(graph.node("Unsqueeze", experts, [1]), np.int64), [*range(self._count)]
        )
        return order, graph.cast(graph.node("ReduceSum", graph.cast(is_taken, np.float32), [0], keepdims=0), np.int64)

    def _spread(self, graph: GraphBuilder, routed: str, shared: str | None, choice: str) -> tuple[str, str]:
        """The whole hidden layer, with zeros for the experts that were not chosen, and the chosen neurons' indices."""
        d_ff = self._mixture.d_ff
        experts = graph.node("Unsqueeze", graph.cast(graph.columns(choice, 0, self._top_k), np.int64), [2])
        neurons = graph.node("Add", graph.node("Mul", experts, d_ff), [*range(d_ff)])
        neurons = graph.node("Reshape", neurons, [-1, self._top_k * d_ff])
        # A row whose router overflowed has NaN for its weights, and so for these zeros.
        zero = graph.node("Mul", graph.columns(choice, self._top_k, 1), 0.0)
        zeros = graph.node("Expand", zero, [1, self._count * d_ff])
        whole = graph.node("ScatterElements", zeros, neurons, routed, axis=1)
        return graph.node("Concat", whole, shared, axis=1) if shared else whole, neurons

    def _activate(self, graph: GraphBuilder, sides: list[str]) -> str:
        if clamp := self._formula.clamp:
            gate = _swish(graph, graph.node("Min", sides[0], clamp.limit), clamp.alpha)
            return graph.node(
                "Mul", gate, graph.node("Add", graph.node("Clip", sides[1], -clamp.limit, clamp.limit), 1.0)
            )
        hidden = _ACTIVATIONS[self._formula.activation](graph, sides[0])
        return graph.node("Mul", hidden, sides[1]) if self._formula.gated else hidden


class _Products:
    """Multiplies by experts' matrices in the precision's own arithmetic. What goes in and comes out is float32."""

    def __init__(self, graph: GraphBuilder, precision: WeightFormat, for_cpu: bool) -> None:
        self._graph, self._precision = graph, precision
        self._dtype = precision.dtype if precision.is_half and not for_cpu else FP32.dtype

    def split(self, rows: str, counts: str, experts: int) -> list[str]:
        return self._graph.node_with_outputs(experts, "Split", self._narrowed(rows), counts)

    def routed(self, name: str, split: list[str], tensors: Tensors, inputs: int) -> str:
        products = [
            self._product(f"experts.{number}.", name, rows, tensors, inputs) for number, rows in enumerate(split)
        ]
        return self._widened(self._graph.node("Concat", *products, axis=0))

    def shared(self, name: str, rows: str, tensors: Tensors, inputs: int) -> str:
        return self._widened(self._product("shared.", name, self._narrowed(rows), tensors, inputs))

    def _product(self, prefix: str, name: str, rows: str, tensors: Tensors, inputs: int) -> str:
        graph, precision = self._graph, self._precision

        def weights(*kinds: str) -> list[str]:
            keys = [f"{name}.{kind}" for kind in kinds if f"{name}.{kind}" in tensors]
            found = [(graph.weight(prefix + key, *tensors[key]), tensors[key][0]) for key in keys]
            # onnxruntime does these casts once, at load.
            return [
                each if dtype in (self._dtype, np.uint8) else graph.cast(each, self._dtype) for each, dtype in found
            ]

        if not precision.is_integer:
            return graph.node("Gemm", rows, *weights("weight", "bias"), transB=1)
        sizes = {
            "K": inputs,
            "N": tensors[f"{name}.weight"][1][0],
            "bits": precision.bits,
            "block_size": precision.group,
        }
        product = graph.node("MatMulNBits", rows, *weights("weight", "scales", "zeros"), accuracy_level=4, **sizes)
        return graph.node("Add", product, *bias) if (bias := weights("bias")) else product

    def _narrowed(self, rows: str) -> str:
        return rows if self._dtype == FP32.dtype else self._graph.cast(rows, self._dtype)

    def _widened(self, rows: str) -> str:
        return rows if self._dtype == FP32.dtype else self._graph.cast(rows, FP32.dtype)


def _swish(graph: GraphBuilder, x: str, factor: float) -> str:
    return graph.node("Mul", x, graph.node("Sigmoid", graph.node("Mul", x, factor)))


def _unsort(graph: GraphBuilder, rows: str, order: str) -> str:
    """Puts sorted pairs' rows back in the order of their tokens."""
    return graph.node("ScatterND", rows, graph.node("Unsqueeze", order, [1]), rows)

"""Turns a graph's nodes into ONNX's. Every value is [tokens, width], with any sequences back to back."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from ffnserve_ir import operations as ops
from ffnserve_ir.graph import Graph, Node
from ffnserve_ir.matrix import shaped
from ffnserve_ir.tensors import Tensors

from .builder import OnnxBuilder, OnnxModel, Target
from .experts import Choices, route
from .functions import apply

_LARGEST = float(np.finfo(np.float32).max)
_UNSEEN = -_LARGEST


def standard_model(graph: Graph, tensors: Tensors, is_sequence: bool) -> OnnxModel:
    """A whole layer from `x` to `y`, in float32, for any runtime. Its sequences have no padding."""
    builder, axes = (
        OnnxBuilder(Target(is_cpu=True, rounds=False)),
        ["sequences", "tokens"] if is_sequence else ["tokens"],
    )
    x = builder.input("x", [*axes, graph.d_in])
    shape = builder.node("Shape", x, end=2) if is_sequence else None
    rows = builder.node("Reshape", x, [-1, graph.d_in]) if shape else x
    y = Lowering(builder, graph.types, tensors, shape).run(graph.nodes, {graph.input: rows})[graph.output]
    if shape and not graph.is_pooled:
        y = builder.node("Reshape", y, builder.node("Concat", shape, [graph.d_out], axis=0))
    builder.output("y", y, [*axes[: 1 if graph.is_pooled else 2], graph.d_out])
    return builder.finish()


class Lowering:
    def __init__(
        self, builder: OnnxBuilder, types: Mapping[str, ops.Type], tensors: Tensors, shape: str | None = None
    ) -> None:
        """`shape` is the batch's sequences and tokens. Without it, a model that mixes tokens takes the input `mask`."""
        self._builder, self._op, self._types, self._tensors = builder, builder.node, types, tensors
        self._given_shape = shape
        self._values: dict[str, str] = {}
        self._choices: dict[str, Choices] = {}
        self._dispatched: dict[tuple[str, bool], str] = {}

    def run(self, nodes: Iterable[Node], inputs: Mapping[str, str]) -> dict[str, str]:
        """ONNX's name for each value."""
        self._values |= inputs
        for node in nodes:
            self._values[node.name] = self._lower(node, *(self._values[name] for name in node.inputs))
        return self._values

    def _lower(self, node: Node, *inputs: str) -> str:
        builder, op, width = self._builder, self._op, self._types[(node.inputs or [node.name])[0]].width
        match node.op:
            case ops.Constant(value, name):
                return self._vector(name, width) if name else builder.constant(float(value))
            case ops.Elementwise(function):
                return apply(builder, function, *inputs)
            case ops.Linear():
                return self._linear(node, node.op, inputs[0])
            case ops.Slice(start, stop):
                return op("Slice", *inputs, [start], [stop], [1])
            case ops.Spatial():
                return self._spatial(node.op, inputs[0], width)
            case ops.Positions():
                return self._positions(node.op)
        x, *others = map(builder.wide, inputs)
        match node.op:
            case ops.Norm(kind, eps, name):
                gain = self._vector(f"{name}.weight", width) if name else builder.constant([1.0] * width)
                bias = [] if self._tensors.bias(name, width) is None else [self._vector(f"{name}.bias", width)]
                if kind == "layer":
                    return op("LayerNormalization", x, gain, *bias, epsilon=float(eps))
                y = op("RMSNormalization", x, gain, epsilon=float(eps))
                return op("Add", y, *bias) if bias else y
            case ops.Sum():
                return op(
                    "ReduceSum", op("Reshape", x, [-1, self._types[node.name].pairs or 1, width]), [2], keepdims=0
                )
            case ops.Softmax(log):
                return op("LogSoftmax" if log else "Softmax", x)
            case ops.Concat():
                return op("Concat", x, *others, axis=1)
            case ops.TopK(keep, groups):
                grouped = op("Reshape", x, [-1, width // groups])
                kept = self._largest(grouped, [keep])
                values = op("GatherElements", grouped, kept, axis=1)
                return op("Reshape", op("ScatterElements", op("Mul", grouped, 0.0), kept, values, axis=1), [-1, width])
            case ops.Route(_, _, name):
                return route(builder, x, node.op, width, self._vector(name, width) if name else None)
            case ops.Dispatch(weigh):
                return self._choices_of(node).repeat(x, width, weigh)
            case ops.Combine(weigh):
                return self._choices_of(node).combine(x, width, weigh)
            case ops.Spread():
                return self._choices_of(node).spread(x, width)
            case ops.Attention():
                return self._attention(node, node.op, x, *others)
            case ops.Pool(kind):
                return self._pool(kind, x, width)
            case ops.Edit():
                return self._edit(node, node.op, x)
            case ops.Read():
                return self._read(x)
        raise ValueError(f"its node {node.name} has no form in ONNX")

    def _vector(self, name: str, width: int) -> str:
        return self._builder.weight(name, self._tensors.vector(name, width))

    def _choices_of(self, node: Node) -> Choices:
        if (name := node.inputs[1]) not in self._choices:
            self._choices[name] = Choices(self._builder, self._values[name], self._types[name])
        return self._choices[name]

    def _linear(self, node: Node, linear: ops.Linear, x: str) -> str:
        builder, kind, name = self._builder, self._types[node.inputs[0]], linear.weight

        def product(tensors: Tensors, prefix: str, rows: str) -> str:
            if linear.transposed:
                # Gradients are often too small for 16 bits, so a rounded matrix is widened under a second name.
                label = prefix + name + ("" if linear.precision == "fp32" else "/widened")
                return builder.transposed_product(rows, label, tensors.matrix(name, kind.width, linear.outputs))
            matrix = tensors.matrix(name, linear.outputs, kind.width)
            return builder.product(rows, prefix + name, matrix, tensors.bias(name, linear.outputs), linear.precision)

        def of_expert(number: int, rows: str) -> str | None:
            tensors = self._tensors.of_expert(number)
            return tensors and product(tensors, f"experts.{number}.", rows)

        precision = "fp32" if linear.transposed else linear.precision
        if len(node.inputs) == 1:
            return builder.rounded(product(self._tensors, "", builder.rounded(x, precision)), precision)
        choices, key = self._choices_of(node), (x, linear.weigh)
        if key not in self._dispatched:
            self._dispatched[key] = choices.dispatch(x, kind, linear.weigh)
        pairs = builder.rounded(self._dispatched[key], precision)
        return builder.rounded(choices.multiply(pairs, linear.outputs, of_expert), precision)

    @cached_property
    def _mask(self) -> str | None:
        return None if self._given_shape else self._builder.input("mask", ["sequences", "length"], bool)

    @cached_property
    def _shape(self) -> str:
        return self._given_shape or self._op("Shape", self._mask)

    def _as_sequences(self, x: str, width: int) -> str:
        return self._op("Reshape", x, self._op("Concat", self._shape, [width], axis=0))

    def _spatial(self, spatial: ops.Spatial, x: str, width: int) -> str:
        builder, op, name, longest = self._builder, self._op, spatial.weight, spatial.length
        x, length = self._as_sequences(x, width), op("Slice", self._shape, [1], [2])
        if self._mask:
            x = op("Where", op("Unsqueeze", self._mask, [2]), builder.wide(x), 0.0)
        x = builder.rounded(x, spatial.precision)
        weight = shaped(self._tensors.own, f"{name}.weight", longest, longest)
        matrix = builder.weight(f"{name}.weight", weight, builder.dtype(x))
        y = op("MatMul", op("Slice", matrix, [0, 0], op("Concat", length, length, axis=0)), x)
        if (bias := self._tensors.bias(name, longest)) is not None:
            biases = op("Slice", builder.weight(f"{name}.bias", bias, builder.dtype(x)), [0], length)
            y = op("Add", y, op("Unsqueeze", biases, [1]))
        return builder.rounded(op("Reshape", y, [-1, width]), spatial.precision)

    def _attention(self, node: Node, attention: ops.Attention, *inputs: str) -> str:
        op, widths = self._op, [self._types[name].width for name in node.inputs]
        query, key, value = map(self._as_sequences, inputs, widths)
        scores = op("MatMul", op("Mul", query, float(attention.scale)), op("Transpose", key, perm=[0, 2, 1]))
        if attention.causal:
            positions = op("Range", 0, op("Gather", self._shape, 1), 1)
            scores = op("Where", op("LessOrEqual", positions, op("Unsqueeze", positions, [1])), scores, _UNSEEN)
        if self._mask:
            scores = op("Where", op("Unsqueeze", self._mask, [1]), scores, _UNSEEN)
            value = op("Where", op("Unsqueeze", self._mask, [2]), value, 0.0)
        return op("Reshape", op("MatMul", op("Softmax", scores), value), [-1, widths[2]])

    def _positions(self, positions: ops.Positions) -> str:
        op, name, width = self._op, positions.tensor, positions.width
        table = self._builder.weight(name, shaped(self._tensors.own, name, positions.length, width))
        rows = op("Slice", table, [0], op("Slice", self._shape, [1], [2]))
        return op("Reshape", op("Expand", rows, op("Concat", self._shape, [width], axis=0)), [-1, width])

    def _pool(self, kind: str, x: str, width: int) -> str:
        op, cast, x = self._op, self._builder.cast, self._as_sequences(x, width)
        if kind == "first" or (kind == "last" and not self._mask):
            return op("Gather", x, 0 if kind == "first" else -1, axis=1)
        if not self._mask:
            return op(f"Reduce{kind.title()}", x, [1], keepdims=0)
        chosen, lengths = self._mask, op("ReduceSum", cast(self._mask, np.float32), [1])
        if kind == "last":
            places = op("Range", 1, op("Add", op("Gather", self._shape, 1), 1), 1)
            chosen = op("Equal", places, cast(lengths, np.int64))
        chosen = op("Unsqueeze", chosen, [2])
        total = op("ReduceSum", op("Where", chosen, x, 0.0), [1], keepdims=0)
        if kind == "max":  # CUDA's ReduceMax needs cuDNN. TopK may pass over a NaN, which the total keeps.
            peaks = self._builder.node_with_outputs(2, "TopK", op("Where", chosen, x, _UNSEEN), [1], axis=1)[0]
            return op("Add", op("Reshape", peaks, [-1, width]), op("Mul", total, 0.0))
        return op("Div", total, lengths) if kind == "mean" else total

    @cached_property
    def _edits(self) -> tuple[str, str, str]:
        """Their places, factors and offsets."""
        builder, op = self._builder, self._op
        places, changes = builder.input("places", ["edits"], np.int64), builder.input("changes", ["edits", 2])
        return places, op("Gather", changes, 0, axis=1), op("Gather", changes, 1, axis=1)

    def _edit(self, node: Node, edit: ops.Edit, x: str) -> str:
        """A spare value in front of the rows takes the edits of other neurons, and of experts that were not chosen."""
        op, cast, kind = self._op, self._builder.cast, self._types[node.name]
        places, factors, offsets = self._edits
        offsets = offsets if edit.offsets else op("Mul", offsets, 0.0)
        tokens = op("Div", places, edit.total)
        # Shifted by one width, a neuron before `first` is in run 0 or below, however the division rounds.
        neurons = op("Sub", op("Sub", places, op("Mul", tokens, edit.total)), edit.first - kind.width)
        runs = op("Div", neurons, kind.width)
        held = op("Gather", self._choices_of(node).experts, tokens) if kind.pairs else [0]
        matches = cast(op("Equal", op("Unsqueeze", op("Sub", runs, 1), [1]), held), np.float32)
        slots = op("Mul", matches, [float(slot) for slot in range(kind.pairs or 1)])
        slot, is_held = (cast(op("ReduceSum", each, [1], keepdims=0), np.int64) for each in (slots, matches))
        row_start = op("Add", op("Mul", tokens, kind.token_values), op("Mul", op("Sub", slot, runs), kind.width))
        index = op("Mul", op("Add", op("Add", row_start, neurons), 1), is_held)
        flat = op("Concat", [0.0], op("Reshape", x, [-1]), axis=0)
        scaled = op("Add", op("Mul", op("Gather", flat, index), factors), offsets)
        changed = op("ScatterElements", flat, index, op("Where", op("Equal", factors, 0.0), offsets, scaled))
        return op("Reshape", op("Slice", changed, [1], [1 << 62]), [-1, kind.token_values])

    def _largest(self, x: str, count: str | list[int]) -> str:
        """The indices of the values of greatest size. Given a NaN, CUDA's TopK may name one outside the row."""
        sizes = self._op("Abs", x)
        finite = self._op("Where", self._op("Less", sizes, _LARGEST), sizes, _LARGEST)
        return self._builder.node_with_outputs(2, "TopK", finite, count)[1]

    def _read(self, x: str) -> str:
        builder, op = self._builder, self._op
        chosen = builder.input("chosen", ["tokens", "count"], np.int64)
        indices = op("Where", op("Less", chosen, 0), self._largest(x, op("Shape", chosen, start=1)), chosen)
        halves = builder.cast(indices, np.float32), op("GatherElements", x, indices, axis=1)
        return op("Concat", *(op("Unsqueeze", half, [2]) for half in halves), axis=2)

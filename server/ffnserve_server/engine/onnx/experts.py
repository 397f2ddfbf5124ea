"""Routing and experts in ONNX. A value of pairs is [tokens, top_k * width], with each token's heaviest expert first.

A product sorts the pairs by expert and splits them, so each expert multiplies only its own rows, and one that has none
does nothing. onnxruntime's MoE operator is not used: it hides the neurons, and has only some of the rules.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ffnserve_ir.operations import Route, Type

from .builder import OnnxBuilder
from .functions import apply


class Choices:
    """What `Route` gave, taken apart when it is first needed."""

    def __init__(self, builder: OnnxBuilder, value: str, kind: Type) -> None:
        self._builder, self._op, self._value = builder, builder.node, value
        self.top_k, self._count = kind.width // 2, kind.experts

    @cached_property
    def experts(self) -> str:
        """[tokens, top_k] in int64"""
        return self._builder.cast(self._op("Slice", self._value, [0], [2 * self.top_k], [1], [2]), np.int64)

    @cached_property
    def weights(self) -> str:
        """[tokens, top_k]"""
        return self._op("Slice", self._value, [1], [2 * self.top_k], [1], [2])

    @cached_property
    def _sorted(self) -> tuple[str, str, str]:
        """The pairs in the order of their experts, each pair's place in that order, and each expert's count."""
        op, cast = self._op, self._builder.cast
        flat = op("Reshape", self.experts, [-1])
        _, order = self._builder.node_with_outputs(2, "TopK", cast(flat, np.float32), op("Shape", flat), largest=0)
        places = op("ScatterElements", order, order, op("Range", 0, op("Squeeze", op("Shape", flat)), 1))
        is_taken = cast(op("Equal", op("Unsqueeze", flat, [1]), [*range(self._count)]), np.float32)
        return order, places, cast(op("ReduceSum", is_taken, [0], keepdims=0), np.int64)

    def dispatch(self, x: str, kind: Type, weigh: bool) -> str:
        """Rows or pairs -> [pairs, width], sorted by expert"""
        op, order = self._op, self._sorted[0]
        if kind.pairs:
            return op("Gather", op("Reshape", x, [-1, kind.width]), order)
        rows = op("Gather", x, op("Div", order, self.top_k))
        weights = op("Gather", op("Reshape", self.weights, [-1, 1]), order) if weigh else None
        return op("Mul", self._builder.wide(rows), weights) if weights else rows

    def multiply(self, pairs: str, outputs: int, product: Callable[[int, str], str | None]) -> str:
        """`product` takes an expert's number and its rows. It gives None for one that is left out, and so has none."""
        op, (_, places, counts) = self._op, self._sorted
        split = self._builder.node_with_outputs(self._count, "Split", pairs, counts)
        products = op("Concat", *filter(None, map(product, range(self._count), split)), axis=0)
        return op("Reshape", op("Gather", products, places), [-1, self.top_k * outputs])

    def repeat(self, x: str, width: int, weigh: bool) -> str:
        """Rows -> pairs"""
        op = self._op
        factors = op("Unsqueeze", self.weights, [2]) if weigh else [[1.0]] * self.top_k
        return op("Reshape", op("Mul", op("Unsqueeze", x, [1]), factors), [-1, self.top_k * width])

    def combine(self, pairs: str, width: int, weigh: bool) -> str:
        op = self._op
        # Even unused, the weights carry an overflow of the router.
        weights = self.weights if weigh else op("Add", op("Mul", self.weights, 0.0), 1.0)
        return op(
            "Squeeze", op("MatMul", op("Unsqueeze", weights, [1]), op("Reshape", pairs, [-1, self.top_k, width])), [1]
        )

    def spread(self, pairs: str, width: int) -> str:
        op = self._op
        neurons = op("Add", op("Mul", op("Unsqueeze", self.experts, [2]), width), [*range(width)])
        zeros = op("Expand", op("Mul", op("Slice", self.weights, [0], [1], [1]), 0.0), [1, self._count * width])
        return op("ScatterElements", zeros, op("Reshape", neurons, [-1, self.top_k * width]), pairs, axis=1)


def route(builder: OnnxBuilder, logits: str, routing: Route, experts: int, choice_bias: str | None) -> str:
    op, rule, top_k = builder.node, routing.routing, routing.top_k

    def largest(values: str, count: int) -> list[str]:
        return builder.node_with_outputs(2, "TopK", values, [count])

    # A row that has overflowed gets NaN for its weights, and still chooses experts that exist.
    overflow = op("ReduceSum", op("Sub", logits, logits), [1])
    logits = op("Where", op("Equal", overflow, 0.0), logits, 0.0)
    scores = None
    if rule.scoring != "sparse_mixer":
        scores = op("Softmax", logits) if rule.scoring == "softmax" else apply(builder, "sigmoid", logits)
    # Where only the order counts, logits serve: they do not saturate into ties.
    merits = op("Add", scores, choice_bias) if choice_bias else scores if scores and rule.group_best > 1 else logits
    if rule.top_groups < rule.groups:
        grouped = op("Reshape", merits, [-1, rule.groups, experts // rule.groups])
        totals = op("ReduceSum", largest(grouped, rule.group_best)[0], [2], keepdims=0)
        best, kept = largest(totals, rule.top_groups)
        penalties = op(
            "ScatterElements", op("Add", op("Mul", totals, 0.0), -math.inf), kept, op("Mul", best, 0.0), axis=1
        )
        merits = op("Reshape", op("Add", grouped, op("Unsqueeze", penalties, [2])), [-1, experts])
    chosen = largest(merits, top_k)[1]
    weights = (
        op("GatherElements", scores, chosen, axis=1) if scores else _mixer_weights(builder, logits, chosen, routing)
    )
    if rule.renormalise:
        weights = op("Div", weights, op("Add", op("ReduceSum", weights, [1]), 1e-20))
    weights, order = largest(op("Mul", weights, float(rule.scale)), top_k)
    halves = builder.cast(op("GatherElements", chosen, order, axis=1), np.float32), op("Add", weights, overflow)
    return op("Reshape", op("Concat", *(op("Unsqueeze", half, [2]) for half in halves), axis=2), [-1, 2 * top_k])


def _mixer_weights(builder: OnnxBuilder, logits: str, chosen: str, routing: Route) -> str:
    """Each winner's softmax share among itself and the logits just below it."""
    op, remaining, weights = builder.node, logits, []
    for slot in range(routing.top_k):
        index = op("Slice", chosen, [slot], [slot + 1], [1])
        winner = op("GatherElements", logits, index, axis=1)
        reach = op("Mul", op("Max", op("Abs", logits), winner), 2.0 * routing.routing.jitter)
        rivals = op("Where", op("Greater", op("Sub", winner, logits), reach), -math.inf, remaining)
        weights.append(op("GatherElements", op("Softmax", rivals), index, axis=1))
        remaining = op("ScatterElements", remaining, index, op("Add", winner, -math.inf), axis=1)
    return op("Concat", *weights, axis=1)

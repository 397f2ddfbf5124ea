"""The small models that go around any layer's own: casts, and the sums of squares that show an overflow."""

from collections.abc import Callable
from itertools import permutations

from ffnserve_ir.weight_formats import FORMATS, FP32

from ..onnx.builder import DType, OnnxBuilder, OnnxModel, Target
from .binding import Session

HALF_TYPES = frozenset(row.dtype for row in FORMATS.values() if row.is_half)
TARGET = Target(is_cpu=False, weights_as_inputs=True)


class Edges:
    def __init__(self, open_model: Callable[[OnnxModel], Session]) -> None:
        builder = OnnxBuilder(TARGET)  # The same memory is bound to both inputs.
        rows, columns = builder.input("x", ["rows", 1, "width"]), builder.input("column", ["rows", "width", 1])
        builder.output("y", builder.node("MatMul", rows, columns), ["rows", 1, 1])
        self.squares = open_model(builder.finish())
        pairs = [pair for half in HALF_TYPES for pair in permutations((FP32.dtype, half))]
        self.casts = {pair: open_model(_cast(*pair)) for pair in pairs}
        builder = OnnxBuilder(TARGET)  # It stands for a layer when a card is checked.
        builder.output("y", builder.input("x", ["rows", "width"]), ["rows", "width"])
        self.copy = open_model(builder.finish())


def _cast(source: DType, target: DType) -> OnnxModel:
    builder = OnnxBuilder(TARGET)
    builder.output("y", builder.cast(builder.input("x", ["values"], source), target), ["values"])
    return builder.finish()

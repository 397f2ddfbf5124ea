"""Proves from a model's operations that its rows never mix, and that nothing depends on how many there are.

Every value that holds rows has exactly one axis that grows with their number. No operator may work along that axis, and
their number may be used only to give a tensor its shape. An operator that is not listed here is refused.
"""

import math
from collections.abc import Iterable

import numpy as np
from onnx import NodeProto, TensorProto

from ...errors import ExportError, MixingError, UnfitError
from .survey import Survey

_ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BiasGelu BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast Ceil Celu Clip Cos Cosh DequantizeLinear Div Dropout Elu Equal Erf Exp Expand FastGelu Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod
    Mul Neg Not OneHot Or Pow PRelu QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid QuantizeLinear QuickGelu
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh
    ThresholdedRelu Transpose Where Xor""".split()  # noqa: SIM905
)
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# These work along the attribute `axis`, which has this default.
_ONE_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "GatherElements", "ScatterElements", "Split"), 0),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"), -1),
}
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization")
# These keep apart only the first axis.
_BATCHED = frozenset(
    """Attention AveragePool ConvTranspose GlobalAveragePool GlobalMaxPool GroupNormalization InstanceNormalization
    LinearRegressor LpPool LRN MaxPool Normalizer Scaler SVMRegressor TreeEnsembleRegressor""".split()  # noqa: SIM905
)
# Where a size may go: into the shape of these, or through those on its way.
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0}
_PICK_SIZES = ("Gather", "Slice", *RESHAPES, "Cast", "Identity", "ReduceProd", "Abs", "Split")
_JOIN_SIZES = ("Concat", "Add", "Sub", "Mul", "Div", "Where")


def prove_rows_apart(survey: Survey) -> None:
    """Raises ExportError, naming the operator, unless it can."""
    for node in survey.nodes:
        if node.op_type == "Cast" and node.input[0] in survey.data:
            to = TensorProto.DataType.Name(survey.setting(node, "to")).lower()
            if "float" in to and to != "float":
                raise ExportError(
                    f"the module rounds to {to} inside, where two correct runtimes can differ by far more than 1e-5; "
                    "remove that cast, and choose a lower precision at export"
                )
    for axis in range(len(survey.shapes) - 1):
        _Proof(survey, axis)


class _Proof:
    """Follows one dynamic axis of the input."""

    def __init__(self, survey: Survey, axis: int) -> None:
        self._survey, self._shapes, self._larger = survey, survey.shapes[0], survey.shapes[axis + 1]
        self._rows, self._more_rows = self._shapes[survey.x][axis], self._larger[survey.x][axis]
        self._what = "the sequences of a batch" if survey.interface.length else "positions"
        # An axis may hold more than the rows, as after a flatten. This counts how many times the rows come in turn on
        # it. It is None for a constant that was only repeated along that axis.
        self._runs: dict[str, int | None] = {survey.x: 1}
        values, others = survey.values[0], survey.values[axis + 1]
        self._sizes: set[str] = set()
        for node in survey.nodes:
            outputs = list(filter(None, node.output))
            sized = [place for place, name in enumerate(node.input) if name in self._sizes]
            has_rows = any(name in self._runs for name in node.input) and node.op_type not in ("Shape", "Size")
            gives_shape = sized == [_SHAPE_INPUTS.get(node.op_type)]
            if has_rows or (gives_shape and self._shapes[outputs[0]] != self._larger[outputs[0]]):
                if sized and not gives_shape:
                    raise self._depends_on_size(node)
                self._follow(node, outputs)
            elif sized or node.op_type in ("Shape", "Size"):
                changed = [name for name in outputs if not np.array_equal(values[name], others[name])]
                if sized and not self._passes_sizes_on(node, sized, bool(changed)):
                    raise self._depends_on_size(node)
                self._sizes.update(changed)
        if survey.y in self._runs and (self._axis(survey.y), self._shapes[survey.y][axis]) != (axis, self._rows):
            raise MixingError(self._what)

    def _passes_sizes_on(self, node: NodeProto, sized: list[int], has_changed: bool) -> bool:
        """Two runs must show all that the node could make of a size, as they cannot for a comparison or a minimum."""
        if node.op_type == "Equal":  # Exporters look for -1 in a shape.
            return (
                all(name in self._sizes or (self._survey.values[0][name] < 0).all() for name in node.input)
                and len(sized) == 1
            )
        if node.op_type in _JOIN_SIZES:
            return has_changed or node.op_type == "Where"
        return node.op_type in _PICK_SIZES and sized == [0]

    def _follow(self, node: NodeProto, outputs: list[str]) -> None:
        with_rows = [(place, name) for place, name in enumerate(node.input) if name in self._runs]
        runs = {self._runs[name] for _, name in with_rows} - {None}
        if len(runs) > 1 or any(self._axis(name) is None for name in outputs):
            raise self._mixes(node)
        found = runs.pop() if runs else None
        if node.op_type in RESHAPES and with_rows:
            # The values that come before the first row are the same in any shape.
            source, axis, shape = node.input[0], self._axis(outputs[0]) or 0, self._shapes[outputs[0]]
            before = math.prod(self._shapes[source][: self._axis(source)]) * (found or 1)
            turns, left_over = divmod(before, math.prod(shape[:axis]))
            if left_over or shape[axis] % (turns * self._rows):
                raise self._mixes(node)
            found = found and turns
        elif with_rows:
            for place, name in with_rows:
                rank = len(self._shapes[name])
                if self._axis(name) in {axis % rank for axis in self._works_along(node, place, rank)}:
                    raise self._mixes(node)
        elif node.op_type == "Tile" and self._shapes[node.input[0]][self._axis(outputs[0]) or 0] != 1:
            raise self._mixes(node)  # A constant may be repeated for each row, but not be laid over several.
        self._runs |= dict.fromkeys(outputs, found)

    def _axis(self, name: str) -> int | None:
        """The one axis that grows, in step with the rows."""
        sizes = list(zip(self._shapes[name], self._larger[name], strict=False))
        growing = [axis for axis, (size, larger) in enumerate(sizes) if size != larger]
        is_in_step = len(growing) == 1 and sizes[growing[0]][0] * self._more_rows == sizes[growing[0]][1] * self._rows
        return growing[0] if is_in_step else None

    def _works_along(self, node: NodeProto, place: int, rank: int) -> Iterable[int]:
        """The axes of one input along which the operator mixes or moves values."""
        op, setting, shapes = node.op_type, self._survey.setting, self._shapes
        if op in _ELEMENTWISE:
            return ()
        if op.startswith("Reduce"):
            return setting(node, "axes", 1) or range(rank)
        if op in _NORMS or (op in ("Softmax", "LogSoftmax", "Hardmax") and self._survey.opset < 13):
            return range(setting(node, "axis", default=-1 if op in _NORMS else 1) % rank, rank)
        if op in _ONE_AXIS:
            return [setting(node, "axis", default=_ONE_AXIS[op])]
        if op in _BATCHED:
            return range(1 if place == 0 or op == "Attention" else 0, rank)
        match op, place:
            case "MatMul" | "MatMulInteger" | "MatMulNBits" | "QLinearMatMul", _:
                return [-1] if place == 0 or rank == 1 else [-2]
            case "Gemm" | "QGemm", 0 | 1:
                return [place if setting(node, "transB" if place else "transA") else 1 - place]
            case "Gemm", 2:
                return ()
            case "Einsum", _:
                inputs, arrow, output = setting(node, "equation").decode().replace(" ", "").partition("->")
                letters = inputs.split(",")[place]
                letters = letters.replace("...", "." * (rank - len(letters) + 3))
                return [axis for axis, letter in enumerate(letters) if not arrow or letter not in output]
            case "Conv", 0:
                kernel, spatial = shapes[node.input[1]][2:], rank - 2
                pads, strides = (
                    setting(node, "pads", default=[0] * 2 * spatial),
                    setting(node, "strides", default=[1] * spatial),
                )
                return [
                    1,
                    *(
                        2 + n
                        for n in range(spatial)
                        if (kernel[n], strides[n], pads[n], pads[spatial + n]) != (1, 1, 0, 0)
                    ),
                ]
            case "BatchNormalization", 0:
                return range(rank) if setting(node, "training_mode") or len(node.output) > 1 else [1]
            case "Gather", _:
                return [] if place else [setting(node, "axis", default=0)]
            case "GatherND", 0:
                first = setting(node, "batch_dims", default=0)
                return range(first, first + shapes[node.input[1]][-1])
            case "ScatterND", 0 | 2:
                indices = shapes[node.input[1]]
                return range(len(indices) - 1 if place else indices[-1])
            case "Slice", 0:
                starts, ends = setting(node, "starts", 1), setting(node, "ends", 2)
                axes, steps = setting(node, "axes", 3, range(len(starts))), setting(node, "steps", 4, [1] * len(starts))
                cuts = zip(axes, starts, ends, steps, strict=True)
                return [axis for axis, start, end, step in cuts if start or end < 2**31 - 1 or step != 1]
            case "Pad", 0:
                pads, axes = setting(node, "pads", 1), setting(node, "axes", 3, range(rank))
                return [axis for n, axis in enumerate(axes) if pads[n] or pads[len(axes) + n]]
            case "Tile", 0:
                return [axis for axis, count in enumerate(setting(node, "repeats", 1)) if count != 1]
            case "CumSum", 0:
                return map(int, np.ravel(setting(node, "axis", 1)))
            case "Trilu", 0:
                return [-2, -1]
            case "LSTM" | "GRU" | "RNN", 0 | 5 | 6 if not setting(node, "layout"):
                return [0, 2]
        raise UnfitError(f"the module has a {op}, and ffnserve cannot establish that this keeps rows apart")

    def _mixes(self, node: NodeProto) -> MixingError:
        return MixingError(self._what, f" in its {node.op_type}")

    def _depends_on_size(self, node: NodeProto) -> UnfitError:
        return MixingError(self._what, f", since its {node.op_type} depends on their number")

"""Lifts an ONNX model into a graph, if it knows every operator, type and axis in it.

A graph's value is one row of channels for each token, however the model lays that out. So a transpose or a reshape adds
no node, and only changes the letters that say what each axis holds: `b` and `t` for the batch's two axes, `s` for the
tokens of a sequence model, and `c` for the channels. An axis of size 1 has no letter, and a flattened one has several.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from onnx import NodeProto, TensorProto

from ffnserve_ir import operations as ops
from ffnserve_ir.matrix import Array

from ..converter import Converter
from .activations import ACTIVATIONS
from .row_proof import RESHAPES
from .survey import Survey

ARITHMETIC = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")}
PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv")
# Each comparison, by whether its operands and then the branches of a Where must swap to make `where_above`.
_COMPARISONS = {"Greater": (1, 1), "Less": (-1, 1), "GreaterOrEqual": (-1, -1), "LessOrEqual": (1, -1)}


class UnknownError(Exception):
    """The model has something that a graph cannot express."""


class Value(NamedTuple):
    name: str  # This is the graph's.
    axes: tuple[str, ...]
    # While nothing else has read a product that lacks a bias, this is its matrix's name and the letter of its outputs.
    bias_for: tuple[str, str] | None = None
    padding: float | None = None  # If the model pads its own tokens, all that padding is known to hold this.


def require(condition: object) -> None:
    if not condition:
        raise UnknownError


class Lifter:
    def __init__(self, converter: Converter, survey: Survey) -> None:
        self._converter, self._survey, self._shapes, self._setting = converter, survey, survey.shapes[0], survey.setting
        self._values: dict[str, Value] = {}
        self._comparisons: dict[str, NodeProto] = {}
        reading = [node for node in survey.nodes if node.op_type != "Shape"]
        self._readers = Counter([survey.y, *(name for node in reading for name in node.input)])
        letters = "bs" if survey.interface.length else "bt"[: survey.interface.axes - 1]
        self._sizes = {letter: size for letter, size in zip(letters, self._shapes[survey.x], strict=False) if size > 1}

    def lift(self, x: str) -> str | None:
        """The model's result. If it cannot be lifted, that is None, and the converter's tensors are as they were."""
        converter = self._converter
        tensors, formats = dict(converter.tensors), list(converter.formats)
        try:
            return self._run(x)
        except UnknownError:
            converter.tensors, converter.formats = tensors, formats
            return None

    def _run(self, x: str) -> str:
        survey = self._survey
        self._values[survey.x] = self._laid_out(x, [*self._sizes, "c"], survey.x)
        for node in survey.nodes:
            if node.op_type in _COMPARISONS and node.output[0] in survey.data:
                self._comparisons[node.output[0]] = node
            elif node.output[0] in survey.data:
                require(node.domain in ("", "ai.onnx"))
                for name, value in zip(node.output, self._results(node), strict=False):
                    self._values[name] = value if self._readers[name] == 1 else value._replace(bias_for=None)
        y = self._result(self._value(survey.y))
        return self._converter.add(ops.Concat(), x) if y == x else y

    def _result(self, y: Value) -> str:
        require("".join(y.axes).removesuffix("c") == "".join(self._values[self._survey.x].axes).removesuffix("c"))
        return y.name

    def _results(self, node: NodeProto) -> list[Value]:
        return self._split(node) if node.op_type == "Split" else [self._lift(node)]

    def _lift(self, node: NodeProto) -> Value:
        op, setting, out, converter = node.op_type, self._setting, node.output[0], self._converter
        if op in ARITHMETIC:
            require(len(node.input) == 2)
            biased = self._with_bias(node) if op == "Add" else None
            return biased or self._elementwise(node.input, out, lambda *both: converter.apply(ARITHMETIC[op], *both))
        if op in PRODUCTS:
            return self._product(node)
        if op == "Where":
            require(comparison := self._comparisons.get(node.input[0]))
            assert comparison is not None
            operands, branches = _COMPARISONS[comparison.op_type]
            inputs = [*comparison.input[::operands], *node.input[1:][::branches]]
            return self._elementwise(inputs, out, lambda *four: converter.apply("where_above", *four))
        if op == "PRelu":
            return self._elementwise(
                node.input, out, lambda x, slope: ACTIVATIONS["LeakyRelu"](converter.apply, x, slope)
            )
        x = self._value(node.input[0])
        if op in ACTIVATIONS:
            settings = {each.name: setting(node, each.name) for each in node.attribute}
            return Value(ACTIVATIONS[op](converter.apply, x.name, **settings), x.axes)
        if op in RESHAPES:
            return self._laid_out(x.name, "".join(x.axes), out)._replace(bias_for=x.bias_for, padding=x.padding)
        if op.startswith("Reduce"):
            self._require_channels(x, setting(node, "axes", 1) or range(len(x.axes)))
            return self._laid_out(self._reduced(op, x.name), "".join(x.axes), out)
        match op:
            case "Identity" | "Dropout" | "Cast":
                require(setting(node, "to", default=TensorProto.FLOAT) == TensorProto.FLOAT)
                return x
            case "Transpose":
                return x._replace(axes=tuple(x.axes[n] for n in setting(node, "perm") or range(len(x.axes))[::-1]))
            case "Expand":
                return self._expanded(x, node.input[0], out)
            case "Clip":
                name = x.name
                for function, limit in (("max", setting(node, "min", 1)), ("min", setting(node, "max", 2))):
                    if limit is not None and abs(number := float(np.ravel(limit)[0])) < np.finfo("f4").max:
                        name = converter.apply(function, name, number)
                return Value(name, x.axes)
            case "Pow":
                require(self._constant(node.input[1], None).size == 1)
                return Value(self._power(x.name, self._constant(node.input[1], None).item()), x.axes)
            case "Concat":
                pieces, axis = [self._value(name) for name in node.input], setting(node, "axis") % len(x.axes)
                axes = (*x.axes[:axis], "c", *x.axes[axis + 1 :])
                require(all(each.axes in (axes, tuple(a.strip("c") for a in axes)) for each in pieces))
                require("".join(axes).count("c") == 1 < self._shapes[out][axis])
                return Value(converter.add(ops.Concat(), *(each.name for each in pieces)), axes)
            case "Slice" | "Gather":
                return self._sliced(node, x)
            case "Softmax" | "LogSoftmax":
                is_old = self._survey.opset < 13
                axis = setting(node, "axis", default=1 if is_old else -1) % len(x.axes)
                self._require_channels(x, range(axis, len(x.axes) if is_old else axis + 1))
                return Value(converter.add(ops.Softmax(op == "LogSoftmax"), x.name), x.axes)
            case "LpNormalization" if setting(node, "p", default=2) == 2:
                self._require_channels(x, [setting(node, "axis", default=-1)])
                size = self._reduced("ReduceL2", x.name)
                return Value(converter.apply("div", x.name, converter.apply("where_above", size, 0, size, 1)), x.axes)
            case "LayerNormalization" | "RMSNormalization":
                self._require_channels(x, range(setting(node, "axis", default=-1) % len(x.axes), len(x.axes)))
                width, name = converter.width(x.name), self._new_name()
                gain, *bias = (np.broadcast_to(self._constant(n).ravel(), width) for n in filter(None, node.input[1:]))
                converter.store(name, torch.tensor(gain), *map(torch.tensor, bias))
                eps = setting(node, "epsilon", default=1e-5)
                return Value(converter.add(ops.Norm("layer" if op[0] == "L" else "rms", eps, name), x.name), x.axes)
            case "BatchNormalization":
                self._require_channels(x, [1])
                gain, shift, mean, variance = map(self._constant, node.input[1:])
                scale = (gain / np.sqrt(variance.astype("f8") + setting(node, "epsilon", default=1e-5))).astype("f4")
                scaled = converter.apply("mul", converter.apply("sub", x.name, self._vector(mean)), self._vector(scale))
                return Value(converter.apply("add", scaled, self._vector(shift)), x.axes)
        raise UnknownError

    def _value(self, name: str) -> Value:
        require(name in self._values)
        return self._values[name]

    def _constant(self, name: str, dtype: type | None = np.float32) -> Array:
        require(name not in self._survey.data)
        first, *others = (values[name] for values in self._survey.values)
        require(dtype in (None, first.dtype) and all(each.shape == first.shape for each in others))
        require(np.isfinite(first).all())
        return first

    def _check_weight(self, name: str, letter: str) -> None:
        """Requires that a product can keep this matrix or bias for the axis of this letter."""
        self._constant(name)

    def _operand(self, name: str, like: Value, out: str) -> str | float:
        require(self._varying(constant := self._constant(name), like.axes) in ([], ["c"]))
        return self._vector(constant)

    def _stored(self, name: str) -> Array:
        require(name not in self._survey.data)
        return self._survey.values[0][name]

    def _new_name(self) -> str:
        return f"lifted_{len(self._converter.nodes)}"

    def _vector(self, values: Array) -> str | float:
        return (
            values.item()
            if values.size == 1
            else self._converter.vector(self._new_name(), torch.tensor(values.ravel()))
        )

    def _laid_out(self, name: str, letters: Sequence[str], like: str) -> Value:
        """Shares these letters out, in order, among the axes of one of the model's values."""
        sizes = self._sizes | {"c": self._converter.width(name)}
        left, axes = [letter for letter in letters if sizes[letter] > 1], []
        for size in self._shapes[like]:
            axis = ""
            while left and math.prod(map(sizes.__getitem__, axis)) < size:
                axis += left.pop(0)
            require(math.prod(map(sizes.__getitem__, axis)) == size)
            axes.append(axis)
        require(not left)
        return Value(name, tuple(axes))

    def _require_channels(self, x: Value, axes: Sequence[int]) -> None:
        require("".join(x.axes[axis] for axis in axes) == ("c" if self._converter.width(x.name) > 1 else ""))

    def _varying(self, constant: Array, axes: Sequence[str]) -> list[str]:
        """The letters of the axes along which a constant is broadcast to these, other than by repeating."""
        return [axes[axis - constant.ndim] for axis, size in enumerate(constant.shape) if size > 1]

    def _elementwise(self, inputs: Sequence[str], out: str, emit: Callable[..., str]) -> Value:
        shape, values = self._shapes[out], [self._value(name) for name in inputs if name in self._survey.data]
        padded = [("",) * (len(shape) - len(each.axes)) + each.axes for each in values]
        found = [
            set(letters) - {""} or {"c" if size > 1 else ""} for size, *letters in zip(shape, *padded, strict=True)
        ]
        require(all(len(letters) == 1 for letters in found))
        like = Value(values[0].name, tuple(letters.pop() for letters in found))
        require("".join(like.axes).count("c") <= 1)
        require(len({self._converter.types[each.name].is_pooled for each in values}) == 1)
        arguments = [self._values[n].name if n in self._values else self._operand(n, like, out) for n in inputs]
        return like._replace(name=emit(*arguments))

    def _with_bias(self, node: NodeProto) -> Value | None:
        for product, other in (node.input, node.input[::-1]):
            x = self._values.get(product)
            if (
                x
                and x.bias_for
                and other not in self._survey.data
                and self._shapes[product] == self._shapes[node.output[0]]
            ):
                name, letter = x.bias_for
                if self._varying(bias := self._stored(other), x.axes) == [letter]:
                    self._check_weight(other, letter)
                    self._converter.store(name, None, torch.tensor(bias.ravel()))
                    return x._replace(bias_for=None)
        return None

    def _product(self, node: NodeProto) -> Value:
        """Each kind is first spelled as an einsum of a value and a constant."""
        op, setting, ranks = node.op_type, self._setting, [len(self._shapes[name]) for name in node.input[:2]]
        if op == "Einsum":
            inputs, _, output = setting(node, "equation").decode().replace(" ", "").partition("->")
            require(len(node.input) == 2)
            terms = [*inputs.split(","), output]
        elif op == "Conv":
            require(
                ranks[0] < 5 and setting(node, "group", default=1) == 1 and set(self._shapes[node.input[1]][2:]) == {1}
            )
            require(not any(setting(node, "pads", default=())) and set(setting(node, "strides", default=[1])) == {1})
            terms = ["nk...", "ok...", "no..."]
        elif op == "Gemm":
            require(setting(node, "alpha", default=1) == setting(node, "beta", default=1) == 1)
            terms = ["kn" if setting(node, "transA") else "nk", "ok" if setting(node, "transB") else "ko", "no"]
        else:
            first, second = "n" if ranks[0] > 1 else "", "o" if ranks[1] > 1 else ""
            terms = [f"...{first}k", f"...k{second}", f"...{first}{second}"]
        ranks.append(len(self._shapes[node.output[0]]))
        *terms, output = (
            t.replace("...", "9876543210"[7 + len(t) - rank :]) for t, rank in zip(terms, ranks, strict=True)
        )
        side = int(node.input[0] not in self._values)
        x, weight = self._value(node.input[side]), self._stored(node.input[1 - side])
        letters = dict(zip(terms[side], x.axes, strict=True))
        sides = [index for index, size in zip(terms[1 - side], weight.shape, strict=True) if size > 1]
        summed = [index for index, letter in letters.items() if letter and index not in output]
        made = [index for index in sides if index not in summed]
        require(len(summed) <= 1 and set(summed) <= set(sides) and len(made) <= 1 and len(sides) == len(set(sides)))
        require(all(index in output and not letters.get(index) for index in made))
        matrix = weight.reshape([size for size in weight.shape if size > 1])
        matrix = (matrix.T if sides == [*summed, *made] else matrix).reshape(
            -1, math.prod(self._shapes[node.input[side]][terms[side].index(index)] for index in summed)
        )
        letter, name, converter = letters[summed[0]] if summed else "c", self._new_name(), self._converter
        bias = self._stored(node.input[2]).ravel() if op in ("Gemm", "Conv") and any(node.input[2:]) else None
        require(bias is None or (bias.shape == (len(matrix),) and (op == "Conv" or side == 0)))
        for constant in filter(None, [node.input[1 - side], *node.input[2:]]):
            self._check_weight(constant, letter)
        tensors = torch.tensor(np.ascontiguousarray(matrix)), None if bias is None else torch.tensor(bias)
        if letter == "c":
            require(matrix.shape[1] == converter.width(x.name))
            y = converter.linear(name, x.name, converter.matrix(tensors[0]), tensors[1])
        else:
            require((letter == "s" or (letter == "p" and x.padding == 0)) and matrix.shape[0] == matrix.shape[1])
            y = converter.spatial(name, x.name, *tensors)
        axes = tuple(letter if index in made else letters.get(index, "") for index in output)
        return Value(y, axes, (name, letter) if bias is None else None)

    def _expanded(self, x: Value, source: str, out: str) -> Value:
        """Only one channel may become several."""
        shape, padded = self._shapes[out], ("",) * (len(self._shapes[out]) - len(x.axes)) + x.axes
        if math.prod(shape) == math.prod(self._shapes[source]):
            return Value(x.name, padded)
        new = [axis for axis, size in enumerate(shape) if size > 1 and not padded[axis]]
        require(len(new) == 1 == self._converter.width(x.name))
        name = self._converter.apply("mul", x.name, self._vector(np.ones(shape[new[0]], "f4")))
        return Value(name, (*padded[: new[0]], "c", *padded[new[0] + 1 :]))

    def _split(self, node: NodeProto) -> list[Value]:
        x, axis, start, pieces = self._value(node.input[0]), self._setting(node, "axis", default=0), 0, []
        require(x.axes[axis] == "c")
        for name in node.output:
            piece = self._converter.add(ops.Slice(start, start := start + self._shapes[name][axis]), x.name)
            pieces.append(self._laid_out(piece, "".join(x.axes), name))
        return pieces

    def _sliced(self, node: NodeProto, x: Value) -> Value:
        setting, shape, name = self._setting, self._shapes[node.input[0]], x.name
        if node.op_type == "Gather":
            require(self._constant(node.input[1], None).size == 1)
            axis = setting(node, "axis", default=0)
            index = self._constant(node.input[1], None).item() % shape[axis]
            cuts = [(axis, index, index + 1, 1)]
        else:
            starts = setting(node, "starts", 1)
            axes, steps = setting(node, "axes", 3, range(len(starts))), setting(node, "steps", 4, [1] * len(starts))
            cuts = list(zip(axes, starts, setting(node, "ends", 2), steps, strict=True))
        for axis, *bounds in cuts:
            if (kept := range(shape[axis])[slice(*bounds)]) != range(shape[axis]):
                require(x.axes[axis] == "c" and kept.step == 1 and kept)
                name = self._converter.add(ops.Slice(kept.start, kept.stop), name)
        return self._laid_out(name, "".join(x.axes), node.output[0])

    def _reduced(self, op: str, x: str) -> str:
        converter = self._converter
        require(op in ("ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL2"))
        total = converter.add(ops.Sum(), x if op in ("ReduceSum", "ReduceMean") else converter.apply("mul", x, x))
        if op == "ReduceMean":
            return converter.apply("div", total, converter.width(x))
        return converter.apply("sqrt", total) if op == "ReduceL2" else total

    def _power(self, x: str, exponent: float) -> str:
        apply = self._converter.apply
        if exponent < 0:
            return apply("div", 1, self._power(x, -exponent))
        require(exponent in (0.5, 1, 2, 3, 4))
        return (
            apply("sqrt", x)
            if exponent == 0.5
            else x
            if exponent == 1
            else apply("mul", self._power(x, exponent - 1), x)
        )

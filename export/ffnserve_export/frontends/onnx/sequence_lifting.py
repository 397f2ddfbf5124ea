"""Lifts a model that mixes tokens, as it computes one sequence alone. No operation of a graph reads padding.

The survey has run the longest sequence. Whatever depends on the length, such as a mask or a corner of a matrix, is
computed here for every length, and must mean the same at all of them.

A model may pad its tokens to a fixed number itself. That axis has the letter `p`. The graph holds only its real tokens,
so the padding must be known to be zero wherever tokens mix.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from onnx import NodeProto

from ffnserve_ir import operations as ops
from ffnserve_ir.matrix import Array

from ...errors import UnfitError
from ..converter import Converter
from .lifting import ARITHMETIC, PRODUCTS, Lifter, UnknownError, Value, require
from .survey import Shape, Survey

_POOLS: dict[str, Literal["sum", "mean", "max"]] = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "GlobalAveragePool": "mean",
    "GlobalMaxPool": "max",
}
_SELECTIONS = ("Slice", "Gather", "GatherND", "GatherElements", "Pad")
_HIDDEN_SCORE = -1e30  # A softmax gives a score below this no share.
_FIRST_NORMAL_FLOAT = 0x800000


class _Scores(NamedTuple):
    """Attention, before it has met its values."""

    query: str
    key: str
    scale: float = 1.0
    conditions: tuple[tuple[str, bool], ...] = ()  # A key is seen where each of these tensors has that value.
    is_softmaxed: bool = False


class SequenceLifter(Lifter):
    def __init__(self, converter: Converter, survey: Survey) -> None:
        super().__init__(converter, survey)
        assert survey.interface.length is not None
        self._longest = survey.interface.length
        self._lengths = range(survey.interface.shortest, self._longest + 1)
        self._scores: dict[str, _Scores] = {}

    def _result(self, y: Value) -> str:
        if not self._survey.interface.pooled:
            return super()._result(y)
        require("".join(y.axes) in ("", "c"))
        return y.name if self._is_pooled(y.name) else self._converter.add(ops.Pool("first"), y.name)

    def _results(self, node: NodeProto) -> list[Value]:
        op, data = node.op_type, self._survey.data
        if self._scores.keys() & {*node.input} or (op == "MatMul" and data >= {*node.input}):
            return [self._attention(node)]
        if op == "Where" and node.input[0] not in data:
            return [self._masked(node)]
        if found := self._pooled(node) if op in _POOLS else self._selected(node) if op in _SELECTIONS else None:
            return [found]
        if op not in (*ARITHMETIC, *PRODUCTS, "Reshape", "Expand"):
            for name in self._survey.sized & {*node.input}:
                self._constant(name, None)
        results = super()._results(node)
        out, axes = node.output[0], results[0].axes
        if op in ("Reshape", "Expand"):
            require(all(y.shape == self._shape(out, axes, length) for length, y in self._at_each_length(out)))
        if op == "Mul" and "p" in axes and 0 in [self._padding(name, axes, out) for name in node.input]:
            return [results[0]._replace(padding=0)]
        return results

    def _constant(self, name: str, dtype: type | None = np.float32) -> Array:
        longest = super()._constant(name, dtype)
        require(
            name not in self._survey.sized
            or all(np.array_equal(each, longest) for _, each in self._at_each_length(name))
        )
        return longest

    def _check_weight(self, name: str, letter: str) -> None:
        """Along the tokens, a shorter sequence must take the top-left corner."""
        if letter != "s":
            return super()._check_weight(name, letter)
        longest = super()._constant(name)
        for length, each in self._at_each_length(name):
            require(np.array_equal(each, longest[(slice(length),) * longest.ndim]))

    def _operand(self, name: str, like: Value, out: str) -> str | float:
        """It may differ by a token's position or, after pooling, by the sequence's length."""
        is_pooled = self._is_pooled(like.name)
        if is_pooled:
            table = np.concatenate([rows for _, rows in self._rows(name, like.axes, out)])
        else:
            table = self._table(name, like.axes, out)
        require(table.dtype == np.float32 and np.isfinite(table).all())
        if (table == table[0]).all():
            return self._vector(table[0])
        converter, tensor = self._converter, self._new_name()
        converter.store(tensor, torch.tensor(np.pad(table, ((self._longest - len(table), 0), (0, 0)))))
        positions = converter.add(ops.Positions(f"{tensor}.weight", self._longest, table.shape[1]))
        return converter.add(ops.Pool("last"), positions) if is_pooled else positions

    def _is_pooled(self, value: str) -> bool:
        return self._converter.types[value].is_pooled

    def _shape(self, name: str, axes: Sequence[str], length: int) -> Shape:
        sizes = zip(axes, self._shapes[name], strict=True)
        return tuple(size // self._longest * length if "s" in axis else size for axis, size in sizes)

    def _at_each_length(
        self, name: str, fill: Callable[[Shape], Array] = lambda shape: np.empty(shape, np.float32)
    ) -> Iterator[tuple[int, Array]]:
        """What the model computes for `name`. Any rows that this is computed from are made by `fill`."""
        survey = self._survey
        if name not in survey.sized and name not in survey.data:
            yield from ((length, survey.values[0][name]) for length in self._lengths)
            return
        compute, sources = survey.part_for(name)
        axes = {source: self._value(source).axes for source in sources}
        for length in self._lengths:
            try:
                yield length, compute({each: fill(self._shape(each, axes[each], length)) for each in sources})
            except UnfitError:
                raise UnknownError from None

    def _rows(self, name: str, axes: Sequence[str], out: str) -> Iterator[tuple[int, Array]]:
        """A tensor that is broadcast to these axes, as [tokens or 1, channels or 1] at each length."""
        for length, array in self._at_each_length(name):
            sizes = zip(array.shape[::-1], self._shape(out, axes, length)[::-1], strict=False)
            varying = self._varying(array, axes)
            require(all(size in (1, whole) for size, whole in sizes) and {*varying} <= {"s", "p", "c"})
            matrix = array.squeeze().T if varying[:1] == ["c"] else array.squeeze()
            yield length, matrix.reshape(-1, matrix.shape[-1] if "c" in varying else 1)

    def _table(self, name: str, axes: Sequence[str], out: str) -> Array:
        """Its one row, or its row for each real token, which must not depend on how many follow."""
        table = None
        for length, rows in self._rows(name, axes, out):
            require(table is None or (rows[: length - 1] == table).all())
            table = rows[:length]
        assert table is not None
        return table

    def _padding(self, name: str, axes: Sequence[str], out: str) -> float | None:
        """The one number that it has for all the padding, if that is known."""
        if name in self._survey.data:
            return self._value(name).padding
        found = set()
        for length, rows in self._rows(name, axes, out):
            found.update(np.unique(rows[length:] if len(rows) > 1 else rows).tolist())
        return float(found.pop()) if len(found) == 1 else None

    def _masked(self, node: NodeProto) -> Value:
        """A Where that keeps every real token of one side."""
        (condition, *sides), out = node.input, node.output[0]
        for keeps, (kept, other) in ((True, sides), (False, sides[::-1])):
            x = self._values.get(kept)
            if x and self._shapes[kept] == self._shapes[out] and (self._table(condition, x.axes, out) == keeps).all():
                is_filled = "p" in x.axes and self._padding(condition, x.axes, out) == (not keeps)
                return Value(x.name, x.axes, padding=self._padding(other, x.axes, out) if is_filled else None)
        raise UnknownError

    def _pooled(self, node: NodeProto) -> Value | None:
        x, kind, converter = self._value(node.input[0]), _POOLS[node.op_type], self._converter
        every = range(2 if node.op_type.startswith("Global") else 0, len(x.axes))
        letter = "".join(x.axes[axis] for axis in self._setting(node, "axes", 1) or every)
        if letter not in ("s", "p"):
            return None
        y = converter.add(ops.Pool("sum" if (letter, kind) == ("p", "mean") else kind), x.name)
        if letter == "p" and kind == "max":
            require(x.padding is not None and x.padding < np.inf)
            length = converter.add(ops.Pool("sum"), converter.apply("add", converter.apply("mul", x.name, 0), 1))
            with_padding = converter.apply("max", y, max(x.padding or 0, float(np.finfo("f4").min)))
            y = converter.apply("where_above", self._sizes["p"], length, with_padding, y)
        elif letter == "p":
            require(x.padding == 0)
            y = converter.apply("div", y, self._sizes["p"]) if kind == "mean" else y
        return self._laid_out(y, "c", node.output[0])

    def _selected(self, node: NodeProto) -> Value | None:
        """Runs the operator on numbered rows, to see whether it picks a token, pads them, or drops the padding."""
        x, out = self._value(node.input[0]), node.output[0]
        if not (letters := {"s", "p"} & {*x.axes}) or self._survey.data & {*node.input[1:]}:
            return None
        letter, values = letters.pop(), np.prod(self._shapes[out])
        axis, tokens = x.axes.index(letter), int(values) // self._converter.width(x.name)

        def numbered(shape: Shape) -> Array:
            return (np.arange(np.prod(shape), dtype=np.int32) + _FIRST_NORMAL_FLOAT).view(np.float32).reshape(shape)

        def takes(places: Callable[[int], Sequence[int]], y: Value) -> bool:
            """A place past the last token stands for zeros."""
            for length, actual in self._at_each_length(out, numbered):
                rows = numbered(self._shape(node.input[0], x.axes, length))
                rows = np.concatenate([rows, np.zeros_like(rows.take([0], axis))], axis)
                if actual.shape != self._shape(out, y.axes, length) or not np.array_equal(
                    actual.ravel(), rows.take(places(length), axis, mode="clip").ravel()
                ):
                    return False
            return True

        def with_tokens(new: str) -> Value:
            return self._laid_out(x.name, "".join(x.axes).replace(letter, new), out)

        if values != tokens * self._converter.width(x.name):
            return None
        if tokens == 1:
            for kind, places in (("first", lambda _: [0]), ("last", lambda length: [length - 1])):
                if takes(places, y := with_tokens("")):
                    return y._replace(name=self._converter.add(ops.Pool(kind), x.name))  # type: ignore[arg-type]
        if tokens == self._longest and takes(range, y := with_tokens("s")):
            return y
        is_padded = node.op_type == "Pad" and letter == "s" and tokens >= self._longest
        if is_padded and self._sizes.setdefault("p", tokens) == tokens:
            return y._replace(padding=0) if takes(lambda _: range(tokens), y := with_tokens("p")) else None
        return None

    def _attention(self, node: NodeProto) -> Value:
        op, out = node.op_type, node.output[0]
        if not (found := [name for name in node.input if name in self._scores]):
            query, key = map(self._value, node.input)
            letter = query.axes[-2] if len(query.axes) > 1 else ""
            require(letter in ("s", "p") and query.axes[-1] == "c" and key.axes[-2:] == ("c", letter))
            self._scores[out] = _Scores(query.name, key.name)
            return Value("", (*[""] * (len(self._shapes[out]) - 2), letter, letter))
        scores, x, place = self._scores[found[0]], self._values[found[0]], list(node.input).index(found[0])
        if op == "MatMul":
            require(scores.is_softmaxed and len(found) == 1 and place == 0)
            value = self._value(node.input[1])
            require(value.axes[-2:] == (x.axes[-1], "c"))
            attention = ops.Attention(scores.scale, self._is_causal(scores, x.axes[-1]))
            y = self._converter.add(attention, scores.query, scores.key, value.name)
            return self._laid_out(y, x.axes[-1] + "c", out)
        require(len(self._survey.data & {*node.input}) == 1 and self._shapes[out] == self._shapes[found[0]])
        require(op == "Identity" or not scores.is_softmaxed)
        if op == "Softmax":
            require(self._setting(node, "axis", default=-1 if self._survey.opset >= 13 else 1) in (-1, len(x.axes) - 1))
            scores = scores._replace(is_softmaxed=True)
        elif op == "Where":
            require(place > 0 and (unseen := self._survey.values[0][node.input[3 - place]]).size == 1)
            require(unseen < _HIDDEN_SCORE and node.input[3 - place] not in self._survey.sized)
            scores = scores._replace(conditions=(*scores.conditions, (node.input[0], place == 1)))
        elif op != "Identity":
            require((op == "Mul" or (op, place) == ("Div", 0)) and not scores.conditions)
            require((factor := self._constant(node.input[1 - place])).size == 1)
            scores = scores._replace(scale=scores.scale * factor.item() ** (1 if op == "Mul" else -1))
        self._scores[out] = scores
        return x

    def _is_causal(self, scores: _Scores, letter: str) -> bool:
        """Each real token must see all the real ones, or else those up to itself."""
        fits = {False, True}
        conditions = [(self._at_each_length(name), wanted) for name, wanted in scores.conditions]
        for length in self._lengths:
            size = length if letter == "s" else self._sizes["p"]
            seen = np.ones((size, size), bool)
            for each, wanted in conditions:
                require({*(condition := next(each)[1]).shape} <= {1, size})
                seen &= condition.reshape(condition.shape[-2:]) == wanted
            real = np.broadcast_to(np.arange(size) < length, (length, size))
            fits = {causal for causal in fits if np.array_equal(seen[:length], np.tril(real) if causal else real)}
        require(fits)
        return min(fits)

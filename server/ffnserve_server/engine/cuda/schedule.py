"""Plans one shape of batch: which sessions run, and where on the card each tensor lies. It calls no CUDA itself."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ffnserve_ir.weight_formats import FP32

from ..device import Array
from ..onnx.builder import DType
from ..onnx.stages import LONGEST_ROW, Stage
from .binding import Binding, Placement, Ports, Region, Session
from .edges import Edges

# CUDA's kernels count elements in signed 32 bits, and go wrong silently beyond.
_MAX_VALUES = 2**31 - 1
_FP16_MAX = 65504.0


class Schedule:
    """The output region holds the result, and then a sum of squares for each row of each tensor that is watched."""

    def __init__(
        self,
        stages: Sequence[Stage],
        edges: Edges,
        shape: tuple[int, ...],
        dtypes: tuple[DType, DType],
        extras: Mapping[str, Array],
    ) -> None:
        """`dtypes` are those of the input and of the result."""
        self._edges, self._axes, self.tokens = edges, shape[:-1], math.prod(shape[:-1])
        # Attention has a score for each pair of a sequence's tokens.
        if self.tokens * max(*shape[1:], *(stage.widest for stage in stages)) > _MAX_VALUES:
            raise ValueError(f"{self.tokens} tokens of this model are more than CUDA's kernels can count")
        self.sizes, self._used = [0] * len(Region), [0] * len(Region)
        self.launches: list[tuple[Binding, Ports]] = []
        self._scratch, self._watches = Region.EVEN, 0

        self.x = self._append(Region.INPUT, shape, dtypes[0])
        used = dict.fromkeys(name for stage in stages for name in stage.extras)
        self.extras = {name: self._append(Region.INPUT, extras[name].shape, extras[name].dtype) for name in used}
        last = stages[-1].outputs[0]
        axes = (shape[0], 1) if last.is_pooled else self._axes
        self._result_rows = math.prod(axes)
        result_shape = (*axes, last.width) if last.width else (*extras["chosen"].shape, 2)
        self.result = self._append(Region.OUTPUT, result_shape, dtypes[1])
        watched = sum(port.is_watched for stage in stages for port in stage.inputs)
        self._squares = self._append(Region.OUTPUT, (watched + 1, self.tokens), FP32.dtype)
        self._limit = (_FP16_MAX if self.result.dtype == np.float16 else LONGEST_ROW) ** 2
        self._plan(stages)

    def unpack(self, downloaded: Array) -> Array:
        """The output region's bytes -> the result, in which a row that is not to be answered is NaN throughout."""
        y = np.ndarray(self.result.shape, self.result.dtype, downloaded)
        squares = np.ndarray(self._squares.shape, FP32.dtype, downloaded, self._squares.offset)
        squares[-1, self._result_rows :] = 0  # A pooled result leaves these unwritten.
        if not squares.max() < self._limit:
            # An overflow that was hidden in one token may have reached any other of its sequence.
            y[~(squares[:-1] < LONGEST_ROW**2).all(axis=0).reshape(len(y), -1).all(axis=1)] = np.nan
            rows = y.reshape(self._result_rows, -1)
            suspects = np.flatnonzero(~(squares[-1] < self._limit))
            rows[suspects[~np.isfinite(rows[suspects].astype(np.float32)).all(axis=1)]] = np.nan
        return y

    def _plan(self, stages: Sequence[Stage]) -> None:
        values = {"x": self._converted(self.x, FP32.dtype)}
        for number, stage in enumerate(stages, 1):
            axes = self._axes if stage.takes_sequences else (self.tokens,)
            inputs, outputs = {name: self.extras[name] for name in stage.extras}, {}
            for port in stage.inputs:
                inputs[port.name] = self._converted(values[port.value], port.dtype).shaped(*axes, port.width or 0)
                if port.is_watched:
                    self._watch(inputs[port.name], self.tokens)
            for port in stage.outputs:
                shape = (*(self._axes[:1] if port.is_pooled else axes), port.width) if port.width else self.result.shape
                is_result = number == len(stages) and port.dtype == self.result.dtype
                placed = self.result.shaped(*shape) if is_result else self._append(self._scratch, shape, port.dtype)
                outputs[port.name] = values[port.value] = placed
            self._launch(stage.session, inputs, outputs)
            if stage.outputs[0].value == "x":  # A layer has ended, and only its result is still needed.
                self._scratch = Region.ODD if self._scratch == Region.EVEN else Region.EVEN
                self._used[self._scratch] = 0
        self._watch(y := values["x"], self._result_rows)
        if y.region != Region.OUTPUT:
            self._cast(self._converted(y, FP32.dtype) if self.result.dtype != FP32.dtype else y, self.result)

    def _watch(self, tensor: Placement, rows: int) -> None:
        width, self._used[Region.WATCHED] = math.prod(tensor.shape) // rows, 0
        tensor = self._converted(tensor, FP32.dtype, Region.WATCHED)
        inputs = {"x": tensor.shaped(rows, 1, width), "column": tensor.shaped(rows, width, 1)}
        offset = self._squares.offset + self._watches * self.tokens * FP32.dtype.itemsize
        self._launch(self._edges.squares, inputs, {"y": self._squares.shaped(rows, 1, 1)._replace(offset=offset)})
        self._watches += 1

    def _converted(self, tensor: Placement, dtype: DType, region: Region | None = None) -> Placement:
        if tensor.dtype == dtype:
            return tensor
        self._cast(tensor, converted := self._append(region or self._scratch, tensor.shape, dtype))
        return converted

    def _cast(self, source: Placement, to: Placement) -> None:
        values = math.prod(source.shape)
        self._launch(self._edges.casts[source.dtype, to.dtype], {"x": source.shaped(values)}, {"y": to.shaped(values)})

    def _launch(self, session: Session, inputs: dict[str, Placement], outputs: dict[str, Placement]) -> None:
        self.launches.append((session.binding(), Ports(inputs, outputs)))

    def _append(self, region: Region, shape: tuple[int, ...], dtype: DType) -> Placement:
        placed = Placement.after(region, self._used[region], shape, dtype)
        self._used[region], self.sizes[region] = placed.end, max(self.sizes[region], placed.end)
        return placed

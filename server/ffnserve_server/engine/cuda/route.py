"""Plans one shape of batch: which sessions run, and where on the card each tensor lies. It calls no CUDA itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ffnserve_ir.weight_formats import FORMATS, FP32

from ..device import Array, Step
from ..onnx.overflow import LONGEST_ROW
from .sessions import EdgeSessions

_ALIGNMENT = 256
# CUDA's kernels count elements in signed 32 bits, and go wrong silently beyond.
_MAX_VALUES = 2**31 - 1
_TENSOR_TYPES = {"tensor(float16)": FORMATS["fp16"].dtype, "tensor(bfloat16)": FORMATS["bf16"].dtype}
_FP16_MAX = 65504.0


class Region(IntEnum):
    """Each lane has the first two. The others are shared, since the compute stream runs one batch at a time."""

    INPUT = 0
    OUTPUT = 1
    EVEN = 2  # Stages write these two in turn.
    ODD = 3
    WIDENED = 4  # This is the input, if it came in 16 bits.
    WATCHED = 5  # This is a 16-bit hidden layer, widened to be checked.


class Place(NamedTuple):
    """A tensor on the card."""

    region: Region
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def shaped(self, *shape: int) -> "Place":
        return self._replace(shape=shape)


class Launch(NamedTuple):
    session: ort.InferenceSession
    inputs: dict[str, Place]
    output: Place


class Route:
    """The output region holds the result, and then a sum of squares for each row of each tensor that is watched."""

    def __init__(
        self,
        steps: Sequence[Step],
        edges: EdgeSessions,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        extras: Mapping[str, Array],
    ) -> None:
        self._edges, self._axes = edges, shape[:-1]
        self.tokens = math.prod(self._axes)
        if self.tokens * max(shape[-1], *(step.widest for step in steps)) > _MAX_VALUES:
            raise ValueError(f"{self.tokens} tokens of this model are more than CUDA's kernels can count")
        self.sizes = [0] * len(Region)
        self.launches: list[Launch] = []
        # For each lane, the pipeline keeps its bound launches here, with the regions' addresses that it bound.
        self.bound: dict[object, tuple[list[int], list[Callable[[], None]]]] = {}

        self.x = self._append(Region.INPUT, shape, dtype)
        used = {name for step in steps for name in step.extras} - {"skip"}
        self.extras = {name: self._append(Region.INPUT, extras[name].shape, extras[name].dtype) for name in used}
        # A reading holds indices, which 16 bits would round.
        is_reading = steps[-1].name in ("read", "choices")
        self.result = self._append(Region.OUTPUT, self._shape_of(steps[-1]), FP32.dtype if is_reading else dtype)
        watched = [_needs_watching(step, before) for step, before in zip(steps, [None, *steps], strict=False)]
        self._squares = self._append(Region.OUTPUT, (sum(watched) + 1, self.tokens), FP32.dtype)
        self._watches = 0
        self._limit = (_FP16_MAX if self.result.dtype == np.float16 else LONGEST_ROW) ** 2
        self._plan(steps, watched)

    def unpack(self, downloaded: Array) -> Array:
        """The output region's bytes -> the result, in which a row that is not to be answered is NaN throughout."""
        y = np.ndarray(self.result.shape, self.result.dtype, downloaded)
        squares = np.ndarray(self._squares.shape, FP32.dtype, downloaded, self._squares.offset)
        if not squares.max() < self._limit:
            # An overflow that was hidden in one token may have reached any other of its sequence.
            y[~(squares[:-1] < LONGEST_ROW**2).all(axis=0).reshape(len(y), -1).all(axis=1)] = np.nan
            rows = y.reshape(self.tokens, -1)
            suspects = np.flatnonzero(~(squares[-1] < self._limit))
            rows[suspects[~np.isfinite(rows[suspects].astype(np.float32)).all(axis=1)]] = np.nan
        return y

    def _plan(self, steps: Sequence[Step], watched: Sequence[bool]) -> None:
        y = skip = self._in_fp32(self.x, Region.WIDENED)
        # A chain that begins or ends at the hidden layer may do so in 16 bits.
        if (dtype := _TENSOR_TYPES.get(steps[0].session.get_inputs()[0].type, FP32.dtype)) != FP32.dtype:
            y = self._fill(Region.ODD, y.shape, dtype)
            self._cast(self._edges.narrow[dtype], skip, y)
        for number, step in enumerate(steps):
            if watched[number]:
                self._watch(y)
            inputs = {"x": y} | {name: skip if name == "skip" else self.extras[name] for name in step.extras}
            dtype = _TENSOR_TYPES.get(step.session.get_outputs()[0].type, FP32.dtype)
            if number == len(steps) - 1 and self.result.dtype == dtype:
                y = self.result
            else:
                y = self._fill(Region.ODD if number % 2 else Region.EVEN, self._shape_of(step), dtype)
            self.launches.append(Launch(step.session, inputs, y))
        self._watch(y)
        if y is self.result:
            return
        if self.result.dtype == FP32.dtype:
            self._cast(self._edges.widen[y.dtype], y, self.result)
        else:
            self._cast(self._edges.narrow[self.result.dtype], self._in_fp32(y, Region.WIDENED), self.result)

    def _shape_of(self, step: Step) -> tuple[int, ...]:
        return (*self.extras["chosen"].shape, 2) if step.width is None else (*self._axes, step.width)

    def _watch(self, tensor: Place) -> None:
        width = math.prod(tensor.shape) // self.tokens
        tensor = self._in_fp32(tensor, Region.WATCHED)
        inputs = {"x": tensor.shaped(self.tokens, 1, width), "column": tensor.shaped(self.tokens, width, 1)}
        sums = self._squares.shaped(self.tokens, 1, 1)
        sums = sums._replace(offset=sums.offset + self._watches * sums.size)
        self.launches.append(Launch(self._edges.squares, inputs, sums))
        self._watches += 1

    def _in_fp32(self, tensor: Place, region: Region) -> Place:
        if tensor.dtype == FP32.dtype:
            return tensor
        wide = self._fill(region, tensor.shape, FP32.dtype)
        self._cast(self._edges.widen[tensor.dtype], tensor, wide)
        return wide

    def _cast(self, session: ort.InferenceSession, source: Place, to: Place) -> None:
        values = math.prod(source.shape)
        self.launches.append(Launch(session, {"x": source.shaped(values)}, to.shaped(values)))

    def _append(self, region: Region, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Place:
        """Room after what the region holds already."""
        place = Place(region, self.sizes[region] + -self.sizes[region] % _ALIGNMENT, shape, dtype)
        self.sizes[region] = place.offset + place.size
        return place

    def _fill(self, region: Region, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Place:
        """Room in place of what the region held before."""
        place = Place(region, 0, shape, dtype)
        self.sizes[region] = max(self.sizes[region], place.size)
        return place


def _needs_watching(step: Step, before: Step | None) -> bool:
    """A norm or an activation can hide an overflow, and a reading can leave it out. A norm's own output is small."""
    return step.name == "read" or not (step.is_linear or (before and before.name == "pre"))

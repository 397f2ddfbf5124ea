"""Tells a session where on the card its tensors lie."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import onnxruntime as ort

from ..onnx.builder import DType, element_of

_ALIGNMENT = 256


class Region(IntEnum):
    """Each lane has the first two. The others are shared, since the compute stream runs one batch at a time."""

    INPUT = 0
    OUTPUT = 1
    EVEN = 2  # The layers of a stack write these two in turn.
    ODD = 3
    WATCHED = 4  # This is a value of 16 bits, widened to be checked.
    WEIGHTS = 5  # Each layer has its own.


class Placement(NamedTuple):
    """A tensor on the card."""

    region: Region
    offset: int
    shape: tuple[int, ...]
    dtype: DType

    @classmethod
    def after(cls, region: Region, used: int, shape: tuple[int, ...], dtype: DType) -> "Placement":
        return cls(region, used + -used % _ALIGNMENT, shape, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.size

    def shaped(self, *shape: int) -> "Placement":
        return self._replace(shape=shape)


class Ports(NamedTuple):
    inputs: Mapping[str, Placement]
    outputs: Mapping[str, Placement]


class Binding:
    """Binds its tensors again only when they have moved. Its users must take turns.

    A kernel is given its addresses when it is queued, so binding again does not disturb a batch in flight.
    """

    def __init__(self, session: ort.InferenceSession, card: int, owner: object = None) -> None:
        """`owner` keeps any weights on the card."""
        self._session, self._card, self._owner, self._binding = session, card, owner, session.io_binding()
        self._ports: Ports | None = None
        self._addresses: list[int] = []

    def bind(self, ports: Ports, addresses: list[int]) -> None:
        self._ports = None
        for bind, tensors in ((self._binding.bind_input, ports.inputs), (self._binding.bind_output, ports.outputs)):
            for name, (region, offset, shape, dtype) in tensors.items():
                bind(name, "cuda", self._card, element_of(dtype), shape, addresses[region] + offset)
        self._ports, self._addresses = ports, addresses

    def launch(self, ports: Ports, addresses: list[int], options: ort.RunOptions) -> None:
        if ports is not self._ports or addresses != self._addresses:
            self.bind(ports, addresses)
        # The public `run_with_iobinding` first makes checks in Python, which take ten times as long as the call.
        self._session._sess.run_with_iobinding(self._binding._iobinding, options)


class Session(NamedTuple):
    """One layer's use of a session, which other layers of its shape may share."""

    session: ort.InferenceSession
    card: int
    with_weights: Binding | None = None  # A mixture has hundreds, so they are bound once, for batches of every shape.

    def binding(self) -> Binding:
        return self.with_weights or Binding(self.session, self.card)

"""What the rest of the server knows of devices, of their backends, and of the programs that those compile."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from ffnserve_ir.graph import Graph
from ffnserve_ir.matrix import Array as Array
from ffnserve_ir.matrix import Matrix
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import Precision

Engine = Literal["auto", "onnxruntime"]
# A batch, whole or as pieces to be joined along their first axis.
Rows = Array | list[Array]
# From an expert's number, or 0 in a dense layer, it gives a matrix and its bias.
MatrixReader = Callable[[int], tuple[Matrix, Array | None]]


class Program(Hashable, Protocol):
    """A compiled graph: rows in, rows out."""

    device: "Device"
    is_sequence: bool
    is_pooled: bool  # It then gives [sequences, 1, d_out].
    d_in: int
    d_out: int
    widest: int  # Its largest tensor has this many values for each token.
    # Whether it could fault if another process rewrote its rows during a run. Otherwise only their results suffer.
    needs_private_input_copy: bool
    takes_out: bool  # Whether `run` can be given `out`, a contiguous array of float32 in which to put its rows.

    def run(self, x: Rows, **extras: Array) -> Array:
        """[tokens, d_in] -> [tokens, d_out], or [sequences, tokens, d_in] -> [sequences, tokens, d_out]

        A sequence program may take `mask`, which is true for the real tokens at each sequence's start. One that edits
        takes `places`, which index the flat hidden layer, and `changes` [edits, 2]: a factor and an offset for each,
        where a factor of 0 sets the neuron. One that reads takes `chosen` [tokens, count], and gives pairs of an index
        and its activation as [tokens, count, 2]. A -1 in column k asks for the neuron with the kth largest size.
        Any other gives rows of the type that it was given, which is float32 or one of the device's `half_types`.
        """


class Compiled(NamedTuple):
    programs: Sequence[Program]
    # The matrices that the backend can give back, by their names and by whether they are routed experts'.
    matrices: Mapping[tuple[str, bool], MatrixReader]
    # If the backend can, this compiles another graph of the layer on the weights that it holds.
    extend: Callable[[Graph], Program] | None = None


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def compile(self, graphs: Sequence[Graph], tensors: Tensors, is_sequence: bool) -> Compiled:
        """A program for each variant of one layer. They share a copy of its weights, and keep nothing of `tensors`.

        Raises ValueError if the tensors do not fit the graphs.
        """


class Device(Protocol):
    name: str
    tf32: bool
    batch_tokens: int  # This is the default token budget.
    batch_values: int  # A batch's tokens times the width of its widest tensor stay within this.
    lanes: int  # This many batches can be in flight at once, each from a thread of its own.
    half_types: frozenset[np.dtype[Any]]  # Beside float32, it takes rows of these types, and answers in the same.
    marks_failed_rows: bool  # If any value of a result's row is not finite, it makes the whole row NaN.

    def backend_for(self, graph: Graph, is_only_layer: bool) -> Backend: ...

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An uninitialised array in the memory that this device reads fastest."""

    def alive(self) -> bool:
        """Whether it can still compute, after a run has failed."""

    def report(self, model: str, precision: Precision) -> None:
        """Logs what an operator should know of a model that has just loaded."""


def joined(x: Rows) -> Array:
    if isinstance(x, list):
        return x[0] if len(x) == 1 else np.concatenate(x)
    return x

"""What any transport asks of the service, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ffnserve_ir.rewrites import Gives, Half, Part, Variant

from ..engine import Array

FLOAT32 = np.dtype("float32")
# These are the rows of a request whose body has not arrived.
NO_ROWS = np.empty((0, 0), FLOAT32)

Lengths = Sequence[int] | Array | None  # None means that the rows are one sequence.
Pairs = Sequence[tuple[int, float]]  # Each is a neuron and a number.
RequestPart = Literal[Part, Half]


class Edits(NamedTuple):
    """Neurons are set to `values`, then multiplied by `factors`, and then have `offsets` added."""

    values: Pairs = ()
    factors: Pairs = ()
    offsets: Pairs = ()

    def neurons(self) -> list[int]:
        return sorted({index for pairs in self for index, _ in pairs})


class Reading(NamedTuple):
    """The hidden activations to return in place of the output: `neurons` or, if that is empty, the `top_k` largest."""

    neurons: Sequence[int]
    top_k: int
    experts: bool = False  # With this, it is each token's chosen experts and their weights that are returned.

    def width(self, d_hidden: int) -> int:
        """How many activations each token gets."""
        return len(self.neurons) or min(self.top_k, d_hidden)


@dataclass(slots=True)
class Request:
    model: str
    layer: str | None  # None means the only layer, or a whole gMLP stack.
    part: RequestPart
    rows: Array  # [tokens, d_in] in any real type, with sequences back to back
    lengths: Lengths
    edits: Edits
    reading: Reading | None
    fingerprint: str | None  # The model must still have this one.
    timeout: float | None  # It counts in seconds from admission, and cannot extend the server's own.
    # Each row is then an input followed by the gradient of its output. A reading gives activation times gradient.
    backward: bool = False

    @property
    def variant(self) -> Variant:
        gives: Gives = "gradient" if self.backward else "output"
        if self.reading:
            gives = "experts" if self.reading.experts else "attributions" if self.backward else "neurons"
        return Variant(self.part, any(self.edits), gives)


@dataclass(slots=True)
class Result:
    # This is [tokens, d_out] or, for a reading, the activations [tokens, count]. It is in float32, unless the request's
    # rows had 16 bits and the device has rounded the result to their type.
    rows: Array
    neurons: Array | None  # For a reading, this has the index of each activation or expert.
    fingerprint: str
    queue_seconds: float
    compute_seconds: float

"""What one batch runs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ffnserve_ir.folder.manifest import Kind

from .device import Array, Device, Rows, Step


class Program(Hashable, Protocol):
    """Rows in, rows out."""

    device: Device
    kind: Kind
    d_in: int
    d_out: int
    d_hidden: int  # This is 0 unless the program edits or reads the hidden layer.
    widest: int  # Its largest tensor has this many values for each token.
    # Whether it could fault if another process rewrote its rows during a run. Otherwise only their results suffer.
    needs_steady_rows: bool
    takes_out: bool  # Whether `run` can be given `out`, a contiguous array of float32 in which to put its rows.

    def run(self, x: Rows, **extras: Array) -> Array:
        """[tokens, d_in] -> [tokens, d_out], or [sequences, tokens, d_in] -> [sequences, tokens, d_out]

        A sequence program takes `mask`, which is true for real tokens. One that edits takes `places`, which index the
        flat hidden layer, and their `values`. One that reads takes `chosen` [tokens, count], and gives pairs of an
        index and its activation as [tokens, count, 2]. A -1 in column k asks for the neuron with the kth largest size.
        Any other gives rows of the type that it was given, which is float32 or one of the device's `half_types`.
        """


@dataclass(eq=False)
class SessionChain:
    """A program of onnxruntime sessions, each of which feeds the next."""

    device: Device
    steps: list[Step]
    kind: Kind
    d_in: int
    d_out: int
    d_hidden: int = 0
    takes_out = False

    def __post_init__(self) -> None:
        self.widest = max(self.d_in, *(step.widest for step in self.steps))
        # Some of onnxruntime's operators trust two readings of a value to agree. A card reads its own copy.
        self.needs_steady_rows = self.device.name == "cpu"
        self._chain = self.device.chain(self.steps)

    def run(self, x: Rows, **extras: Array) -> Array:
        return self._chain.run(x, self._with_mask(x, extras))

    def run_together(self, batches: Sequence[Array]) -> list[Array]:
        """Runs one batch on each of the device's lanes, all in flight at once."""
        return self._chain.run_together([(x, self._with_mask(x, {})) for x in batches])

    def _with_mask(self, x: Rows, extras: dict[str, Array]) -> dict[str, Array]:
        if self.kind == "sequence" and "mask" not in extras:
            extras["mask"] = np.ones(np.shape(x)[:2], bool)
        return extras

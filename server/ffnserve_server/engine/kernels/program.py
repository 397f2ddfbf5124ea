"""A program that is one native call."""

import threading
from collections.abc import Sequence

import numpy as np

from ffnserve_ir.folder.manifest import Kind

from ..device import Array, Device, Rows, joined
from ..pool import Pool
from .codegen import memory
from .codegen.compiler import compiler_for
from .codegen.memory import Slot, Workspace, address_of
from .codegen.step import Step
from .codegen.target import Target
from .generators.rows import MAGNITUDE_BITS
from .thread_pool import Crew

# Reading the weights takes about as long as the arithmetic for this many tokens.
_TOKENS_PER_READ = 4
# Waking a thread pays once it has this many products to compute, which take about 50 microseconds.
_PRODUCTS_PER_THREAD = 2_500_000


class Kernels:
    """What all the kernel programs of one device share."""

    def __init__(self, device: Device, pool: Pool, turn: threading.Lock) -> None:
        self.device, self.pool, self.turn = device, pool, turn
        self.compiler = compiler_for(Target.host())
        self.workspace = Workspace()
        self.crew = Crew(self.compiler, self.workspace.frame)


class KernelProgram:
    kind: Kind = "position_wise"
    needs_steady_rows = False
    takes_out = True

    def __init__(
        self, kernels: Kernels, steps: Sequence[Step], weights: int, d_in: int, d_out: int, d_hidden: int = 0
    ) -> None:
        """`weights` is how many it multiplies by. If it is given `chosen`, its steps must end at the hidden layer."""
        self.device, self.d_in, self.d_out, self.d_hidden = kernels.device, d_in, d_out, d_hidden
        self._kernels, self._steps, self._weights = kernels, steps, weights
        self._list = np.array([*(address_of(step.record) for step in steps), 0], np.int64)
        self._address = address_of(self._list)
        self._reserved_tokens = 0
        self.widest = max(buffer.token_values for step in steps for buffer in step.buffers)

    def run(self, x: Rows, **extras: Array) -> Array:
        x = np.ascontiguousarray(joined(x), np.float32)
        tokens, kernels = len(x), self._kernels
        if x.shape != (tokens, self.d_in):
            raise ValueError(f"the rows have shape {list(x.shape)}, and the layer takes a width of {self.d_in}")
        reads = "chosen" in extras
        shape = tokens, self.d_hidden if reads else self.d_out
        if (y := extras.get("out")) is None:
            y = memory.output(shape)
        elif y.shape != shape or y.dtype != np.float32 or not y.flags.c_contiguous:
            raise ValueError(f"the result needs contiguous float32 of shape {list(shape)}")
        helpers = min(
            kernels.pool.helpers, max(0, (tokens + _TOKENS_PER_READ) * self._weights // _PRODUCTS_PER_THREAD - 1)
        )
        with kernels.turn:
            if tokens > self._reserved_tokens:
                kernels.workspace.reserve({buffer for step in self._steps for buffer in step.buffers}, tokens)
                self._reserved_tokens = tokens
            if self.d_hidden:
                self._post_edits(tokens, extras)
            if helpers:
                kernels.pool.lend(kernels.crew)
            kernels.crew.run(self._address, tokens, address_of(x), address_of(y), helpers)
        return _read_neurons(y, extras["chosen"]) if reads else y

    def _post_edits(self, tokens: int, extras: dict[str, Array]) -> None:
        """The arrays are put back in `extras`, which keeps them alive during the call."""
        places = extras["places"] = np.ascontiguousarray(extras.get("places", ()), np.int64)
        values = extras["values"] = np.ascontiguousarray(extras.get("values", ()), np.float32)
        if places.shape != values.shape or not ((places >= 0) & (places < tokens * self.d_hidden)).all():
            raise ValueError("an edit is outside the hidden layer")
        frame = self._kernels.workspace.frame
        frame[Slot.EDIT_COUNT] = places.size
        frame[Slot.EDIT_PLACES], frame[Slot.EDIT_VALUES] = address_of(places), address_of(values)


def _read_neurons(hidden: Array, chosen: Array) -> Array:
    """[tokens, d_hidden] and [tokens, count] -> [tokens, count, 2], as `Program.run` describes it."""
    indices = chosen.copy()
    for row in np.flatnonzero((chosen < 0).any(axis=1)):
        ranked = _largest(hidden[row], chosen.shape[1])
        np.copyto(indices[row], ranked, where=chosen[row] < 0)
    values = np.take_along_axis(hidden, indices, axis=1)
    # An overflow in any neuron may have changed which of them fire, or how they rank.
    values[~np.isfinite(hidden).all(axis=1)] = np.nan
    return np.stack([indices.astype(np.float32), values], axis=2)


def _largest(activations: Array, count: int) -> Array:
    """The indices of the largest by size, largest first. Of equal ones the first comes first, as in ONNX's TopK."""
    sizes = (activations.view(np.int32) & MAGNITUDE_BITS).astype(np.int64)
    keys = (-sizes << 32) | np.arange(len(activations))
    indices: Array = np.sort(np.partition(keys, count - 1)[:count]) & 0xFFFFFFFF
    return indices

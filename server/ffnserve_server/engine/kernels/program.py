"""A program that is one native call."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from ffnserve_ir.graph import Graph
from ffnserve_ir.operations import Edit, Positions, Read, Spatial

from ... import openmp
from ..device import Array, Device, Rows, joined
from ..pool import Pool
from .activations import MAGNITUDE_BITS
from .codegen import memory
from .codegen.compiler import Compiler
from .codegen.memory import Slot, Workspace, address_of
from .codegen.step import Step
from .thread_pool import NativeThreadPool

# Reading the weights takes about as long as the arithmetic for this many tokens.
_TOKENS_PER_READ = 4
# Waking a thread pays once it has this many products to compute, which take about 50 microseconds.
_PRODUCTS_PER_THREAD = 2_500_000


class Runner:
    """What all the kernel programs of one device share."""

    def __init__(self, device: Device, pool: Pool, turn: threading.Lock, compiler: Compiler) -> None:
        self.device, self.pool, self.turn, self.compiler = device, pool, turn, compiler
        self.workspace = Workspace()
        self.threads = NativeThreadPool(compiler, self.workspace.frame)


class KernelProgram:
    needs_private_input_copy = False

    def __init__(self, runner: Runner, graph: Graph, steps: Sequence[Step], products: int, is_sequence: bool) -> None:
        """`products` counts its multiplications for each token. If it reads neurons, its steps give them all."""
        self.device, self.is_sequence, self.takes_out = runner.device, is_sequence, not is_sequence
        self.d_in, self.d_out, self.is_pooled = graph.d_in, graph.d_out, graph.is_pooled
        self._runner, self._steps, self._products = runner, steps, products
        self._reads = any(isinstance(node.op, Read) for node in graph.nodes)
        self._edited_neurons = max((op.total for _, op, _ in graph.nodes if isinstance(op, Edit)), default=0)
        lengths = [op.length for _, op, _ in graph.nodes if isinstance(op, Spatial | Positions)]
        self._longest = min(lengths, default=math.inf)
        self._list = np.array([*(address_of(step.record) for step in steps), 0], np.int64)
        self._address = address_of(self._list)
        self._reserved_tokens = 0
        self.widest = max(buffer.token_values for step in steps for buffer in step.buffers)

    def run(self, x: Rows, **extras: Array) -> Array:
        x, runner = np.ascontiguousarray(joined(x), np.float32), self._runner
        if x.ndim != 2 + self.is_sequence or x.shape[-1] != self.d_in:
            raise ValueError(f"the rows have shape {list(x.shape)}, and the layer takes a width of {self.d_in}")
        tokens, shape = x.size // self.d_in, (len(x), 1, self.d_out) if self.is_pooled else (*x.shape[:-1], self.d_out)
        if (y := extras.get("out")) is None:
            y = memory.output(shape)
        elif y.shape != shape or y.dtype != np.float32 or not y.flags.c_contiguous:
            raise ValueError(f"the result needs contiguous float32 of shape {list(shape)}")
        work = (tokens + _TOKENS_PER_READ) * self._products
        helpers = min(runner.pool.helpers, max(0, work // _PRODUCTS_PER_THREAD - 1))
        with runner.turn:
            if tokens > self._reserved_tokens:
                runner.workspace.reserve({buffer for step in self._steps for buffer in step.buffers}, tokens)
                self._reserved_tokens = tokens
            if self._edited_neurons:
                self._post_edits(tokens, extras)
            if self.is_sequence:
                self._post_lengths(x.shape[:2], extras)
            run = runner.threads.run
            if helpers and openmp.loan.threads > helpers:
                run = runner.threads.run_on_team
            elif helpers:
                runner.pool.lend(runner.threads)
            run(self._address, tokens, address_of(x), address_of(y), helpers)
        return _read_neurons(y, extras["chosen"]) if self._reads else y

    def _post_edits(self, tokens: int, extras: dict[str, Array]) -> None:
        """The arrays are put back in `extras`, which keeps them alive during the call."""
        places = extras["places"] = np.ascontiguousarray(extras["places"], np.int64)
        changes = extras["changes"] = np.ascontiguousarray(extras["changes"], np.float32)
        if changes.shape != (places.size, 2) or not ((places >= 0) & (places < tokens * self._edited_neurons)).all():
            raise ValueError("an edit is outside the hidden layer")
        posted = places.size, address_of(places), address_of(changes)
        self._runner.workspace.frame[Slot.EDIT_COUNT : Slot.EDIT_CHANGES + 1] = posted

    def _post_lengths(self, shape: tuple[int, ...], extras: dict[str, Array]) -> None:
        mask = extras.get("mask", np.ones(shape, bool))
        if mask.shape != shape or shape[1] > self._longest:
            raise ValueError(f"sequences of shape {list(shape)} do not fit their mask, or the spatial weights")
        lengths = extras["lengths"] = np.count_nonzero(mask, axis=1).astype(np.int64)
        if self.is_pooled and not lengths.all():
            raise ValueError("an empty sequence cannot be pooled")
        self._runner.workspace.frame[Slot.SEQUENCES : Slot.LENGTHS + 1] = *shape, address_of(lengths)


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

"""The CPU: our own kernels for a graph that they can run, and onnxruntime's CPU provider for the rest."""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from ffnserve_ir.graph import Graph
from ffnserve_ir.operations import Opaque
from ffnserve_ir.weight_formats import Precision

from ..forks import delay_forks
from .device import Array, Backend, Engine, joined
from .onnx.backend import Batch, OnnxBackend
from .onnx.builder import OnnxModel, Target
from .onnx.sessions import open_session, session_options
from .onnx.stages import LONGEST_ROW, Stage
from .pool import Pool

log = logging.getLogger("ffnserve")

# Each thread that shares a session's batch reads all its weights, so it needs this many tokens to be worth waking.
_TOKENS_PER_THREAD = 8


@functools.cache
def _share_one_arena() -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


class Cpu:
    name = "cpu"
    tf32 = False
    batch_values = 1 << 24
    lanes = 1
    half_types: frozenset[np.dtype[Any]] = frozenset()
    marks_failed_rows = False

    def __init__(self, threads: int, engine: Engine = "auto") -> None:
        self._pool, self._engine = Pool(threads), engine
        self._turn = threading.Lock()
        # Larger batches are no faster, and keep small requests waiting.
        self.batch_tokens = max(256, 64 * threads)

    def backend_for(self, graph: Graph, is_only_layer: bool) -> Backend:
        if not any(isinstance(node.op, Opaque) for node in graph.nodes) and self._kernels:
            return self._kernels
        # Only the session itself can share out one sequence. Its threads are its own, so a deep stack gets none.
        threads = self._pool.helpers + 1 if graph.mixes_tokens and is_only_layer else 1
        return OnnxBackend(self, Target(is_cpu=True), functools.partial(_open, threads))

    @functools.cached_property
    def _kernels(self) -> Backend | None:
        if self._engine == "onnxruntime":
            return None
        try:
            from .kernels.backend import KernelBackend  # LLVM is loaded only if it is needed.

            return KernelBackend(self, self._pool, self._turn)
        except (ImportError, OSError, RuntimeError) as error:
            log.warning("using onnxruntime, because the CPU kernels cannot be compiled here: %s", error)
            return None

    def chain(self, stages: Sequence[Stage], gives_indices: bool) -> Callable[[Sequence[Batch]], list[Array]]:
        has_threads = any(stage.session.get_session_options().intra_op_num_threads > 1 for stage in stages)
        threads = 1 if has_threads else self._pool.helpers + 1
        return lambda batches: [self._run(stages, threads, joined(x), extras) for x, extras in batches]

    def _run(self, stages: Sequence[Stage], threads: int, x: Array, extras: dict[str, Array]) -> Array:
        """The pool's threads each take some of the rows, or of the sequences."""
        count = min(threads, len(x), x.size // x.shape[-1] // _TOKENS_PER_THREAD)
        with delay_forks(), self._turn:  # All sessions share one arena, and its lock.
            # Edits count through the whole batch, so a batch with edits is not cut.
            if count < 2 or "places" in extras:
                return _run_stages(stages, x, extras)

            def run_piece(number: int) -> Array:
                rows = slice(number * len(x) // count, (number + 1) * len(x) // count)
                return _run_stages(stages, x[rows], {name: extra[rows] for name, extra in extras.items()})

            return np.concatenate(self._pool.map(run_piece, range(count)))

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def alive(self) -> bool:
        return True

    def report(self, model: str, precision: Precision) -> None:
        """A CPU has nothing to add."""


def _open(threads: int, models: Sequence[OnnxModel]) -> list[ort.InferenceSession]:
    _share_one_arena()
    return [open_session(model, session_options(threads), "CPUExecutionProvider") for model in models]


def _run_stages(stages: Sequence[Stage], x: Array, extras: dict[str, Array]) -> Array:
    values, refused = {"x": x}, np.zeros(len(x), bool)
    for stage in stages:
        feeds = {name: extras[name] for name in stage.extras}
        for port in stage.inputs:
            rows = values[port.value].reshape(*(x.shape[:-1] if stage.takes_sequences else [-1]), port.width or 0)
            if rows.dtype != port.dtype:
                with np.errstate(over="ignore"):  # A row that overflows is refused.
                    rows = rows.astype(port.dtype)
            if port.is_watched and not (rows.dtype == np.float32 and np.vdot(rows, rows) < LONGEST_ROW**2):
                lengths = np.linalg.norm(rows.astype(np.float64), axis=-1)
                refused |= ~(lengths < LONGEST_ROW).reshape(len(x), -1).all(axis=1)
            feeds[port.name] = rows
        # The public `run` repeats its checks in Python, which a one-token request pays for in full.
        results = stage.session._sess.run([port.name for port in stage.outputs], feeds, None)
        values.update(zip([port.value for port in stage.outputs], results, strict=True))
        if stage.outputs[0].value == "x":  # A layer has ended.
            values = {"x": values["x"]}
    y = values["x"].astype(np.float32, copy=False)  # An old folder's hidden layer may have 16 bits.
    y = y.reshape(len(x), -1, y.shape[-1]) if x.ndim == 3 else y
    y[refused] = np.nan
    return y

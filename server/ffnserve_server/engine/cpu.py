"""The CPU: our own kernels where a layer has a formula, and onnxruntime's CPU provider for the rest."""

import functools
import logging
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ffnserve_ir.weight_formats import Precision

from ..forks import delay_forks
from .device import Array, Engine, Rows, Step, Weights, joined, open_session, session_options
from .onnx.overflow import rows_at_risk
from .pool import Pool

if TYPE_CHECKING:
    from .kernels.program import Kernels

log = logging.getLogger("ffnserve")

_OUTPUTS = ["y"]
# Each thread that shares a graph's batch reads all its weights, so it needs this many tokens to be worth waking.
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

    @functools.cached_property
    def kernels(self) -> "Kernels | None":
        if self._engine == "onnxruntime":
            return None
        try:
            from .kernels.program import Kernels

            return Kernels(self, self._pool, self._turn)
        except (ImportError, OSError, RuntimeError) as error:
            log.warning("using onnxruntime, because the CPU kernels cannot be compiled here: %s", error)
            return None

    def open(self, graph: bytes, weights: Weights) -> ort.InferenceSession:
        _share_one_arena()
        return open_session(graph, weights, session_options(), "CPUExecutionProvider")

    def chain(self, steps: Sequence[Step]) -> "CpuChain":
        return CpuChain(steps, self._pool, self._turn)

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def alive(self) -> bool:
        return True

    def report(self, model: str, precision: Precision) -> None:
        """A CPU has nothing to add."""


class CpuChain(NamedTuple):
    steps: Sequence[Step]
    pool: Pool
    turn: threading.Lock

    def run(self, x: Rows, extras: dict[str, Array]) -> Array:
        """A session has no threads of its own. The pool's threads each take some of the rows, or of the sequences."""
        x, steps = joined(x), self.steps
        if steps[0].name == "down" and steps[0].session.get_inputs()[0].type == "tensor(float16)":
            with np.errstate(over="ignore"):  # A row that overflows is refused.
                x = x.astype(np.float16)
        count = min(self.pool.helpers + 1, len(x), x.size // x.shape[-1] // _TOKENS_PER_THREAD)
        with delay_forks(), self.turn:  # All sessions share one arena, and its lock.
            # Edits count through the whole batch, so a batch with edits is not cut.
            if count < 2 or "places" in extras:
                return _run_steps(steps, x, extras)

            def run_piece(number: int) -> Array:
                rows = slice(number * len(x) // count, (number + 1) * len(x) // count)
                return _run_steps(steps, x[rows], {name: extra[rows] for name, extra in extras.items()})

            return np.concatenate(self.pool.map(run_piece, range(count)))

    def run_together(self, batches: Sequence[tuple[Rows, dict[str, Array]]]) -> list[Array]:
        return [self.run(x, extras) for x, extras in batches]


def _run_steps(steps: Sequence[Step], x: Array, extras: dict[str, Array]) -> Array:
    y, refused = x, []
    for step in steps:
        if (at_risk := rows_at_risk(y, step.is_linear)) is not None:
            refused.append(at_risk)
        feeds = {"x": y}
        for name in step.extras:
            feeds[name] = x if name == "skip" else extras[name]
        # The public `run` repeats these checks in Python, which a one-token request pays for in full.
        y = step.session._sess.run(_OUTPUTS, feeds, None)[0]
    for rows in refused:
        y[rows] = np.nan
    return y.astype(np.float32, copy=False)  # A hidden layer may have 16 bits.

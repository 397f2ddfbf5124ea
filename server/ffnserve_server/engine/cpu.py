"""The CPU provider."""

import functools
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from .device import Array, Rows, Step, open_session, session_options

_OUTPUTS = ["y"]


@functools.cache
def _share_one_arena() -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


class Cpu:
    name = "cpu"
    tf32 = False
    precisions: tuple[str, ...] = ("fp32", "fp16", "int8")

    def __init__(self, threads: int) -> None:
        _share_one_arena()
        self._threads = threads
        self._turn = threading.Lock()
        # Larger batches are no faster, and keep small requests waiting.
        self.batch_tokens = max(256, 64 * threads)

    def open(self, graph: Path, weights: str | None, heavy: bool) -> ort.InferenceSession:
        return open_session(graph, weights, session_options(self._threads if heavy else 1), "CPUExecutionProvider")

    def buffer(self, shape: tuple[int, ...]) -> Array:
        return np.empty(shape, np.float32)

    def run(self, steps: Sequence[Step], x: Rows, extras: dict[str, Array]) -> Array:
        y = skip = x if not isinstance(x, list) else x[0] if len(x) == 1 else np.concatenate(x)
        with self._turn:
            for session, names in steps:
                feeds = {"x": y}
                for name in names:
                    feeds[name] = skip if name == "skip" else extras[name]
                # The public `run` repeats these checks in Python, which a one-token request pays for in full.
                y = session._sess.run(_OUTPUTS, feeds, None)[0]
        return y

    def alive(self) -> bool:
        return True

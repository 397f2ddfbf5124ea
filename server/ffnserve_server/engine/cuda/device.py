"""One card as a `Device`."""

import contextlib
import io
import logging
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from ffnserve_ir.errors import LoadError, quoted
from ffnserve_ir.graph import Graph
from ffnserve_ir.weight_formats import FORMATS, FP32, Precision

from ..device import Array, Backend, Rows
from ..onnx.backend import Batch, OnnxBackend
from ..onnx.builder import OnnxModel
from ..onnx.stages import Port, Stage
from .advice import idle_tensor_cores, missing_machine_code, widened_codes
from .binding import Session
from .driver import Card
from .edges import HALF_TYPES, TARGET
from .pipeline import LANES, Pipeline, Work
from .schedule import Schedule

log = logging.getLogger("ffnserve")

# A chain keeps the bindings of this many shapes of batch.
_KEPT_SCHEDULES = 64
_PIPELINES: dict[int, Pipeline] = {}
_OPENING = threading.Lock()


class Cuda:
    batch_tokens = 8192
    batch_values = 1 << 27
    lanes = LANES
    half_types = HALF_TYPES
    marks_failed_rows = True

    def __init__(self, index: int, tf32: bool, max_bytes: int | None) -> None:
        self.name, self.tf32 = f"cuda:{index}", tf32
        with _OPENING:
            if index not in _PIPELINES:
                _PIPELINES[index] = _open_pipeline(index, max_bytes)
        self._pipeline = _PIPELINES[index]
        if self._pipeline.max_bytes != max_bytes:
            raise LoadError(f"this process has opened {self.name} already, with another limit on its memory")
        self._warnings: set[str] = set()
        self._card = card = self._pipeline.card
        log.info("using %s, %s, of compute capability %d.%d; %s", self.name, card.name, *card.capability, self._usage())

    def backend_for(self, graph: Graph, is_only_layer: bool) -> Backend:
        return OnnxBackend(self, TARGET, self._open)

    def _open(self, models: Sequence[OnnxModel]) -> list[Session]:
        # This comes first, since the weights may not fit.
        if (warning := widened_codes(models)) and warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s", warning)
        return self._pipeline.open(models, self.tf32)

    def chain(self, stages: Sequence[Stage], gives_indices: bool) -> "CudaChain":
        return CudaChain(self._pipeline, stages, gives_indices)

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        # The event loop calls this, and pinning a new slab would stall it. The lanes grow the pool when it is short.
        return np.ndarray(shape, dtype, self._pipeline.pinned.take(math.prod(shape) * dtype.itemsize, may_grow=False))

    def alive(self) -> bool:
        return self._card.responds()

    def report(self, model: str, precision: Precision) -> None:
        products = "" if FORMATS[precision].is_half else f", with products in {'TF32' if self.tf32 else 'fp32'}"
        log.info("model %s is %s on %s%s; %s", quoted(model), precision, self._card.name, products, self._usage())
        if warning := idle_tensor_cores(precision, self.tf32, self._card.capability):
            log.warning("model %s %s", quoted(model), warning)

    def _usage(self) -> str:
        used, total = self._card.memory()
        return f"{used / 1e9:.1f} of the card's {total / 1e9:.1f} GB are in use"


class CudaChain:
    def __init__(self, pipeline: Pipeline, stages: Sequence[Stage], gives_indices: bool = False) -> None:
        self._pipeline, self._stages, self._gives_indices = pipeline, stages, gives_indices
        self._schedules: dict[object, Schedule] = {}  # The one that was used longest ago is first.
        self._lock = threading.Lock()

    def __call__(self, batches: Sequence[Batch]) -> list[Array]:
        works = [self._work(x, extras) for x, extras in batches]
        return [self._pipeline.run(*works)] if len(works) == 1 else self._pipeline.run_together(works)

    def _work(self, x: Rows, extras: dict[str, Array]) -> Work:
        pieces = x if isinstance(x, list) else [x]
        shape, dtype = (sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[0].dtype
        if any(piece.dtype != dtype or piece.shape[1:] != shape[1:] for piece in pieces):
            raise ValueError("the pieces of a batch differ in type or width")
        key = shape, dtype, *[(name, extra.shape, extra.dtype) for name, extra in extras.items()]
        with self._lock:
            dtypes = dtype, FP32.dtype if self._gives_indices else dtype  # 16 bits would round an index.
            schedule = self._schedules.pop(key, None) or Schedule(
                self._stages, self._pipeline.edges, shape, dtypes, extras
            )
            self._schedules[key] = schedule
            if len(self._schedules) > _KEPT_SCHEDULES:
                del self._schedules[next(iter(self._schedules))]
        return Work(schedule, pieces, extras)


def _open_pipeline(index: int, max_bytes: int | None) -> Pipeline:
    card = None
    try:
        card = Card(index)
        # It prints advice for each library that pip did not install, even if the system has that library.
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()
        ort.set_default_logger_severity(3)  # It would warn, for every session, that CUDA is built in and no plug-in.
        pipeline = Pipeline(card, max_bytes)
        _check_edges(pipeline)
    except Exception as error:  # onnxruntime's exceptions share no other base.
        cause = (card and missing_machine_code(card.name, card.capability)) or error
        raise LoadError(f"CUDA device {index} does not work: {cause}") from error
    return pipeline


def _check_edges(pipeline: Pipeline) -> None:
    """Requests rely on the casts and on the check for finiteness, which no model's stored answers try."""
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    x[1, 3] = np.inf
    rows = Port("x", "x", 4, FP32.dtype, is_watched=True)
    copy = CudaChain(pipeline, [Stage(pipeline.edges.copy, (rows,), (rows._replace(name="y"),))])
    for dtype in (FP32.dtype, *HALF_TYPES):
        y = copy([(x.astype(dtype), {})])[0].astype(np.float32)
        if not (np.array_equal(y[::2], x[::2]) and np.isnan(y[1]).all()):
            raise RuntimeError(f"rows of {dtype} come back from it wrong")

"""One card as a `Device`."""

import contextlib
import io
import logging
import math
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnxruntime as ort

from ffnserve_ir.errors import LoadError, quoted
from ffnserve_ir.weight_formats import FORMATS, FP32, Precision

from ..device import Array, Rows, Step, Weights
from .advice import idle_tensor_cores, missing_machine_code
from .driver import Card
from .pipeline import LANES, Pipeline, Work
from .route import Route

log = logging.getLogger("ffnserve")

# A chain keeps the bindings of this many shapes of batch.
_KEPT_ROUTES = 64
_PIPELINES: dict[int, Pipeline] = {}
_OPENING = threading.Lock()


class Cuda:
    batch_tokens = 8192
    batch_values = 1 << 27
    lanes = LANES
    half_types = frozenset(row.dtype for row in FORMATS.values() if row.is_half)
    marks_failed_rows = True

    def __init__(self, index: int, tf32: bool, max_bytes: int | None) -> None:
        self.name, self.tf32 = f"cuda:{index}", tf32
        with _OPENING:
            if index not in _PIPELINES:
                _PIPELINES[index] = _open_pipeline(index, max_bytes)
        self._pipeline = _PIPELINES[index]
        if self._pipeline.max_bytes != max_bytes:
            raise LoadError(f"this process has opened {self.name} already, with another limit on its memory")
        self._card = card = self._pipeline.card
        # Each session makes cuBLAS handles of its own, so layers share the stages that have no weights.
        self._weightless = WeakValueDictionary[bytes, ort.InferenceSession]()
        log.info("using %s, %s, of compute capability %d.%d; %s", self.name, card.name, *card.capability, self._usage())

    def open(self, graph: bytes, weights: Weights) -> ort.InferenceSession:
        if weights:
            return self._pipeline.open(graph, weights, self.tf32)
        if (session := self._weightless.get(graph)) is None:
            session = self._weightless[graph] = self._pipeline.open(graph, weights, self.tf32)
        return session

    def chain(self, steps: Sequence[Step]) -> "CudaChain":
        return CudaChain(self._pipeline, steps)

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
    def __init__(self, pipeline: Pipeline, steps: Sequence[Step]) -> None:
        self._pipeline, self._steps = pipeline, steps
        self._routes: dict[object, Route] = {}  # The one that was used longest ago is first.
        self._lock = threading.Lock()

    def run(self, x: Rows, extras: dict[str, Array]) -> Array:
        return self._pipeline.run(self._work(x, extras))

    def run_together(self, batches: Sequence[tuple[Rows, dict[str, Array]]]) -> list[Array]:
        return self._pipeline.run_together([self._work(x, extras) for x, extras in batches])

    def _work(self, x: Rows, extras: dict[str, Array]) -> Work:
        pieces = x if isinstance(x, list) else [x]
        shape, dtype = (sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[0].dtype
        if any(piece.dtype != dtype or piece.shape[1:] != shape[1:] for piece in pieces):
            raise ValueError("the pieces of a batch differ in type or width")
        key = shape, dtype, *[(name, extra.shape, extra.dtype) for name, extra in extras.items()]
        with self._lock:
            route = self._routes.pop(key, None) or Route(self._steps, self._pipeline.edges, shape, dtype, extras)
            self._routes[key] = route
            if len(self._routes) > _KEPT_ROUTES:
                del self._routes[next(iter(self._routes))]
        return Work(route, pieces, extras)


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
    for dtype in (FP32.dtype, *Cuda.half_types):
        copy = Step("copy", pipeline.edges.copy, extras=(), is_linear=True, width=4, widest=4)
        y = CudaChain(pipeline, [copy]).run(x.astype(dtype), {}).astype(np.float32)
        if not (np.array_equal(y[::2], x[::2]) and np.isnan(y[1]).all()):
            raise RuntimeError(f"rows of {dtype} come back from it wrong")

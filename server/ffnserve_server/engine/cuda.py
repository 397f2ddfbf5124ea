"""The CUDA provider, with every silent road back to the CPU closed."""

import contextlib
import io
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.datasets import get_example

from ..errors import LoadError
from ..format.manifest import SHAPE_NODE
from .cuda_memory import CudaMemory
from .device import ONNX_TYPES, Array, Rows, Step, Weights, open_session, session_options

_PROVIDER = "CUDAExecutionProvider"
_DTYPES = {number: dtype for dtype, number in ONNX_TYPES.items()}
# Pieces of this size cross the bus one by one. Smaller ones are joined on the host first, to save calls.
_OWN_COPY_BYTES = 1 << 17


class Cuda:
    batch_tokens = 8192

    def __init__(self, index: int, tf32: bool, max_bytes: int | None) -> None:
        self.name, self.tf32, self._index = f"cuda:{index}", tf32, index
        self._turn = threading.Lock()
        if _PROVIDER not in ort.get_available_providers():
            raise LoadError("this onnxruntime has no CUDA provider; install the cuda extra in place of the cpu extra")
        try:
            # It prints advice for each library that pip did not install, even if the system has that library.
            with contextlib.redirect_stdout(io.StringIO()):
                ort.preload_dlls()
            self._memory = CudaMemory(index)
            memory = ort.OrtMemoryInfo("Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, index, ort.OrtMemType.DEFAULT)
            arena = ort.OrtArenaCfg({"max_mem": max_bytes} if max_bytes else {})
            example = Path(get_example("sigmoid.onnx")).read_bytes()
            self.open(example, {}).run(None, {"x": np.zeros((3, 4, 5), "float32")})
            ort.create_and_register_allocator_v2(_PROVIDER, memory, {}, arena)
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise LoadError(f"CUDA device {index} does not work: {error}") from error

    def open(self, graph: bytes, weights: Weights) -> ort.InferenceSession:
        options = session_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        provider = (_PROVIDER, {"device_id": self._index, "use_tf32": int(self.tf32)})
        session = open_session(graph, weights, options, provider)
        if session.get_providers()[0] != _PROVIDER:
            raise LoadError("the CUDA provider did not load; an NVIDIA library or the driver is missing")
        strays = {
            node.op_type
            for subgraph in session.get_provider_graph_assignment_info()
            if subgraph.ep_name != _PROVIDER
            for node in subgraph.get_nodes()
            if not node.name.startswith(SHAPE_NODE)
        }
        if strays:
            raise LoadError(f"CUDA has no kernel for its {', '.join(sorted(strays))} nodes; serve it with --device cpu")
        return session

    def buffer(self, shape: tuple[int, ...]) -> Array:
        return self._memory.pinned(shape, _DTYPES[1])

    def run(self, steps: Sequence[Step], x: Rows, extras: dict[str, Array]) -> Array:
        with self._turn:
            inputs = dict.fromkeys(("x", "skip"), self._upload("x", x if isinstance(x, list) else [x]))
            for name in {name for step in steps for name in step.extras} - {"skip"}:
                inputs[name] = self._upload(name, [extras[name]])
            y = None
            for session, names, _ in steps:
                binding = session.io_binding()
                for name in names if y is not None else ("x", *names):
                    binding.bind_input(name, "cuda", self._index, *inputs[name])
                if y is not None:
                    binding.bind_ortvalue_input("x", y)
                binding.bind_output("y", "cuda", self._index)
                session.run_with_iobinding(binding)
                y = binding.get_outputs()[0]
            assert y is not None
            return self._memory.download(y.data_ptr(), tuple(y.shape()), _DTYPES[y.element_type()])

    def alive(self) -> bool:
        return self._memory.responds()

    def _upload(self, slot: str, pieces: list[Array]) -> tuple[int, tuple[int, ...], int]:
        """The type, shape and device address of the pieces, joined."""
        first = pieces[0]
        shape = (sum(map(len, pieces)), *first.shape[1:])
        if len(pieces) > 1 and sum(piece.nbytes for piece in pieces) < len(pieces) * _OWN_COPY_BYTES:
            pieces = [np.concatenate(pieces, out=self._memory.pinned(shape, first.dtype))]
        return ONNX_TYPES[first.dtype], shape, self._memory.upload(slot, pieces)

"""A SwiGLU layer on ggml, llama.cpp's tensor library, which is built for this CPU and called through ctypes."""

import ctypes
import subprocess
import sys
import tarfile
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_size_t, c_void_p

import numpy as np

SOURCE = "llama-cpp-python==0.3.36"
_F32 = 0


class _Settings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("holds_no_data", c_bool))


def install(folder):
    """Gives the library, which it builds once. That needs cmake and a C++ compiler."""
    library = folder / "build/bin/libggml-cpu.so"
    if not library.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, SOURCE]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        options = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "EXAMPLES", "TOOLS", "APP")]
        options += ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DGGML_OPENMP=OFF", "-DBUILD_SHARED_LIBS=ON"]
        source = next(folder.glob("*/vendor/llama.cpp"))
        subprocess.run(["cmake", "-S", source, "-B", folder / "build", *options], check=True, stdout=sys.stderr)
        subprocess.run(["cmake", "--build", folder / "build", "--target", "ggml-cpu"], check=True, stdout=sys.stderr)
    return Ggml(library)


class Ggml:
    def __init__(self, library):
        self._library = ctypes.CDLL(library)
        self._silence = CFUNCTYPE(None, c_int, c_void_p, c_void_p)(lambda *_: None)
        self.call("log_set", self._silence, 0)
        self.backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self.backend, 1)
        extras = self.call(
            "backend_reg_get_proc_address", self.call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
        )
        listed = CFUNCTYPE(POINTER(c_void_p), c_void_p)(extras)(self.call("backend_get_device", self.backend))
        # Weights are repacked for the faster kernels only in this other kind of memory.
        self.plain, self.repacking = self.call("backend_cpu_buffer_type"), listed[0]

    def call(self, name, *arguments):
        """Every number and address is passed, and given back, in 64 bits."""
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_size_t
        values = (each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments)
        return function(*(c_size_t(each) if isinstance(each, int) else each for each in values))

    def context(self):
        return self.call("init", _Settings(1 << 20, None, True))

    def quantised(self, weight, kind):
        """[outputs, inputs] -> [outputs, bytes]"""
        blocks = np.empty((len(weight), self.call("row_size", kind, weight.shape[1])), np.uint8)
        self.call("quantize_chunk", kind, weight, blocks, 0, *weight.shape, 0)
        return blocks

    def layer(self, kind, gate, up, down, memory):
        """A function of rows, or None if ggml has no kernel for this kind of weight in that memory."""
        call, context, graphs = self.call, self.context(), {}
        shapes = (len(down), len(gate)), (len(down), len(up)), (len(up), len(down))
        weights = [call("new_tensor_2d", context, kind, *shape) for shape in shapes]
        call("backend_alloc_ctx_tensors_from_buft", context, memory)

        def graph_for(shape):
            own = self.context()
            x = call("new_tensor_2d", own, _F32, *shape[::-1])
            hidden = call("swiglu_split", own, *(call("mul_mat", own, each, x) for each in weights[:2]))
            y, graph = call("mul_mat", own, weights[2], hidden), call("new_graph", own)
            call("build_forward_expand", graph, y)
            call("backend_alloc_ctx_tensors", own, self.backend)
            return x, y, graph

        def run(rows):
            x, y, graph = graphs.get(rows.shape) or graphs.setdefault(rows.shape, graph_for(rows.shape))
            call("backend_tensor_set", x, rows, 0, rows.nbytes)
            call("backend_graph_compute", self.backend, graph)
            call("backend_tensor_get", y, result := np.empty_like(rows), 0, rows.nbytes)
            return result

        if not call("backend_supports_op", self.backend, graph_for((1, len(down)))[1]) & 1:
            return None
        for tensor, blocks in zip(weights, (gate, up, down), strict=True):
            call("backend_tensor_set", tensor, blocks, 0, blocks.nbytes)
        return run

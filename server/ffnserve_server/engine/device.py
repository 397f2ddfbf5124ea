"""What the CPU and CUDA devices have in common."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import ml_dtypes
import numpy as np
import onnxruntime as ort

from ffnserve_ir.matrix import Array as Array
from ffnserve_ir.weight_formats import Precision

Engine = Literal["auto", "onnxruntime"]
# A batch, whole or as pieces to be joined along their first axis.
Rows = Array | list[Array]
Weights = Mapping[str, Array]
# These are ONNX's numbers for the types that a stage takes, gives or has weights in.
ONNX_TYPES: dict[np.dtype[Any], int] = {
    np.dtype(dtype): number
    for dtype, number in (("f4", 1), ("u1", 2), ("i8", 7), ("bool", 9), ("f2", 10), (ml_dtypes.bfloat16, 16))
}


class Step(NamedTuple):
    """One loaded stage."""

    name: str
    session: ort.InferenceSession
    extras: tuple[str, ...]  # These are its inputs beside `x`.
    is_linear: bool  # It has no norm or activation, which could hide an overflow.
    width: int | None  # This is the width of its output, or None if it reads neurons.
    widest: int  # As far as can be told, no tensor in it has more values than this for each token.


class Chain(Protocol):
    """Steps that are ready to run. Each one's `y` is the next one's `x`, and any may take the first `x` as `skip`."""

    def run(self, x: Rows, extras: dict[str, Array]) -> Array: ...

    def run_together(self, batches: Sequence[tuple[Rows, dict[str, Array]]]) -> list[Array]:
        """Runs one batch on each of the device's lanes, all in flight at once."""


class Device(Protocol):
    name: str
    tf32: bool
    batch_tokens: int  # This is the default token budget.
    batch_values: int  # A batch's tokens times the width of its widest tensor stay within this.
    lanes: int  # This many batches can be in flight at once, each from a thread of its own.
    half_types: frozenset[np.dtype[Any]]  # Beside float32, it takes rows of these types, and answers in the same.
    marks_failed_rows: bool  # If any value of a result's row is not finite, it makes the whole row NaN.

    def open(self, graph: bytes, weights: Weights) -> ort.InferenceSession: ...

    def chain(self, steps: Sequence[Step]) -> Chain: ...

    def buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An uninitialised array in the memory that this device reads fastest."""

    def alive(self) -> bool:
        """Whether it can still compute, after a run has failed."""

    def report(self, model: str, precision: Precision) -> None:
        """Logs what an operator should know of a model that has just loaded."""


def joined(x: Rows) -> Array:
    if isinstance(x, list):
        return x[0] if len(x) == 1 else np.concatenate(x)
    return x


def session_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    # With more, each session would start a pool of its own. onnxruntime's global pool spins when it is idle.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Failures arrive as exceptions too.
    # A memory pattern is kept for every input shape ever seen, and an arena for each session keeps its own peak.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Weights that are stored narrower than they are used must be widened once at load, however large they are.
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", "0")
    return options


def open_session(graph: bytes, weights: Weights, options: ort.SessionOptions, provider: Any) -> ort.InferenceSession:
    """The session copies its weights, and is given no folder: onnxruntime would keep the files there mapped."""
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    values = [
        ort.OrtValue.ortvalue_from_numpy_with_onnx_type(tensor, ONNX_TYPES[tensor.dtype]) for tensor in weights.values()
    ]
    if values:
        options.add_external_initializers(list(weights), values)
    return ort.InferenceSession(graph, options, [provider], enable_fallback=0)


def available_threads(cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this process may use. onnxruntime would count the host's, whatever the container's quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    version_2 = [[cgroup / group / "cpu.max"] for group in (own, *own.parents)]
    version_1 = [cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"]
    for files in (*version_2, version_1):
        if files[0].exists():
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota.isdigit():
                limits.append(math.floor(int(quota) / int(period)))
    return max(1, min(limits))

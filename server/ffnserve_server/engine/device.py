"""What the CPU and CUDA devices have in common."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

Array = NDArray[Any]
# A batch, whole or as pieces to be joined along their first axis.
Rows = Array | list[Array]


class Step(NamedTuple):
    """One loaded stage."""

    session: ort.InferenceSession
    extras: tuple[str, ...]  # its inputs beside `x`


class Device(Protocol):
    name: str
    tf32: bool
    batch_tokens: int  # the default token budget
    precisions: tuple[str, ...]

    def open(self, graph: Path, weights: str | None, heavy: bool) -> ort.InferenceSession:
        """`weights` is a file beside the graph. `heavy` is false if there is too little arithmetic for threads."""

    def buffer(self, shape: tuple[int, ...]) -> Array:
        """An uninitialised float32 array in the memory that this device reads fastest."""

    def run(self, steps: Sequence[Step], x: Rows, extras: dict[str, Array]) -> Array:
        """Feeds each step's `y` to the next as `x`, and the first `x` to any as `skip`. Threads take turns."""

    def alive(self) -> bool:
        """Whether it can still compute, after a run has failed."""


def session_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Failures arrive as exceptions too.
    # A memory pattern is kept for every input shape ever seen, and an arena for each session keeps its own peak.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Each session has its own pool, and only one session runs at a time: the rest must sleep.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def open_session(graph: Path, weights: str | None, options: ort.SessionOptions, provider: Any) -> ort.InferenceSession:
    # Left to itself, onnxruntime keeps weight files mapped, and copying a model over its folder kills the process.
    # It cannot take a copy of 2 GB or more.
    if weights and graph.with_name(weights).stat().st_size < 1 << 31:
        content = np.memmap(graph.with_name(weights), mode="r")
        options.add_external_initializers_from_files_in_memory([weights], [content], [len(content)])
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

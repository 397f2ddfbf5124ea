"""Runs layers on our own CPU kernels or on onnxruntime. Export verifies with the same code that serves."""

import logging

import onnxruntime as ort

from ffnserve_ir.errors import LoadError

from .cpu import Cpu
from .cuda.advice import unused_card
from .cuda.sessions import PROVIDER
from .device import Array, Device, Engine, Program
from .layer import LoadedLayer, row_errors
from .pool import available_threads
from .stack import stack

__all__ = [
    "Array",
    "Device",
    "Engine",
    "LoadedLayer",
    "Program",
    "available_threads",
    "open_device",
    "row_errors",
    "stack",
]

log = logging.getLogger("ffnserve")


def open_device(
    name: str, threads: int, tf32: bool = False, max_bytes: int | None = None, engine: Engine = "auto"
) -> Device:
    """`name` is auto, cpu, cuda or cuda:N. Only auto may settle for the CPU."""
    if name == "cpu":
        return Cpu(threads, engine)
    try:
        return _open_cuda(int(name.partition(":")[2] or 0), tf32, max_bytes)
    except LoadError as error:
        if name != "auto":
            raise
        if remedy := unused_card():
            log.warning("using the CPU on a machine with an NVIDIA GPU, because %s (%s)", error, remedy)
        else:
            log.info("using the CPU, because %s", error)
        return Cpu(threads, engine)


def _open_cuda(index: int, tf32: bool, max_bytes: int | None) -> Device:
    if PROVIDER not in ort.get_available_providers():
        raise LoadError("this onnxruntime has no CUDA provider; install the cuda extra in place of the cpu extra")
    try:
        from .cuda.device import Cuda
    except ImportError as error:
        raise LoadError(f"CUDA needs cuda-bindings, which the cuda extra installs: {error}") from error
    return Cuda(index, tf32, max_bytes)

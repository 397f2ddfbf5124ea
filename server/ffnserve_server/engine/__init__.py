"""Runs layers on our own CPU kernels or on onnxruntime. Export verifies with the same code that serves."""

import logging

from ..errors import LoadError
from .cpu import Cpu
from .cuda import Cuda
from .device import Array, Device, Engine, available_threads
from .layer import LoadedLayer, NeuronUse, row_errors
from .program import Program, SessionChain

__all__ = [
    "Array",
    "Device",
    "Engine",
    "LoadedLayer",
    "NeuronUse",
    "Program",
    "SessionChain",
    "available_threads",
    "open_device",
    "row_errors",
]

log = logging.getLogger("ffnserve")


def open_device(
    name: str, threads: int, tf32: bool = False, max_bytes: int | None = None, engine: Engine = "auto"
) -> Device:
    """`name` is auto, cpu, cuda or cuda:N. Only auto may settle for the CPU."""
    if name == "cpu":
        return Cpu(threads, engine)
    try:
        return Cuda(int(name.partition(":")[2] or 0), tf32, max_bytes)
    except LoadError as error:
        if name != "auto":
            raise
        log.info("using the CPU, because %s", error)
        return Cpu(threads, engine)

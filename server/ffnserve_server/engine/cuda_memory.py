"""Reused buffers on both sides of the bus, and the copies between them.

onnxruntime's own copy calls hold the GIL, which would stop the event loop for as long as each copy takes.
Calls through ctypes release it.
"""

import ctypes
import math
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from .device import Array

_TO_DEVICE, _TO_HOST = 1, 2
# Pinned pages cannot be swapped, and replies to slow readers hold theirs. Past this, ordinary memory serves.
_MAX_PINNED_BYTES = 2 << 30


def _size_class(size: int) -> int:
    return max(1 << 16, 1 << (size - 1).bit_length())


class CudaMemory:
    def __init__(self, index: int) -> None:
        self._runtime = ctypes.CDLL("libcudart.so.13")
        self._index = index
        self._free_pinned: defaultdict[int, list[int]] = defaultdict(list)
        self._pinned_bytes = 0
        self._slots: dict[str, tuple[int, int]] = {}
        count = ctypes.c_int()
        self._call("cudaGetDeviceCount", ctypes.byref(count))
        if index >= count.value:
            raise RuntimeError(f"this machine has {count.value} CUDA devices")

    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An array whose memory returns to the pool when its last view is dropped."""
        count = math.prod(shape)
        size = _size_class(count * dtype.itemsize)
        try:
            address = self._free_pinned[size].pop()
        except IndexError:
            if self._pinned_bytes + size > _MAX_PINNED_BYTES:
                return np.empty(shape, dtype)
            address = self._allocate("cudaMallocHost", size)
            self._pinned_bytes += size
        block = (ctypes.c_char * size).from_address(address)
        weakref.finalize(block, self._free_pinned[size].append, address)
        return np.frombuffer(memoryview(block), dtype, count).reshape(shape)

    def upload(self, slot: str, pieces: list[Array]) -> int:
        """Copies them, back to back, into the device buffer of that name, which only grows. Returns its address."""
        self._call("cudaSetDevice", self._index)
        size = _size_class(sum(piece.nbytes for piece in pieces))
        if slot in self._slots and self._slots[slot][1] < size:
            self._call("cudaFree", ctypes.c_void_p(self._slots.pop(slot)[0]))
        if slot not in self._slots:
            self._slots[slot] = self._allocate("cudaMalloc", size), size
        address = end = self._slots[slot][0]
        for piece in map(np.ascontiguousarray, pieces):
            self._copy(end, piece.ctypes.data, piece.nbytes, _TO_DEVICE)
            end += piece.nbytes
        # A copy from ordinary memory may return early, and onnxruntime's streams do not wait for this one.
        self._call("cudaStreamSynchronize", None)
        return address

    def download(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array = self.pinned(shape, dtype)
        self._copy(array.ctypes.data, address, array.nbytes, _TO_HOST)
        return array

    def responds(self) -> bool:
        """A fatal error sticks to the device's context, and comes back from every later call."""
        return not (self._runtime.cudaSetDevice(self._index) or self._runtime.cudaDeviceSynchronize())

    def _allocate(self, function: str, size: int) -> int:
        address = ctypes.c_void_p()
        self._call("cudaSetDevice", self._index)
        self._call(function, ctypes.byref(address), ctypes.c_size_t(size))
        return address.value or 0

    def _copy(self, to: int, source: int, size: int, direction: int) -> None:
        self._call("cudaMemcpy", ctypes.c_void_p(to), ctypes.c_void_p(source), ctypes.c_size_t(size), direction)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._runtime, function)(*arguments):
            self._runtime.cudaGetLastError()  # Clears it, or onnxruntime's next check would report it again.
            self._runtime.cudaGetErrorString.restype = ctypes.c_char_p
            raise RuntimeError(f"{function} failed: {self._runtime.cudaGetErrorString(status).decode()}")

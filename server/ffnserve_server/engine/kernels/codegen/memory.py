"""The memory that kernels work in."""

import math
import mmap
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ffnserve_ir.matrix import Array

_FRAME_SLOTS = 4096


def allocate(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros on pages of their own, which go back to the system with the array."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has this, and a kernel may be built without it.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, count).reshape(shape)


def owned(vector: Array) -> Array:
    """A copy in float32. A tensor as it was read is a view of a whole file."""
    copy = allocate(vector.shape, np.float32)
    copy[:] = vector
    return copy


def output(shape: tuple[int, ...]) -> Array:
    """Room for one call's result."""
    return np.empty(shape, np.float32)


def address_of(array: Array) -> int:
    return array.ctypes.data


class Slot(IntEnum):
    """The places in a frame, which is the table of what changes from call to call. Most hold an address."""

    TOKENS = 0
    INPUT = 1
    OUTPUT = 2
    EDIT_COUNT = 3
    EDIT_PLACES = 4
    EDIT_CHANGES = 5
    PAIRS = 6  # In a mixture, this counts each token once for each of its experts.
    BLOCK_COUNT = 7
    SEQUENCES = 8
    PADDED_LENGTH = 9
    LENGTHS = 10
    SCRATCH = 11  # This and all that follow it are scratch space.


class Buffer(NamedTuple):
    """[rows, width] of 32-bit values, within the rows of `stride` values whose address the frame has in this slot."""

    slot: int
    width: int
    rows_per_token: int
    stride: int
    offset: int = 0

    @property
    def token_values(self) -> int:
        return self.rows_per_token * self.stride

    @property
    def rows(self) -> Slot:
        """Where the frame has the number of its rows."""
        return Slot.PAIRS if self.rows_per_token > 1 else Slot.TOKENS


class Workspace:
    """The frame and the scratch space. A device runs one program at a time, so they all share this."""

    def __init__(self) -> None:
        self.frame = np.zeros(_FRAME_SLOTS, np.int64)
        self._scratch: dict[int, Array] = {}

    def reserve(self, buffers: set[Buffer], tokens: int) -> None:
        """Scratch space only grows, so a program that has reserved for some tokens need not ask again."""
        for buffer in buffers:
            slot, values = buffer.slot, tokens * buffer.token_values
            if slot >= Slot.SCRATCH and len(self._scratch.get(slot, ())) < values:
                self._scratch[slot] = allocate((values,), np.float32)
                self.frame[slot] = address_of(self._scratch[slot])

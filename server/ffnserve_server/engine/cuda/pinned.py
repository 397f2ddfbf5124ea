"""Pinned host memory, which the card can copy to and from while it computes."""

import ctypes
import logging
import threading
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Callable

import numpy as np

from ..device import Array

log = logging.getLogger("ffnserve")

# Pinning is slow and unpinning stops the card, so the pool grows by large slabs, and keeps them.
SLAB_BYTES = 256 << 20
# Pinned pages cannot be swapped, and replies to slow readers hold theirs. Past this, ordinary memory serves.
MAX_SLABS = 8
_ALIGNMENT = 256


class _Slab:
    def __init__(self, address: int, size: int) -> None:
        self.memory = memoryview((ctypes.c_char * size).from_address(address))
        self._gaps = [(0, size)]  # These are the free stretches, in order. No two touch.

    def take(self, size: int) -> int | None:
        """The start of the first free stretch that is long enough."""
        for place, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[place : place + 1] = [(start + size, stop)] if start + size < stop else []
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        first = last = bisect(self._gaps, (start, stop))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == stop:
            stop = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, stop)]


class PinnedPool:
    """Freed neighbours are joined, so a burst of one size leaves the pool fit for any other. Any thread may use it."""

    def __init__(self, pin: Callable[[int], int], slab_bytes: int = SLAB_BYTES, max_slabs: int = MAX_SLABS) -> None:
        """`pin` gives the address of that many new bytes, or raises RuntimeError."""
        self._pin, self._slab_bytes, self._max_slabs = pin, slab_bytes, max_slabs
        self._slabs: list[_Slab] = []
        self._lock, self._growing = threading.Lock(), threading.Lock()
        # The collector may drop a block while this very thread holds the lock, so blocks come back through a queue.
        self._dropped: deque[tuple[_Slab, int, int]] = deque()

    def take(self, size: int, may_grow: bool) -> Array:
        """Bytes that return to the pool when their last view is dropped. If it has no room, they are not pinned."""
        block = self._find(size)
        if block is None and may_grow and size <= self._slab_bytes:
            with self._growing:
                block = self._find(size)  # Another thread may have grown the pool meanwhile.
                if block is None:
                    self._grow()
                    block = self._find(size)
        return np.empty(size, np.uint8) if block is None else block

    def _find(self, size: int) -> Array | None:
        rounded = max(_ALIGNMENT, size + -size % _ALIGNMENT)
        with self._lock:
            while self._dropped:
                slab, first, stop = self._dropped.popleft()
                slab.give_back(first, stop)
            for slab in self._slabs:
                if (start := slab.take(rounded)) is not None:
                    block = np.frombuffer(slab.memory, np.uint8, size, start)
                    weakref.finalize(block, self._dropped.append, (slab, start, start + rounded))
                    return block
        return None

    def _grow(self) -> None:
        if len(self._slabs) < self._max_slabs:
            try:
                self._slabs.append(_Slab(self._pin(self._slab_bytes), self._slab_bytes))
            except RuntimeError as error:
                self._max_slabs = len(self._slabs)
                log.warning("no more memory can be pinned, so some copies to and from the card will be slow: %s", error)

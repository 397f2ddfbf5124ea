"""Settings of the process's memory that suit a stream of short requests."""

import gc

from ..engine.heap import GLIBC

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def tune_for_serving() -> None:
    """Call after loading."""
    # What start-up made lives for good, and a few dozen open requests must not set the collector off.
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
    # glibc would hand each large buffer back to the system, and the next request would fault its pages in again.
    if GLIBC:
        GLIBC.mallopt(_MMAP_THRESHOLD, 32 << 20)
        GLIBC.mallopt(_TRIM_THRESHOLD, 64 << 20)

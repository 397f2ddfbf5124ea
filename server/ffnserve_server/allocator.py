"""Settings of the process's memory that suit a stream of short requests."""

import ctypes
import gc
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def tune_for_serving() -> None:
    """Call after loading."""
    # What start-up made lives for good, and a few dozen open requests must not set the collector off.
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
    # glibc would hand each large buffer back to the system, and the next request would fault its pages in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)

"""Settings of the process's memory that suit a stream of short requests."""

import ctypes
import gc
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_for_serving() -> None:
    """Call after loading."""
    # What start-up made lives for good, and a few dozen open requests must not set the collector off.
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
    # glibc would hand each large buffer back to the system, and the next request would fault its pages in again.
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 << 20)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 64 << 20)


def release_free_pages() -> None:
    """Loading a layer leaves holes in the heap as large as its weights."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)

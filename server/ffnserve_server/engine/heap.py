"""glibc's allocator, where the process has it."""

import ctypes
import platform

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_free_pages() -> None:
    """Loading a layer leaves holes in the heap as large as its weights."""
    if GLIBC:
        GLIBC.malloc_trim(0)

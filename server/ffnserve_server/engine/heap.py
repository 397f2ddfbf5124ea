"""Gives the system back the memory that only loading needed."""

import ctypes
import mmap
import platform
import re
from pathlib import Path

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_free_pages() -> None:
    """Loading a layer leaves holes in the heap as large as its weights."""
    if GLIBC:
        GLIBC.malloc_trim(0)


def release_compiler_pages() -> None:
    """Compiling brings in tens of megabytes of LLVM's code. It is never written, so it can be read again if needed."""
    maps = Path("/proc/self/maps")
    if GLIBC and maps.exists():
        for bounds in re.findall(rb"^(\w+)-(\w+) r-xp .*/libllvmlite\.so$", maps.read_bytes(), re.MULTILINE):
            start, stop = (int(bound, 16) for bound in bounds)
            GLIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)

"""Lets the kernels borrow the OpenMP threads of the program that they run in.

PyTorch's threads spin between its operators. A thread of ours would have to share a core with one of them, so a call
from within a model runs on those threads instead, which are also awake already.
"""

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache


class _Loan(threading.local):
    threads = 0


loan = _Loan()
_forked = False


@cache
def runtime() -> ctypes.CDLL | None:
    """GNU's OpenMP, if the process has it already. PyTorch's builds for Linux do."""
    with suppress(OSError):
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    return None


def lend_threads(count: int) -> None:
    """Until this is called with 0, kernels on this thread use an OpenMP team of this size."""
    # A forked child's OpenMP would wait for threads that only the parent has.
    loan.threads = count if count > 1 and not _forked and runtime() else 0


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)

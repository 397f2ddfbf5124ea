"""Makes a fork wait for work that holds locks which the child would need: Python's for imports, LLVM's, onnxruntime's.

A child has only the thread that forked, so a lock that another thread held would stay held in it for ever.
"""

# These take locks of their own before a fork. Hooks run last first, so ours runs before theirs, while they are free.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_holders: list[int] = []  # A thread's id is here once for each block that it is in.
_forking: set[int] = set()


@contextmanager
def delay_forks() -> Iterator[None]:
    """Any number of threads may be inside at once. None may wait there for another thread that has yet to enter."""
    thread = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: not _forking or thread in _holders)
        _holders.append(thread)
    try:
        yield
    finally:
        with _changed:
            _holders.remove(thread)
            _changed.notify_all()


def _before_fork() -> None:
    thread = threading.get_ident()
    with _changed:
        _forking.add(thread)
        _changed.wait_for(lambda: _forking.issuperset(_holders))


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _holders[:] = [thread for thread in _holders if thread == threading.get_ident()]
    _forking.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)

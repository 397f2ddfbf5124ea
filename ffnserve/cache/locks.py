"""Who is using an entry. A user has a shared lock on its folder, and removing it takes an exclusive one.

Such a lock belongs to an open file. So a forked child has it too, and it ends with its last process, however that ends.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .entries import ENTRY_NAME, cache_folder, private

_WRITER_LOCK = ".lock"
_held: dict[Path, int] = {}  # Never closed: a model reads its folder again for neurons, gradients and reloads.


def hold(folder: Path) -> int | None:
    """Keeps the entry that `folder` is in, if any, until this process ends. Gives the descriptor that has the lock."""
    real, cache = folder.resolve(), cache_folder().resolve()
    entry = next((path for path in (real, *real.parents) if path.parent == cache), None)
    if entry is None or not ENTRY_NAME.fullmatch(entry.name):
        return None
    if entry not in _held or not _is_at(_held[entry], entry):
        if (descriptor := _share(entry)) is None:
            return None
        _held[entry] = descriptor
    with suppress(OSError):  # The cache may be read-only.
        os.utime(_held[entry])
    return _held[entry]


@contextmanager
def writing(entry: Path) -> Iterator[None]:
    """Makes the entry, and waits to be its only writer. So servers that start together export once."""
    while (descriptor := _share(private(entry))) is None:
        pass
    try:
        (entry / _WRITER_LOCK).touch(0o600)
        with (entry / _WRITER_LOCK).open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
    finally:
        os.close(descriptor)


@contextmanager
def claimed(entry: Path) -> Iterator[bool]:
    """Gives whether nobody is using or writing the entry. If so, nobody can start to until the end."""
    with ExitStack() as stack:

        def lock(path: Path) -> int:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor

        try:
            is_free = _is_at(lock(entry), entry)
            # An export by an earlier release takes only this lock.
            if (entry / _WRITER_LOCK).is_file() and not (entry / _WRITER_LOCK).is_symlink():
                lock(entry / _WRITER_LOCK)
        except (BlockingIOError, FileNotFoundError):
            is_free = False
        yield is_free


def _share(entry: Path) -> int | None:
    """None if the entry is not there, or was removed while this waited."""
    try:
        descriptor = os.open(entry, os.O_RDONLY)
    except FileNotFoundError:
        return None
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if _is_at(descriptor, entry):
        return descriptor
    os.close(descriptor)
    return None


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False

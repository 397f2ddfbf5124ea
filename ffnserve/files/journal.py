"""The results that a job has had so far, kept beside its output so that --resume need not ask for them again.

A job that resumes reads its input from the start and writes a new output, so this works for every format. The file
has one line of JSON that says what the job is, and then a frame for each chunk.
"""

import fcntl
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..client.packing import Array
from ..errors import ModelChangedError

# A frame begins with checksums of the chunk's input and of its results. One that a crash left unfinished fails its own.
_FRAME = struct.Struct("<II")
_START_AGAIN = "run it without --resume to start again"

Identity = dict[str, str]  # Each key names, for a message, something that must not have changed.


class CannotResumeError(ValueError):
    """The journal is kept, since the job may still be resumed once this has been put right."""


class Journal:
    def __init__(self, file: BinaryIO, is_replaying: bool) -> None:
        self._file, self._is_replaying = file, is_replaying
        self.has_results = is_replaying

    def results(self, rows: Array, shape: tuple[int, int], compute: Callable[[], Array]) -> Array:
        """[tokens, d_in] -> `shape` in the same type, from the journal if it has them."""
        checksum = _checksum(rows)
        if self._is_replaying and (kept := self._replay(checksum, np.empty(shape, rows.dtype))) is not None:
            return kept
        results = np.ascontiguousarray(compute(), rows.dtype)
        self._file.write(_FRAME.pack(checksum, _checksum(results)))
        self._file.write(_bytes_of(results))
        self._file.flush()
        self.has_results = True
        return results

    def _replay(self, checksum: int, results: Array) -> Array | None:
        start = self._file.tell()
        header = self._file.read(_FRAME.size)
        size = self._file.readinto(_bytes_of(results))  # type: ignore[attr-defined]
        if len(header) == _FRAME.size and size == results.nbytes:
            of_input, of_results = _FRAME.unpack(header)
            if of_results == _checksum(results):
                if of_input != checksum:
                    raise CannotResumeError(f"the input has changed since the job stopped; {_START_AGAIN}")
                return results
        self._is_replaying = False
        self._file.seek(start)
        self._file.truncate()
        return None


@contextmanager
def open_journal(out: Path, identity: Identity, resume: bool) -> Iterator[Journal]:
    """Removed when the job ends well, or fails in a way that running it again could not mend."""
    path = out.with_name(f".{out.name}.resume")
    with _locked(path) as file:
        earlier = _read_identity(file) if resume else None
        if earlier is None:
            file.seek(0)
            file.truncate()
            file.write(f"{json.dumps(identity)}\n".encode())
        elif changed := [name for name, value in identity.items() if earlier.get(name) != value]:
            raise CannotResumeError(f"{changed[0]} has changed since the job stopped; {_START_AGAIN}")
        journal, keep = Journal(file, earlier is not None), False
        try:
            yield journal
        except BaseException as error:
            is_final = isinstance(error, ValueError | ModelChangedError) and not isinstance(error, CannotResumeError)
            keep = journal.has_results and not is_final
            if keep and not isinstance(error, CannotResumeError):
                error.add_note("--resume continues from here")
            raise
        finally:
            if not keep:
                path.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotResumeError("another job is writing the same output") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield file


def _read_identity(file: BinaryIO) -> Identity | None:
    with suppress(ValueError):
        if isinstance(found := json.loads(file.readline(1 << 20)), dict):
            return found
    return None


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(array: Array) -> int:
    return zlib.crc32(_bytes_of(np.ascontiguousarray(array)))

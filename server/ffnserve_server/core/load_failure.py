"""Why a version of a model did not load, and when it is worth another try."""

import re
from dataclasses import dataclass
from time import monotonic
from typing import Self

from ffnserve_ir.errors import LoadError
from ffnserve_ir.selection import NoChosenLayerError

from .entries import printable

FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_REASON_CHARACTERS = 2000
# onnxruntime, CUDA, LLVM and the dynamic linker say what they lacked only in words.
_SHORTAGE = re.compile(
    r"bad_alloc|alloc_failed|failed to allocate|(cannot|unable to) allocate|out of memory|failed to map segment"
    r"|can't start new thread|pthread_create|resource temporarily unavailable|too many open files",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class LoadFailure:
    reason: str
    files: object  # These are as they were. A copy may bring the manifest first, so any change earns another try.
    is_skipped: bool  # The model has none of the layers that --layers chose, which is no fault.
    pause: float | None  # It is None if the fault is in the folder, so that waiting would not help.
    when: float

    @classmethod
    def of(cls, error: Exception, files: object, earlier: Self | None) -> Self:
        reason = " ".join((str(error) if isinstance(error, LoadError) else repr(error)).split())[:_REASON_CHARACTERS]
        pause = None
        if _is_transient(error):
            pause = min(2 * earlier.pause, _LONGEST_PAUSE_SECONDS) if earlier and earlier.pause else FIRST_PAUSE_SECONDS
        return cls(printable(reason), files, isinstance(error, NoChosenLayerError), pause, monotonic())

    def is_due(self) -> bool:
        return self.pause is not None and monotonic() >= self.when + self.pause


def _is_transient(error: BaseException | None) -> bool:
    """Whether the machine was at fault: it lacked memory, descriptors or threads, or could not read a file."""
    while error:
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            return True
        if isinstance(error, MemoryError) or _SHORTAGE.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False

"""How an export fails."""

from collections.abc import Iterator
from contextlib import contextmanager


class ExportError(ValueError):
    """A module or checkpoint cannot be exported, or its export does not match PyTorch."""


class DifferenceError(ExportError):
    """What was stored does not give the source's answers."""


class UnfitError(ExportError):
    """A module cannot be served on input of this shape."""


class MixingError(UnfitError):
    def __init__(self, what: str = "positions", how: str = "") -> None:
        super().__init__(f"the module mixes {what}{how}, so one request would change another's answer")


@contextmanager
def explained(source: str, always: bool = False) -> Iterator[None]:
    """Turns another library's exception into one line. With `always`, our own messages get the source's name too."""
    try:
        yield
    except ExportError as error:
        if not always:
            raise
        raise ExportError(f"cannot export {source}: {error}") from error
    except MemoryError as error:
        raise ExportError(f"there is not enough memory to export {source}; one layer must fit in float32") from error
    except Exception as error:
        if isinstance(error, ValueError | OSError):
            raise
        cause = "".join(str(error).strip().splitlines()[:1])
        raise ExportError(
            f"cannot export {source}, which holds something unexpected ({type(error).__name__}: {cause}); "
            "check that the library which wrote it still loads it"
        ) from error

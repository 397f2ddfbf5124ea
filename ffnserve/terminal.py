"""How the command and its child processes print."""

import warnings
from collections.abc import Sequence


def show_warnings_plainly() -> None:
    """A warning is one line, which replaces any progress bar that it interrupts."""
    warnings.formatwarning = lambda message, *_, **__: f"\rwarning: {message}\n"


def escaped(text: str) -> str:
    """Someone else's text as one line, with no character that a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def size_text(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with its cells escaped and in columns."""
    cells = [list(map(escaped, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]

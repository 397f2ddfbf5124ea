"""How loading fails, and how a message quotes other people's text."""

import reprlib


class LoadError(ValueError):
    """A model, device or setting cannot be used. The message is for the operator."""


def quoted(text: object) -> str:
    """Someone else's text, made fit for one line of a message."""
    if isinstance(text, list | dict):
        shown = reprlib.repr(text)  # This stops at a depth and a length.
    else:
        shown = ascii(text[:81])[1:-1] if isinstance(text, str) and not text.isprintable() else str(text)
    return f'"{shown[:80]}..."' if len(shown) > 80 else f'"{shown}"'

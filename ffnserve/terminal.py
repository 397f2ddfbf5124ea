"""How the command and its child processes print."""

import warnings


def show_warnings_plainly() -> None:
    """A warning is one line, which replaces any progress bar that it interrupts."""
    warnings.formatwarning = lambda message, *_, **__: f"\rwarning: {message}\n"

"""Selections of layers, such as `0,3-5`. The client uses this too, so it imports no library."""

import re
from collections.abc import Sequence

from .errors import LoadError, quoted


class NoChosenLayerError(LoadError):
    """A model has none of the layers of a selection."""


def select_layers(names: Sequence[str], selection: str | None) -> list[str]:
    """Those of `names` that a selection such as `0,3-5` or `encoder.0-5` picks. All that it picks must be there."""
    for stack, numbers in parse_selection(selection) if selection is not None else ():
        for number in numbers:
            if f"{stack}{number}" not in names:
                raise LoadError(_missing(f"{stack}{number}", names))
    return available_layers(names, selection)


def available_layers(names: Sequence[str], selection: str | None) -> list[str]:
    """Like `select_layers`, for a selection that several models share. Each needs only one of its layers."""
    if selection is None:
        return list(names)
    runs, chosen = parse_selection(selection), []
    for name in names:
        stack, dot, number = name.rpartition(".")
        if any(stack + dot == wanted and int(number) in numbers for wanted, numbers in runs):
            chosen.append(name)
    if not chosen:
        raise NoChosenLayerError(_missing(f"{runs[0][0]}{runs[0][1].start}", names))
    return chosen


def parse_selection(selection: str) -> list[tuple[str, range]]:
    """Each item's stack, which is empty or ends in a dot, and its numbers."""
    runs = []
    for item in selection.split(","):
        match = re.fullmatch(r"([a-z]+\.|)([0-9]{1,9})(?:-(?:\1)?([0-9]{1,9}))?", "".join(item.split()))
        if not match or int(match[3] or match[2]) < int(match[2]):
            raise LoadError(f"{quoted(item)} is not a layer or a range; write them as 0,3-5 or encoder.0-5")
        runs.append((match[1], range(int(match[2]), int(match[3] or match[2]) + 1)))
    return runs


def describe_layers(names: Sequence[str]) -> str:
    """The shortest selection that picks `names`."""
    runs: list[tuple[str, int, int]] = []
    for name in names:
        stack, dot, number = name.rpartition(".")
        if runs and runs[-1][0] == stack + dot and runs[-1][2] + 1 == int(number):
            runs[-1] = (*runs[-1][:2], int(number))
        else:
            runs.append((stack + dot, int(number), int(number)))
    return ",".join(f"{stack}{first}" + (f"-{last}" if last > first else "") for stack, first, last in runs)


def _missing(name: str, names: Sequence[str]) -> str:
    return f"there is no layer {name}; the layers are {describe_layers(names)}"

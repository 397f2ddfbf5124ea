"""Selections of layers, such as `0,3-5`. The client uses this too, so it imports no library."""

import re
from collections.abc import Sequence

from ..errors import LoadError, quoted


def select_layers(names: Sequence[str], selection: str | None) -> list[str]:
    """Those of `names` that a selection such as `0,3-5` or `encoder.0-5` picks."""
    if selection is None:
        return list(names)
    chosen = set()
    for item in selection.split(","):
        match = re.fullmatch(r"([a-z]+\.|)([0-9]{1,9})(?:-(?:\1)?([0-9]{1,9}))?", "".join(item.split()))
        if not match or int(match[3] or match[2]) < int(match[2]):
            raise LoadError(f"{quoted(item)} is not a layer or a range; write them as 0,3-5 or encoder.0-5")
        for number in range(int(match[2]), int(match[3] or match[2]) + 1):
            if (name := f"{match[1]}{number}") not in names:
                raise LoadError(f"there is no layer {name}; the layers are {describe_layers(names)}")
            chosen.add(name)
    return [name for name in names if name in chosen]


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

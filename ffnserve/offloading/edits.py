"""A change to some neurons at some positions, and whether it has landed."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor

from .function import EditedRows
from .passes import Pass

Neurons = Mapping[int, float] | None


class Edit:
    def __init__(self, neurons: Neurons, scale: Neurons, add: Neurons, positions: Iterable[int] | None) -> None:
        if neurons is None and scale is None and add is None:
            raise ValueError("say what to change: give neurons, scale or add, as in scale={17: 2.0}")
        self.values, self.factors, self.offsets = (_plain(each) for each in (neurons, scale, add))
        self._positions = None if positions is None else frozenset(map(int, positions))
        self._reached: set[int] = set()
        self._was_used = False

    def covers(self, tokens: Pass) -> Tensor:
        """[batch, tokens]"""
        self._was_used = True
        if self._positions is None:
            return torch.ones(tokens.batch, tokens.tokens, dtype=torch.bool)
        from_start, from_end = tokens.positions()
        real, wanted = from_start >= 0, torch.tensor(sorted(self._positions), dtype=torch.int64)
        self._reached.update(self._positions.intersection(torch.cat([from_start[real], from_end[real]]).tolist()))
        return real & (torch.isin(from_start, wanted) | torch.isin(from_end, wanted))

    def warn_if_it_missed(self, what: str, all_threads: bool) -> None:
        if not self._was_used:
            warn_of_no_use(what, all_threads, stacklevel=5)
        elif missed := sorted((self._positions or frozenset()) - self._reached):
            message = f"{what} never reached the positions {missed}; they count real tokens, from 0"
            warnings.warn(message, stacklevel=4)


def warn_of_no_use(what: str, all_threads: bool, stacklevel: int) -> None:
    advice = "wait for it inside the `with` statement" + ("" if all_threads else ", and give all_threads=True")
    warnings.warn(f"{what} was never used; if the model runs on another thread, {advice}", stacklevel=stacklevel)


def grouped(edits: Sequence[Edit], tokens: Pass) -> list[EditedRows]:
    """The pass's rows, by the edits that cover them."""
    groups = defaultdict[tuple[bool, ...], list[int]](list)
    for row, key in enumerate(zip(*(edit.covers(tokens).flatten().tolist() for edit in edits), strict=True)):
        groups[key].append(row)
    return [EditedRows(rows, combined(compress(edits, key))) for key, rows in groups.items()]


def combined(edits: Iterable[Edit]) -> dict[str, dict[int, float]]:
    """The client's options that do what these edits do, one after the other."""
    values, factors, offsets = dict[int, float](), dict[int, float](), dict[int, float]()
    for edit in edits:
        for index, value in edit.values.items():
            values[index] = value
            factors.pop(index, None)
            offsets.pop(index, None)
        for index, factor in edit.factors.items():
            factors[index] = factors.get(index, 1) * factor
            if index in offsets:
                offsets[index] *= factor
        for index, offset in edit.offsets.items():
            offsets[index] = offsets.get(index, 0) + offset
    return {"edit": values, "scale": factors, "add": offsets}


def _plain(neurons: Neurons) -> dict[int, float]:
    return {int(index): float(value) for index, value in (neurons or {}).items()}

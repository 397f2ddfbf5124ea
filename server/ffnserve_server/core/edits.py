"""A request's edits as arrays. A program can only set neurons, so one that is scaled or added to is read first."""

import numpy as np

from ..engine import Array
from .request import Edits, Pairs


class EditTable:
    """Each array has an entry for each neuron that is edited, in the order of `neurons`."""

    def __init__(self, edits: Edits) -> None:
        self.neurons = np.array(edits.neurons(), np.int64)
        self._values = self._column(edits.values, np.nan)
        self._factors, self._offsets = self._column(edits.factors, 1), self._column(edits.offsets, 0)
        self._is_set = ~np.isnan(self._values)
        self.needs_activations = not self._is_set.all()

    def values(self, tokens: int, activations: Array | None) -> Array:
        """[tokens, neurons] -> [tokens, neurons]: what to set them to"""
        before = self._values if activations is None else np.where(self._is_set, self._values, activations)
        with np.errstate(over="ignore", invalid="ignore"):  # The result is then refused.
            return np.broadcast_to(before * self._factors + self._offsets, (tokens, len(self.neurons)))

    def _column(self, pairs: Pairs, default: float) -> Array:
        column = np.full(len(self.neurons), default, np.float32)
        column[np.searchsorted(self.neurons, [index for index, _ in pairs])] = [number for _, number in pairs]
        return column

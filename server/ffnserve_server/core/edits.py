"""A request's edits as arrays."""

import numpy as np

from .request import Edits


class EditTable:
    """`changes` has a factor and an offset for each of `neurons`. One that is set has a factor of 0."""

    def __init__(self, edits: Edits) -> None:
        self.neurons = np.array(edits.neurons(), np.int64)
        self.changes = np.tile(np.array([1, 0], np.float32), (len(self.neurons), 1))
        (set_at, values), (scaled_at, factors), (added_at, offsets) = (
            (np.searchsorted(self.neurons, [index for index, _ in pairs]), np.array([n for _, n in pairs], np.float32))
            for pairs in edits
        )
        self.changes[set_at, 0], self.changes[set_at, 1] = 0, values
        with np.errstate(over="ignore", invalid="ignore"):  # The result is then refused.
            self.changes[scaled_at] *= factors[:, None]
            self.changes[added_at, 1] += offsets

"""Finds the rows in which a graph might hide an overflow.

A norm whose sum of squares is infinite gives zeros, and ReLU turns minus infinity into zero. Our own kernels see that
where it happens. A graph can be watched only between its stages.
"""

import numpy as np

from ..device import Array

# A row of this length leaves room to square it, or to add another like it first.
LONGEST_ROW = 4e18


def rows_at_risk(x: Array, is_linear: bool) -> Array | None:
    """[rows, ...] -> [rows], true for those that must not be answered, or None if there are none.

    A linear stage passes an overflow of its own on, so only a row that has already overflowed is at risk there.
    """
    if x.dtype == np.float32 and np.vdot(x, x) < LONGEST_ROW**2:
        return None
    wide = x.astype(np.float64).reshape(len(x), -1, x.shape[-1])
    lengths = np.sqrt(np.einsum("rtw,rtw->rt", wide, wide))
    at_risk: Array = ~(lengths < (np.inf if is_linear else LONGEST_ROW)).all(axis=1)
    return at_risk if at_risk.any() else None

"""Exact totals whose size no schema foretells, such as sums of squares with outliers in them.

Each value travels as three words, from coarse to fine, so the total is right to about 1e-17 however
large it is. The words tell the total, and how the sites' own totals were rounded to make it.
"""

import numpy as np

from flower_secure.sums.bounded.inquiry import Shape, Sum
from flower_secure.sums.bounded.rows import Floats, Total

# With a bound of 1, an exact sum carries every multiple of 2^-16 under 2^24 as it is.
_GRAIN, _UNITS = 2.0**-16, np.array([2.0**39, 1.0, 2.0**-39])
_LARGEST = 2.0**62


def wide_shape(length: int) -> Shape:
    """Describe an exact sum of this many values."""
    return Shape(len(_UNITS) * length + 1, 1.0)


def wide_total(values: Floats) -> Total:
    """Write a site's own total. If a value is too large or not finite, say only that."""
    fits = bool((np.abs(values) < _LARGEST).all())
    rest, words = values if fits else np.zeros(len(values)), []
    for unit in _UNITS[:-1]:
        words.append(np.rint(rest / unit / _GRAIN) * _GRAIN)
        rest = rest - words[-1] * unit
    return Total(np.concatenate([*words, rest / _UNITS[-1], [not fits]]))


def read_wide(total: Sum) -> Floats | None:
    """Return the values, or None if a site's did not fit."""
    if total.values[-1] > 0.5:
        return None
    return np.asarray(_UNITS @ total.values[:-1].reshape(len(_UNITS), -1))

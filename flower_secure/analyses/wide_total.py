"""Exact totals whose size no schema foretells, such as sums of squares with outliers in them."""

import numpy as np

from flower_secure.sums.bounded.inquiry import Shape
from flower_secure.sums.bounded.rows import Floats
from flower_secure.sums.bounded.wide_values import LARGEST


def wide_shape(length: int) -> Shape:
    """Describe an exact sum of this many values."""
    return Shape(length, 1.0, is_wide=True)


def all_or_none(values: Floats, largest: float = LARGEST) -> Floats:
    """Spoil all values if one is too large. The rest would be little but an outlier's own row."""
    return values if (np.abs(values) < largest).all() else np.full(len(values), np.nan)


def is_spoilt(values: Floats) -> bool:
    """Tell whether a site's own total was too large for this sum."""
    return bool(np.isnan(values).any())

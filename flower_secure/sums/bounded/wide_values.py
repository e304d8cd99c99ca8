"""Exact totals of any size, as wide numbers. One that a site cannot give hides the others' too.

Were that site to add 0, the sum would open to the total of the remaining sites, or of a single one.
"""

import secrets
from collections.abc import Sequence

import numpy as np

from flower_secure.crypto import wide
from flower_secure.sums.bounded.rows import Floats

LARGEST = 2.0**62
"""A site's own total is under this in magnitude, or spoils its value of the sum."""

_FRACTION_BITS = 56
# That of 2^16 sites. A spoiling number's range is 2^56 times as wide.
_LARGEST_SUM = LARGEST * 2**16


def write_wide(total: Floats) -> list[int]:
    """Give each value in fixed point, or a random number if it is too large or not finite."""
    fits = np.abs(total) < LARGEST
    scaled = np.rint(np.ldexp(np.where(fits, total, 0), _FRACTION_BITS))
    numbers = [int(each) for each in scaled.tolist()]
    for place in np.flatnonzero(~fits):
        numbers[place] = secrets.randbits(wide.SITE_BITS) - (1 << wide.SITE_BITS - 1)
    return numbers


def read_wide(numbers: Sequence[int]) -> Floats:
    """Return the totals, with NaN for those that a site spoilt."""
    values = np.ldexp(np.array(numbers, np.float64), -_FRACTION_BITS)
    return np.where(np.abs(values) < _LARGEST_SUM, values, np.nan)

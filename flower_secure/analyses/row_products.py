"""A matrix product in which each row's result depends on that row alone, to the last bit.

BLAS adds in an order that follows a row's place and the number of rows. Parameters that cancel can
magnify that rounding to a row's whole part, so that one patient's absence moves other patients'.
Here both factors are cut to so few bits that every partial sum is exact, in any order.
"""

import numpy as np

from flower_secure.sums.bounded.rows import Floats

_FLOAT_BITS = 53


def row_products(rows: Floats, parameters: Floats) -> Floats:
    """Return `rows @ parameters`. Each factor keeps about seven digits of its largest value."""
    bits = (_FLOAT_BITS - len(parameters).bit_length()) // 2
    return np.asarray(_shortened(rows, bits, axis=1) @ _shortened(parameters, bits, axis=0))


def _shortened(values: Floats, bits: int, axis: int) -> Floats:
    largest = np.abs(values).max(axis, keepdims=True)
    # The floor keeps a product of two units from underflowing.
    units = np.ldexp(1.0, np.maximum(np.frexp(largest)[1] - bits, -500))
    return np.asarray(np.rint(values / units) * units)

"""A random linear form of an integer vector, modulo the prime 2^61 - 1.

The vector is read as a matrix, and the entry in row i and column j has the coefficient
u[i]·v[j]. A given error then goes unnoticed with a chance of about 2^-60, and nearly all the
work is a float64 matrix product, which is exact here.
"""

import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto.ring import PIECE, Integers
from flower_secure.crypto.stream import Stream

BITS = 61
PRIME = (1 << BITS) - 1
COLUMNS = 1 << 11
# 11 bits of columns + 31 of value + 10 of limb stay under float64's 53.
_VALUE_BITS = 31
_LIMB_SHIFTS = range(0, BITS, 10)


def coefficients(seed: bytes, length: int) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Draw the factors of the rows and of the columns."""
    words = Stream(seed).words(COLUMNS + -(-length // COLUMNS), np.uint64) & np.uint64(PRIME)
    return words[COLUMNS:], words[:COLUMNS]


def linear_form(values: Integers, seed: bytes) -> int:
    """Evaluate the form that the seed selects."""
    rows, columns = coefficients(seed, values.size)
    limbs = np.stack([(columns >> np.uint64(shift)) & np.uint64(1023) for shift in _LIMB_SHIFTS], 1)
    factors = limbs.astype(np.float64)
    total = 0
    for start in range(0, values.size, PIECE):
        piece = values[start : start + PIECE]
        row_factors = rows[start // COLUMNS : (start + PIECE) // COLUMNS].astype(object)
        if values.itemsize > 4:
            total += _form(piece >> _VALUE_BITS, factors, row_factors) << _VALUE_BITS
            piece = piece & ((1 << _VALUE_BITS) - 1)
        total += _form(piece, factors, row_factors)
    return total % PRIME


def _form(piece: Integers, factors: NDArray[np.float64], rows: NDArray[np.object_]) -> int:
    matrix = np.zeros((len(rows), COLUMNS))
    matrix.ravel()[: piece.size] = piece
    by_limb = rows @ (matrix @ factors).astype(np.int64).astype(object)
    return sum(int(part) << shift for part, shift in zip(by_limb, _LIMB_SHIFTS, strict=True))

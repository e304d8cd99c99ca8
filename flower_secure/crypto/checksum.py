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
# 11 bits of columns + 31 of value + 8 of limb stay under float64's 53.
_VALUE_BITS = 31
_LIMB_SHIFTS = range(0, BITS, 8)


def coefficients(seed: bytes, length: int) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Draw the factors of the rows and of the columns."""
    words = Stream(seed).words(COLUMNS + -(-length // COLUMNS), np.uint64) & np.uint64(PRIME)
    return words[COLUMNS:], words[:COLUMNS]


def linear_form(values: Integers, seed: bytes) -> int:
    """Evaluate the form that the seed selects."""
    rows, columns = coefficients(seed, values.size)
    factors = columns.view(np.uint8).reshape(COLUMNS, -1).astype(np.float64)
    # For each row: the sums of its values' low and high parts, times each limb of the columns.
    low, high = np.zeros((2, len(rows), len(_LIMB_SHIFTS)))
    scratch = np.empty(PIECE)
    for start in range(0, values.size, PIECE):
        piece = values[start : start + PIECE]
        place = slice(start // COLUMNS, (start + PIECE) // COLUMNS)
        if values.itemsize > 4:
            high[place] = _as_rows(piece >> _VALUE_BITS, scratch) @ factors
            piece = piece & ((1 << _VALUE_BITS) - 1)
        low[place] = _as_rows(piece, scratch) @ factors
    total = _weigh(rows, low)
    if values.itemsize > 4:
        total += _weigh(rows, high) << _VALUE_BITS
    return total % PRIME


def _as_rows(piece: Integers, scratch: NDArray[np.float64]) -> NDArray[np.float64]:
    padded = scratch[: -(-piece.size // COLUMNS) * COLUMNS]
    padded[: piece.size] = piece
    padded[piece.size :] = 0
    return padded.reshape(-1, COLUMNS)


def _weigh(rows: NDArray[np.uint64], sums: NDArray[np.float64]) -> int:
    by_limb = rows.astype(object) @ sums.astype(np.int64).astype(object)
    return sum(int(part) << shift for part, shift in zip(by_limb, _LIMB_SHIFTS, strict=True))

"""What a site adds to a sum, or what a sum opens to, and the check value that goes with it."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flower_secure.crypto import channel, wide
from flower_secure.crypto.ring import PIECE, Integers
from flower_secure.crypto.stream import Stream
from flower_secure.errors import RoundError
from flower_secure.protocol.messages import Plan

_BLIND_BITS = 128

_PRIME_BITS = 61
CHECK_PRIME = (1 << _PRIME_BITS) - 1
CHECK_COLUMNS = 1 << 11
# 11 bits of columns + 31 of value + 8 of limb stay under float64's 53.
_VALUE_BITS = 31
_LIMB_SHIFTS = range(0, _PRIME_BITS, 8)


@dataclass(frozen=True, repr=False)
class Values:
    """The plan's `length` words, and its wide numbers. A protocol opens only their totals."""

    words: Integers
    wide: Sequence[int] = ()

    @property
    def digest(self) -> bytes:
        """A hash of an opened sum."""
        digest = hashlib.sha256(self.words.astype("<i8").tobytes())
        digest.update(wide.pack(wide.join(self.wide), len(self.wide)))
        return digest.digest()


def with_check(plan: Plan, values: Values) -> Values:
    """Append a site's check value, as one more wide number."""
    # Unblinded, the sum would show how often the sites' own check values wrap the prime.
    blind = CHECK_PRIME * secrets.randbits(_BLIND_BITS)
    return Values(values.words, [*values.wide, _check_value(plan, values) + blind])


def checked(plan: Plan, opened: Values) -> Values:
    """Return an opened sum without its check value, or raise unless the two match."""
    total = Values(opened.words, opened.wide[:-1])
    if opened.wide[-1] % CHECK_PRIME != _check_value(plan, total):
        raise RoundError("failed-check", "the opened sum does not match its check value")
    return total


def _check_value(plan: Plan, values: Values) -> int:
    seed = channel.derive(plan.digest, channel.label("check"), 64)
    factors = Stream(seed[32:]).words(len(values.wide), np.uint64).tolist()
    of_wide: int = sum(factor * x for factor, x in zip(factors, values.wide, strict=True))
    return (linear_form(values.words, seed[:32]) + of_wide) % CHECK_PRIME


def check_coefficients(seed: bytes, length: int) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Draw the factors of the rows and of the columns."""
    words = Stream(seed).words(CHECK_COLUMNS + -(-length // CHECK_COLUMNS), np.uint64) & np.uint64(
        CHECK_PRIME
    )
    return words[CHECK_COLUMNS:], words[:CHECK_COLUMNS]


def linear_form(values: Integers, seed: bytes) -> int:
    """Evaluate the random linear form that the seed selects, modulo the prime 2^61 - 1.

    The vector is read as a matrix, and the entry in row i and column j has the coefficient
    u[i]·v[j]. A given error then goes unnoticed with a chance of about 2^-60, and nearly all the
    work is a float64 matrix product, which is exact here.
    """
    rows, columns = check_coefficients(seed, values.size)
    factors = columns.view(np.uint8).reshape(CHECK_COLUMNS, -1).astype(np.float64)
    # For each row: the sums of its values' low and high parts, times each limb of the columns.
    low, high = np.zeros((2, len(rows), len(_LIMB_SHIFTS)))
    scratch = np.empty(PIECE)
    for start in range(0, values.size, PIECE):
        piece = values[start : start + PIECE]
        place = slice(start // CHECK_COLUMNS, (start + PIECE) // CHECK_COLUMNS)
        if values.itemsize > 4:
            high[place] = _as_rows(piece >> _VALUE_BITS, scratch) @ factors
            piece = piece & ((1 << _VALUE_BITS) - 1)
        low[place] = _as_rows(piece, scratch) @ factors
    total = _weigh(rows, low)
    if values.itemsize > 4:
        total += _weigh(rows, high) << _VALUE_BITS
    return total % CHECK_PRIME


def _as_rows(piece: Integers, scratch: NDArray[np.float64]) -> NDArray[np.float64]:
    padded = scratch[: -(-piece.size // CHECK_COLUMNS) * CHECK_COLUMNS]
    padded[: piece.size] = piece
    padded[piece.size :] = 0
    return padded.reshape(-1, CHECK_COLUMNS)


def _weigh(rows: NDArray[np.uint64], sums: NDArray[np.float64]) -> int:
    by_limb = rows.astype(object) @ sums.astype(np.int64).astype(object)
    return sum(int(part) << shift for part, shift in zip(by_limb, _LIMB_SHIFTS, strict=True))

"""Weights and metrics, in a fixed point so wide that they need no range."""

from collections.abc import Iterable
from fractions import Fraction

from flower_secure.crypto.ring import Integers
from flower_secure.protocol import limbs
from flower_secure.protocol.messages import limb_count

_ONE = 1 << 64
_BITS = 192
LARGEST = 2.0**127


def width(limit: int) -> int:
    """Return how many values one scalar takes."""
    return limb_count(_BITS, limit)


def encode(scalars: Iterable[Fraction], limit: int) -> list[int]:
    """Write scalars under `LARGEST` in magnitude, to the nearest 2^-64."""
    return [limb for scalar in scalars for limb in limbs.split(round(scalar * _ONE), _BITS, limit)]


def decode(values: Integers, limit: int) -> list[Fraction]:
    """Read summed scalars."""
    rows = values.reshape(-1, width(limit)).tolist()
    return [Fraction(limbs.join(row, limit), _ONE) for row in rows]

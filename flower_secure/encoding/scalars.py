"""Weights and metrics, in a fixed point so wide that they need no range."""

from collections.abc import Iterable
from fractions import Fraction

from flower_secure.crypto import wide

_FRACTION_BITS = 64
LARGEST = 2.0 ** (wide.SITE_BITS - _FRACTION_BITS)


def encode(scalars: Iterable[Fraction]) -> list[int]:
    """Write scalars under `LARGEST` in magnitude, to the nearest 2^-64."""
    return [round(scalar * (1 << _FRACTION_BITS)) for scalar in scalars]


def decode(numbers: Iterable[int]) -> list[Fraction]:
    """Read summed scalars."""
    return [Fraction(number, 1 << _FRACTION_BITS) for number in numbers]

"""Each tensor's range, and the modulus, from summed counts of magnitudes.

A site puts one count in each row of a table: the row of each tensor for its weight times its
largest change, and a last row for its weight. The columns are powers of four.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flower_secure.crypto.ring import Integers
from flower_secure.encoding.fixed_point import FLOAT_ERROR
from flower_secure.errors import RoundError
from flower_secure.protocol.messages import site_limit

BUCKETS = 96
_LEAST_EXPONENT = -64
SMALLEST = 2.0**_LEAST_EXPONENT
LARGEST = SMALLEST * 4.0 ** (BUCKETS - 1)

# Spare bits go first to room for growth, which saves exchanges, and then to precision.
LEAST_ROOM, _MOST_ROOM = 2.0, 64.0
_WEIGHT_ROOM = 4.0

MOST_LEVELS = round(0.5 / FLOAT_ERROR)
"""On a finer grid, float64 would lose more than the rounding to a step does."""


def count_magnitudes(magnitudes: Sequence[float], out: Integers) -> None:
    """Mark, in a zeroed table, the least power of four that bounds each magnitude."""
    for row, magnitude in enumerate(magnitudes):
        out[row * BUCKETS + _bucket(magnitude)] = 1


def band_top(magnitude: float) -> float:
    """Return the least power of four that bounds a magnitude."""
    return SMALLEST * 4.0 ** _bucket(magnitude)


def _bucket(magnitude: float) -> int:
    return math.ceil((math.log2(max(magnitude, SMALLEST)) - _LEAST_EXPONENT) / 2)


@dataclass(frozen=True)
class Magnitudes:
    """What the summed table says: a bound for each tensor, and two for every weight."""

    bounds: tuple[float, ...]
    least_weight: float
    most_weight: float = math.inf

    @classmethod
    def read(cls, counts: Integers) -> "Magnitudes":
        """Read a summed table."""
        rows = [np.flatnonzero(row) for row in counts.reshape(-1, BUCKETS)]
        if not all(row.size for row in rows):
            raise RoundError("failed-check", "the counts of magnitudes have an empty row")
        *bounds, most_weight = (SMALLEST * 4.0 ** int(row[-1]) for row in rows)
        return cls(tuple(bounds), SMALLEST * 4.0 ** (int(rows[-1][0]) - 1), most_weight)


@dataclass(frozen=True)
class Scaling:
    """The modulus, each tensor's range, and the least weight that keeps the tolerance."""

    bits: int
    ranges: tuple[float, ...]
    least_weight: float = 0.0
    promised: bool = True
    """Whether any sites that fit keep the tolerance. If not, the opened sum decides."""
    from_zero: tuple[int, ...] = ()
    """The positions of the tensors whose values are sent, in place of their change."""


def fitting_bits(levels: float, sites: int, usual_bits: int, most_bits: int) -> int:
    """Return a modulus that gives each site more than this many steps, or else the widest."""
    needed = 1 + (sites * (math.floor(levels) + 1)).bit_length()
    # It widens by whole bytes, which pack faster.
    return min(most_bits, usual_bits + max(0, -(-(needed - usual_bits) // 8) * 8))


def precise_grid(
    seen: Magnitudes,
    errors: Sequence[float],
    sites: int,
    usual_bits: int,
    most_bits: int,
    reaches: Sequence[float] = (),
) -> Scaling:
    """Choose a grid so fine that the mean of *any* of the sites is within these errors.

    Each site is off by half a step, so a step of the error times the least weight leaves half
    of the error to float64. No site that fits moves a tensor further than its reach.
    """
    steps = [error * seen.least_weight for error in errors]
    levels = max((bound / step for bound, step in zip(seen.bounds, steps, strict=True)), default=1)
    bits = fitting_bits(LEAST_ROOM * levels, sites, usual_bits, most_bits)
    limit = min(site_limit(bits, sites), MOST_LEVELS)
    caps = [reach * seen.least_weight for reach in reaches] or [math.inf] * len(steps)
    ranges = tuple(
        min(max(step * limit / _WEIGHT_ROOM, LEAST_ROOM * bound), _MOST_ROOM * bound, cap)
        for bound, step, cap in zip(seen.bounds, steps, caps, strict=True)
    )
    if limit < LEAST_ROOM * levels:
        return Scaling(bits, ranges, promised=False)
    if any(map(math.isfinite, reaches)):
        return Scaling(bits, ranges, seen.least_weight)
    widest = max((span / error for span, error in zip(ranges, errors, strict=True)), default=0)
    return Scaling(bits, ranges, min(seen.least_weight, band_top(widest / limit)))


def coarse_grid(seen: Magnitudes, site_bits: int, sites: int) -> Scaling:
    """Give each site this many bits, and add the sum's headroom."""
    bits = site_bits + (sites - 1).bit_length()
    return Scaling(bits, tuple(LEAST_ROOM * bound for bound in seen.bounds))

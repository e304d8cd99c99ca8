"""Each tensor's range, and the modulus, from summed counts of magnitudes.

A site puts one count in each row of a table: the row of each tensor for its weight times its
largest change, a row for its weight and, if outliers are left out, a last one for the L2 norm of
its unweighted change. The columns are powers of four.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flower_secure.crypto.ring import Integers
from flower_secure.encoding import fixed_point, ranges
from flower_secure.encoding.fixed_point import FLOAT_ERROR
from flower_secure.encoding.model import Model, Tensor
from flower_secure.errors import RoundError
from flower_secure.protocol.messages import site_limit

BUCKETS = 96
_LEAST_EXPONENT = -64
SMALLEST = 2.0**_LEAST_EXPONENT
LARGEST = SMALLEST * 4.0 ** (BUCKETS - 1)
_TOPS = SMALLEST * 4.0 ** np.arange(BUCKETS)

# Spare bits go first to room for growth, which saves exchanges, and then to precision.
LEAST_HEADROOM, _MOST_HEADROOM = 2.0, 64.0
_WEIGHT_HEADROOM = 4.0

MOST_LEVELS = round(0.5 / FLOAT_ERROR)
"""On a finer grid, float64 would lose more than the rounding to a step does."""

_LEAST_SHARE_LEFT = 0.25
_INTEGER_SCALE = 1000.0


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
    others_weight: float = math.inf
    """A bound on the total weight of all sites but the heaviest."""
    median_norm: float | None = None
    """The top of the median band of the norms, the upper one for an even count."""

    @classmethod
    def read(cls, counts: Integers, has_norms: bool = False) -> "Magnitudes":
        """Read a summed table."""
        table, median_norm = counts.reshape(-1, BUCKETS), None
        if not table.any(axis=1).all():
            raise RoundError("failed-check", "the counts of magnitudes have an empty row")
        if has_norms:
            table, running = table[:-1], np.cumsum(table[-1])
            median_norm = float(_TOPS[np.argmax(running > running[-1] // 2)])
        *bounds, most_weight = (float(_TOPS[np.flatnonzero(row)[-1]]) for row in table)
        least_weight = float(_TOPS[np.flatnonzero(table[-1])[0]]) / 4
        others = table[-1] - (most_weight == _TOPS)
        return cls(tuple(bounds), least_weight, most_weight, float(others @ _TOPS), median_norm)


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
    most_moves: Sequence[float] = (),
) -> Scaling:
    """Choose a grid so fine that the mean of *any* of the sites is within these errors.

    Each site is off by half a step, so a step of the error times the least weight leaves half
    of the error to float64. No site that fits moves a tensor further than `most_moves` has for it.
    """
    steps = [error * seen.least_weight for error in errors]
    levels = max((bound / step for bound, step in zip(seen.bounds, steps, strict=True)), default=1)
    bits = fitting_bits(LEAST_HEADROOM * levels, sites, usual_bits, most_bits)
    limit = min(site_limit(bits, sites), MOST_LEVELS)
    caps = [most_move * seen.least_weight for most_move in most_moves] or [math.inf] * len(steps)
    ranges = tuple(
        min(
            max(step * limit / _WEIGHT_HEADROOM, LEAST_HEADROOM * bound),
            _MOST_HEADROOM * bound,
            cap,
        )
        for bound, step, cap in zip(seen.bounds, steps, caps, strict=True)
    )
    if limit < LEAST_HEADROOM * levels:
        return Scaling(bits, ranges, promised=False)
    if any(map(math.isfinite, most_moves)):
        return Scaling(bits, ranges, seen.least_weight)
    widest = max((span / error for span, error in zip(ranges, errors, strict=True)), default=0)
    return Scaling(bits, ranges, min(seen.least_weight, band_top(widest / limit)))


def coarse_grid(seen: Magnitudes, site_bits: int, sites: int) -> Scaling:
    """Give each site this many bits, and add the sum's headroom."""
    bits = site_bits + (sites - 1).bit_length()
    return Scaling(bits, tuple(LEAST_HEADROOM * bound for bound in seen.bounds))


def least_scale(start: Tensor) -> float:
    """Return what the tolerance is a share of, if the new mean is small.

    A counter is rounded to a whole number, so it need not widen the whole model's modulus.
    """
    return 1.0 if start.dtype.kind == "f" else _INTEGER_SCALE


class Precision:
    """The planner of grids that keep the tolerance, whatever one round's mean turns out to be.

    The tolerance is a share of max(1, the new mean's magnitude), and that is unknown until the sum
    is opened, after which the work can enter no other. So a grid is planned for the least mean
    possible.
    """

    def __init__(self, model: Model, tolerance: float) -> None:
        self._tolerance = tolerance
        self._peaks = [fixed_point.largest_change(start) for start in model.values()]
        self._errors = [tolerance * least_scale(start) for start in model.values()]

    def large_tensors(self, sites: int, most_bits: int) -> tuple[int, ...]:
        """List the tensors whose change could be too coarse, if the sites bring them near zero."""
        levels = min(site_limit(most_bits, sites), ranges.MOST_LEVELS)
        # A range is up to 8 times the largest magnitude.
        largest = max(1.0, self._tolerance * levels / (8 * sites))
        return tuple(at for at, peak in enumerate(self._peaks) if peak > largest)

    def grid(
        self, seen: Magnitudes, values: Mapping[int, float], sites: int, bit_range: tuple[int, int]
    ) -> Scaling:
        """Choose a grid. `values` bounds the weight times the largest value of some tensors."""
        grid = ranges.precise_grid(seen, self._errors, sites, *bit_range)
        if grid.promised and grid.bits == bit_range[0]:
            return grid
        grid = self._staying_large(seen, (), sites, bit_range)
        if grid.promised:
            return grid
        from_zero = tuple(at for at, bound in values.items() if bound < seen.bounds[at])
        bounds = tuple(min(bound, values.get(at, bound)) for at, bound in enumerate(seen.bounds))
        grid = self._staying_large(replace(seen, bounds=bounds), from_zero, sites, bit_range)
        return replace(grid, from_zero=from_zero)

    def _staying_large(
        self, seen: Magnitudes, from_zero: tuple[int, ...], sites: int, bit_range: tuple[int, int]
    ) -> Scaling:
        """Allow more error to each large tensor that no site within its range can shrink much."""
        errors, most_moves = list(self._errors), [math.inf] * len(self._errors)
        for at, (peak, bound) in enumerate(zip(self._peaks, seen.bounds, strict=True)):
            most_move = peak * (1 - _LEAST_SHARE_LEFT)
            error = self._tolerance * peak * _LEAST_SHARE_LEFT
            stays = ranges.LEAST_HEADROOM * bound <= most_move * seen.least_weight
            if stays and error > errors[at] and at not in from_zero:
                errors[at], most_moves[at] = error, most_move
        return ranges.precise_grid(seen, errors, sites, *bit_range, most_moves)

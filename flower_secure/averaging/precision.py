"""A grid that keeps the tolerance, whatever the mean turns out to be.

The tolerance is a share of max(1, the new mean's magnitude), and that is unknown until the sum is
opened, after which the work can enter no other. So a grid is planned for the least mean possible.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from flower_secure.encoding import fixed_point, ranges
from flower_secure.encoding.model import Model, Tensor
from flower_secure.encoding.ranges import Magnitudes, Scaling
from flower_secure.protocol.messages import site_limit

_LEAST_SHARE_LEFT = 0.25
_INTEGER_SCALE = 1000.0


def least_scale(start: Tensor) -> float:
    """Return what the tolerance is a share of, if the new mean is small.

    A counter is rounded to a whole number, so it need not widen the whole model's modulus.
    """
    return 1.0 if start.dtype.kind == "f" else _INTEGER_SCALE


class Precision:
    """Plans the grids of one round's mean."""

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
        errors, reaches = list(self._errors), [math.inf] * len(self._errors)
        for at, (peak, bound) in enumerate(zip(self._peaks, seen.bounds, strict=True)):
            reach = peak * (1 - _LEAST_SHARE_LEFT)
            error = self._tolerance * peak * _LEAST_SHARE_LEFT
            stays = ranges.LEAST_ROOM * bound <= reach * seen.least_weight
            if stays and error > errors[at] and at not in from_zero:
                errors[at], reaches[at] = error, reach
        return ranges.precise_grid(seen, errors, sites, *bit_range, reaches)

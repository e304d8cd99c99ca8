"""Exact quartiles, from histograms that close in on a grid which the schema fixes."""

import math
from collections.abc import Sequence

import numpy as np

from flower_secure.sums.bounded.rows import Floats
from flower_secure.tables.schema import Column

QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
BINS, DEPTH = 64, 3
_ZERO = BINS**DEPTH // 2
_EVEN, _DECADE = 10_000, 9_000


class ValueGrid:
    """Numbered points: the distances from the middle of the range, to four significant digits.

    Within the range they are a power of ten apart, at most a 1,900th of it, so that whole numbers
    and short decimals stay as they are. Beyond it they thin out, and reach 10^12 ranges.
    """

    def __init__(self, column: Column) -> None:
        low, high = column.bounds
        self._digits = -math.ceil(math.log10((high - low) / (1.9 * _EVEN)))
        self._step = 10.0**-self._digits
        self._origin = round((low + high) / 2, self._digits - 3)

    def points(self, values: Floats) -> Floats:
        """Give each value's nearest point."""
        steps = ((values - self._origin) / self._step).clip(-1e18, 1e18)
        decades = np.floor(np.log10(np.maximum(np.abs(steps), 1000))) - 3
        away = np.rint(np.abs(steps) / 10**decades) + _DECADE * decades
        return np.asarray(_ZERO + np.sign(steps) * np.minimum(away, _ZERO - 1))

    def value(self, point: float) -> float:
        """Give a point's value, or NaN at the grid's ends."""
        if (away := abs(point - _ZERO)) >= _ZERO - 1:
            return math.nan
        decades = max(0, (away - 1000) // _DECADE)
        steps = math.copysign((away - _DECADE * decades) * 10**decades, point - _ZERO)
        return round(self._origin + steps * self._step, self._digits)


def windows_at(depth: int) -> int:
    """Return a group's number of histograms. Each quartile lies between two patients' values."""
    return 2 * len(QUARTILES) if depth else 1


def histograms(points: Floats, windows: Floats, depth: int) -> Floats:
    """Count the points in each of these bins of the depth before, cut into `BINS` parts."""
    edges = (windows[:, None] * BINS + np.arange(BINS + 1)) * BINS ** (DEPTH - 1 - depth)
    return np.asarray(np.diff(np.searchsorted(np.sort(points), edges)), np.float64)


class Search:
    """The coordinator's side, for groups of these sizes."""

    def __init__(self, sizes: Floats) -> None:
        places = (sizes[:, None] - 1) * np.array(list(QUARTILES.values()))
        self._between = places % 1
        self._ranks = np.hstack([np.floor(places), np.ceil(places)])
        self.windows = np.zeros((len(sizes), 1))

    def narrow(self, counts: Floats) -> None:
        """Move into the bin that holds each wanted rank."""
        below = np.rint(counts).reshape(*self.windows.shape, BINS).cumsum(axis=2)
        passed = below <= self._ranks[..., None]
        self._ranks = self._ranks - (below * passed).max(axis=2)
        self.windows = self.windows * BINS + passed.sum(axis=2)

    def quartiles(self, grid: ValueGrid) -> Sequence[dict[str, float]]:
        """Interpolate between the two values, as pandas and R do."""
        values = np.array([[grid.value(point) for point in row] for row in self.windows.tolist()])
        lower, upper = np.hsplit(values, 2)
        found = (lower + self._between * (upper - lower)).tolist()
        return [dict(zip(QUARTILES, row, strict=True)) for row in found]

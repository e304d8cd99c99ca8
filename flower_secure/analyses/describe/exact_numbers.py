"""The exact sums for one number column: its moments, and the histograms for its quartiles.

An ask's parameters begin with each group's pool, or -1. The coordinator pools the groups in which
few patients have a value, so that it opens no total of theirs, not even by subtraction.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.describe import quantiles
from flower_secure.analyses.describe.cells import Cells
from flower_secure.analyses.describe.summary import Estimate
from flower_secure.analyses.design import number_scale
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.wide_total import all_or_none, is_spoilt, wide_shape
from flower_secure.sums.bounded.inquiry import Ask, Shape, Sum
from flower_secure.sums.bounded.rows import Floats, Rows, Total
from flower_secure.tables.table import Table

MOMENTS, HISTOGRAMS = "moments", "histograms"
_LARGEST_CENTRE = 2.0**62


class NumberSums:
    """What a site does for the number at this place."""

    def __init__(self, cells: Cells, place: int) -> None:
        self._cells, self.place, self.column = cells, place, cells.numbers[place]
        self.unit = 2.0 ** round(math.log2(number_scale(self.column)[1]))
        self.grid = quantiles.ValueGrid(self.column)

    def shape(self, ask: Ask) -> Shape:
        """After the pools come their centres in steps 1 and 2, or windows in steps 1 to 3."""
        groups = len(self._cells.groups)
        pools, rest = np.split(ask.parameters, [groups])
        require_ask(len(pools) == groups and _are_whole(pools, -1, groups) and pools.max() >= 0)
        count = int(pools.max()) + 1
        if ask.part.startswith(MOMENTS):
            require_ask(ask.step in (1, 2) and len(rest) == count)
            require_ask(bool((np.abs(rest) < _LARGEST_CENTRE).all()))
            return wide_shape(ask.step * count)
        require_ask(1 <= ask.step <= quantiles.DEPTH)
        require_ask(len(rest) == (count + (count > 1)) * quantiles.windows_at(ask.step - 1))
        require_ask(_are_whole(rest, 0, quantiles.BINS ** (ask.step - 1)))
        return Shape(len(rest) * quantiles.BINS, 1.0)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Sum over the patients who have a value. Histograms of several pools end with everyone."""
        pools, rest = np.split(ask.parameters, [len(self._cells.groups)])
        values = table.numbers(self.column.name)
        pool_of = np.append(pools, -1).astype(np.intp)[self._cells.group_of(table)]
        counted = (pool_of >= 0) & ~np.isnan(values)
        values, pool_of, count = values[counted], pool_of[counted], int(pools.max()) + 1
        if ask.part.startswith(MOMENTS):
            centred = [values[pool_of == pool] / self.unit - rest[pool] for pool in range(count)]
            powers = range(1, ask.step + 1)
            return Total(
                all_or_none(np.array([(each**k).sum() for k in powers for each in centred]))
            )
        points = self.grid.points(values)
        members = [points[pool_of == pool] for pool in range(count)] + [points] * (count > 1)
        pairs = zip(members, rest.reshape(len(members), -1), strict=True)
        return Total(np.ravel([quantiles.histograms(*pair, ask.step - 1) for pair in pairs]))


class NumberSurvey:
    """What the coordinator learns of a number, step by step. The second sum is about the means."""

    def __init__(self, sums: NumberSums, pools: NDArray[np.intp], counts: Floats) -> None:
        self._sums, self._pools = sums, pools
        self._sizes = np.bincount(pools[pools >= 0], counts[pools >= 0]).astype(np.float64)
        self._means, self._squares = np.zeros((2, len(self._sizes)))
        self._search = quantiles.Search(self._and_overall(self._sizes, self._sizes.sum()))
        self.is_too_large = False

    def asks(self, step: int) -> list[Ask]:
        """List this step's asks."""
        parts = {HISTOGRAMS: self._search.windows.ravel()}
        if step <= 2 and not self.is_too_large:
            parts[MOMENTS] = self._means
        return [
            Ask(step, f"{name} {self._sums.place}", np.concatenate([self._pools, rest]))
            for name, rest in parts.items()
        ]

    def take(self, totals: Sequence[Sum]) -> None:
        """Read the totals of `asks`."""
        self._search.narrow(totals[0].values)
        for total in totals[1:]:
            if is_spoilt(total.values):
                self.is_too_large = True
                return
            first, *second = total.values.reshape(-1, len(self._sizes))
            self._means = self._means + first / self._sizes
            if second:
                self._squares = np.maximum(second[0] - first**2 / self._sizes, 0)

    def figures(self) -> list[dict[str, Estimate]]:
        """Give each pool's figures. The last are everyone's."""
        sizes, unit = self._sizes, math.nan if self.is_too_large else self._sums.unit
        mean = sizes @ self._means / sizes.sum()
        square = self._squares.sum() + sizes @ (self._means - mean) ** 2
        freedom = self._and_overall(sizes, sizes.sum()) - 1
        variances = self._and_overall(self._squares, square) / np.where(freedom, freedom, np.nan)
        means, found = self._and_overall(self._means, mean), self._search.quartiles(self._sums.grid)
        for figures, centre, variance in zip(found, means, variances, strict=True):
            figures |= {"mean": float(centre * unit), "sd": math.sqrt(variance) * unit}
        return [{name: Estimate(value) for name, value in each.items()} for each in found]

    @staticmethod
    def _and_overall(of_pools: Floats, overall: float) -> Floats:
        return np.append(of_pools, overall) if len(of_pools) > 1 else of_pools


def _are_whole(values: Floats, low: int, above: int) -> bool:
    return bool(((values >= low) & (values < above) & (values == np.rint(values))).all())

"""Spot a column that gives the label away, such as a cause of death."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GIVES_AWAY = (
    "Warning: it gives the label away. If it is not known when a prediction is made, drop it."
)
_LEAST_ROWS, _PURITY = 10, 0.98


class Giveaways:
    """A column does so if its values alone pick out half of a class, and hardly anyone else.

    `classes` has each row's class, or -1. The largest class is too easy to pick out.
    """

    def __init__(self, classes: NDArray[np.intp]) -> None:
        self._known, counts = classes >= 0, np.bincount(classes[classes >= 0])
        rarer = np.argsort(counts, kind="stable")[:-1]
        self._members = [classes[self._known] == each for each in rarer]

    def by_category(self, codes: NDArray[Any]) -> bool:
        """Try each value. All rare ones count as one, as any single one would be pure by luck."""
        codes = codes[self._known]
        codes = np.where(np.bincount(codes)[codes] < _LEAST_ROWS, 0, codes + 1)
        sizes = np.bincount(codes)
        for members in self._members:
            inside = np.bincount(codes, members)
            if _is_most(
                inside[(inside >= _PURITY * sizes) & (sizes >= _LEAST_ROWS)].sum(), members
            ):
                return True
        return False

    def by_number(self, values: NDArray[np.float64]) -> bool:
        """Try whether there is a value, and whether it lies beyond nearly everyone else's."""
        known = values[self._known]
        if (absent := np.isnan(values)).any() and self.by_category(absent.astype(np.intp)):
            return True
        for members in self._members:
            others = np.sort(known[~members & ~np.isnan(known)])
            stray = int((1 - _PURITY) * members.sum() / 2)
            if len(others) > 2 * stray + _LEAST_ROWS:
                own = known[members]
                if _is_most(((own < others[stray]) | (own > others[-1 - stray])).sum(), members):
                    return True
        return False


def _is_most(count: float, members: NDArray[np.bool_]) -> bool:
    return bool(count >= max(_LEAST_ROWS, members.sum() / 2))

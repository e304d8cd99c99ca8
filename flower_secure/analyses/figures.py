"""From the opened sums to figures, with small cells suppressed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flower_secure.sums.bounded.rows import Floats
from flower_secure.tables.schema import Column


class Figure(NamedTuple):
    """One statistic. The value is None where it is suppressed."""

    group: str
    column: str
    statistic: str
    value: float | None


def shown_cells(counts: Floats, least: int) -> NDArray[np.bool_]:
    """Hide the small cells, and the next smallest while the total would give them away."""
    shown = counts >= least
    for cell in np.argsort(counts):
        if not 0 < round(counts[~shown].sum()) < least:
            break
        shown[cell] = False
    return shown


def moments(
    column: Column, count: float, sums: Floats, least: int
) -> Iterator[tuple[str, float | None]]:
    """Give the mean and the variance, from the sums of the scaled values and their squares."""
    if count < max(least, 2):
        yield from (("mean", None), ("variance", None))
        return
    low, high = column.bounds
    half = (high - low) / 2
    # Noise can take either outside what is possible.
    mean = float(np.clip(sums[0] / count, -1, 1))
    spread = float(np.clip(sums[1] / count - mean**2, 0, 1))
    yield "mean", low + half * (mean + 1)
    yield "variance", half**2 * spread * count / (count - 1)

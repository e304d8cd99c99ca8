"""From the opened sums to figures, with small cells suppressed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flower_secure.simulations.statistics.question import Sums, Tally
from flower_secure.tables.schema import Column


class Figure(NamedTuple):
    """One statistic. The value is None where it is suppressed."""

    group: str
    column: str
    statistic: str
    value: float | None


def read_figures(tally: Tally, sums: Sums) -> list[Figure]:
    """List each group's patients, incidence, means, variances and histograms."""
    least, label = tally.question.min_cell, tally.schema.label
    figures = []
    for group, (classes, *blocks) in tally.blocks(sums):
        patients = classes.sum()
        figures.append(
            Figure(group, "", "patients", round(patients) if patients >= least else None)
        )
        if label:
            rates = zip(tally.classes, classes, _shown(classes, least), strict=True)
            for name, count, shown in list(rates)[len(classes) == 2 :]:
                rate = count / max(patients, count) if shown else None
                figures.append(Figure(group, label, f"incidence of {name}", rate))
        for column, block in zip(tally.columns, blocks, strict=True):
            names = tally.cell_names(column)
            counts = block[: len(names)]
            if column.type == "number":
                moments = _moments(column, counts[:-1].sum(), block[-2:], least)
                figures += [Figure(group, column.name, *moment) for moment in moments]
            for name, count, shown in zip(names, counts, _shown(counts, least), strict=True):
                figures.append(
                    Figure(group, column.name, f"count: {name}", round(count) if shown else None)
                )
    return figures


def _shown(counts: Sums, least: int) -> NDArray[np.bool_]:
    """Hide the small cells, and the next smallest while the total would give them away."""
    shown = counts >= least
    for cell in np.argsort(counts):
        if not 0 < round(counts[~shown].sum()) < least:
            break
        shown[cell] = False
    return shown


def _moments(
    column: Column, count: float, sums: Sums, least: int
) -> Iterator[tuple[str, float | None]]:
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

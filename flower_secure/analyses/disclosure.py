"""What an exact study may print: no figure that rests on fewer patients than `min-cell`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.rows import Floats

Marks = NDArray[np.bool_]

PATIENTS_A_TERM = 3


def is_small(count: float, least: int) -> bool:
    """Tell whether a count of patients must be hidden. Nobody at all may be shown."""
    return 0 < round(count) < least


def require_patients(count: float, least: int, what: str, advice: str) -> None:
    """Stop an analysis unless enough patients have `what`."""
    if not count:
        raise AnalysisError(f"no patient in the model has {what}: {advice}")
    if is_small(count, least):
        raise AnalysisError(f"fewer than {least} patients (min-cell) have {what}: {advice}")


def require_room_for_terms(patients: float, terms: int) -> None:
    """Stop a model with so many terms that it could reproduce its patients."""
    if PATIENTS_A_TERM * terms > patients:
        raise AnalysisError(
            f"{terms} terms are too many, since each needs {PATIENTS_A_TERM} patients: use fewer "
            "covariates"
        )


class Hidden(NamedTuple):
    """The cells of these `values` in these `groups` are hidden, and these values' `totals`."""

    values: Marks
    groups: Marks
    totals: Marks


def pool_small(counts: Floats, least: int) -> NDArray[np.intp]:
    """Number the groups, with one number for all the small ones and -1 for the empty.

    If the small ones are too few even together, the smallest other group joins them.
    """
    if counts.sum() < least:
        return np.full(len(counts), -1)
    pooled = _is_small(counts, least)
    if _is_small(counts[pooled].sum(), least):
        pooled[_smallest(counts, counts >= least)] = True
    alone = (counts > 0) & ~pooled
    return np.where(alone, np.cumsum(alone) - 1, np.where(pooled, alone.sum(), -1))


def hide_small(counts: Floats, least: int) -> Hidden:
    """Cover the small cells of values × groups with a rectangle. No group may be small itself.

    Subtraction gives the total of each of the rectangle's lines, so it grows until none of those
    is small. A small cell could then be any of more than `least` numbers.
    """
    small, totals = _is_small(counts, least), counts.sum(axis=1)
    values, groups = np.asarray(small.any(axis=1)), np.asarray(small.any(axis=0))
    sizes = counts.sum(axis=0)
    # What joins is a large cell, as the small are all inside already, so one is enough for a line.
    for group in np.flatnonzero(groups):
        if counts[values, group].sum() < least:
            values[_smallest(totals, ~values & (counts[:, group] > 0))] = True
    for value in np.flatnonzero(values & (totals >= least)):
        if counts[value, groups].sum() < least:
            groups[_smallest(sizes, ~groups & (counts[value] > 0))] = True
    rare = _is_small(totals, least)
    if _is_small(totals[rare].sum(), least):
        rare[_smallest(totals, values & ~rare)] = True
    if rare.any():
        # Otherwise ten hidden values that add up to ten would each be known to be 1.
        empty = np.append(totals[:-1] == 0, False)
        values, rare = values | empty, rare | empty
    return Hidden(values, groups, rare)


def _is_small(counts: Floats, least: int) -> Marks:
    return (counts > 0) & (counts < least)


def _smallest(sizes: Floats, among: Marks) -> int:
    return int(np.where(among, sizes, np.inf).argmin())

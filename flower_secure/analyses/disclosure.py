"""What an exact study may print: nothing that gives a count under `min-cell` or a patient's value.

Within one analysis, small counts are hidden. Each prints through its `Disclosure`, which rounds
what overlap.py finds to be too near another analysis's figures.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.estimates import Estimate
from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.rows import Floats

Marks = NDArray[np.bool_]

ESTIMATES = "estimates"
"""The `figures` of a model's basis."""
CRUDE, SUBGROUPS, COVARIANCE = "crude estimates", "estimates in subgroups", "covariance"
"""Those of its figures that can give way alone."""
PATIENTS_A_TERM = 3
# A coarse figure's step is at least what so many usual patients move it.
_PATIENTS_A_STEP = 3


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


@dataclass
class Disclosure:
    """How one analysis may print. The study fills it in before the analysis gets its first totals.

    Attributes
    ----------
    base
        Counts are rounded to multiples of this.
    pegs
        A count within a few patients of what others tell is printed as that, or else the edge of
        the rounding could still give the difference.
    gives_way
        By the `figures` of each basis that must give way: the size of each of its parts.
    """

    least: int
    base: int = 1
    pegs: Mapping[int, int] = field(default_factory=dict)
    gives_way: dict[str, Mapping[str, float]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    error: AnalysisError | None = None

    @property
    def coarse_base(self) -> int:
        """The `base` where counts must be rounded."""
        return 5 * math.ceil(self.least / 10)

    def reset(self) -> None:
        """Forget an earlier run."""
        vars(self).update(vars(Disclosure(self.least)))

    def hide_cell(self, figures: str, patients: float = math.inf) -> None:
        """Let some figures of a fit give way to a small cell of its own categories' cross-table."""
        if {ESTIMATES, figures} & {*self.gives_way}:
            return
        self.gives_way[figures] = {"": patients}
        change = f"its {figures} have fewer digits, which their intervals allow for"
        self.warnings.append(
            f"A cell of its categories' cross-table has fewer than {self.least} patients. So that "
            f"the count stays hidden, {'it has no covariance' if figures == COVARIANCE else change}"
            ". To avoid this, merge levels."
        )

    def count(self, count: float) -> Any:
        """Give a count as it may be printed. One under `least` stays so, and must be hidden."""
        if math.isnan(count):
            return count
        if (whole := round(count)) < self.least or self.base == 1:
            return whole
        steps = round(self.pegs.get(whole, whole) / self.base)
        return self.base * max(steps, math.ceil(self.least / self.base))

    def step(self, spread: float, patients: float, figures: str = "") -> float:
        """Give the step for a mean of values with this spread, or 0 unless it must give way."""
        return _round_step(_PATIENTS_A_STEP * spread / patients * (figures in self.gives_way))

    def estimates(
        self, terms: Sequence[Estimate], cells: Sequence[float] = (), figures: str = ESTIMATES
    ) -> list[Estimate]:
        """Give a model's terms. If it gives way, they are coarse, and it may give no covariance.

        `cells` has for each term the smallest cell that it could be solved for.
        """
        own = self.gives_way.get(figures) if len(cells) else None
        if (sizes := self.gives_way.get(ESTIMATES, own)) is None:
            return list(terms)
        usual = min(sizes[""], sizes.get("(events)") or math.inf)
        return [
            _coarse(term, min(usual, sizes.get(term.term) or usual, cell))
            for term, cell in zip(terms, cells if len(cells) else repeat(usual), strict=False)
        ]


def _coarse(term: Estimate, patients: float) -> Estimate:
    """Round a term, which one patient moves by about se / √patients, and allow for the rounding."""
    if term.is_withheld:
        return term
    step = _round_step(_PATIENTS_A_STEP * term.se / patients**0.5)
    # Further digits of the interval would give Student's degrees of freedom, and so the count.
    error = (term.high - term.estimate) / 1.96
    unit = _round_step(error * max(_PATIENTS_A_STEP / patients, 0.02))
    value, error = to_step(term.estimate, step), to_step(error + unit / 2, unit)
    half = 1.96 * error + step / 2
    p = Estimate.wald("", max(0.0, abs(value) - step / 2), error).p
    return Estimate(term.term, value, error, value - half, value + half, p)


def coarse_p(p: float | None) -> float | None:
    """Round a test's p up, to one digit and to 0.001 at least."""
    if p is None or p <= 0.001:
        return p and 0.001
    unit = 10.0 ** math.floor(math.log10(p))
    return min(1.0, to_step(p + unit / 2, unit))


def _round_step(least: float) -> float:
    """Give the next of 1, 2, 5, 10 and so on, or 0 if there is none."""
    if not 0 < least < math.inf:
        return 0.0
    unit = 10.0 ** math.floor(math.log10(least))
    return next(size * unit for size in (1, 2, 5, 10, 20) if size * unit >= least)


def to_step(value: float, step: float) -> float:
    """Round to a multiple of a step that is a short decimal."""
    return float(f"{round(value / step) * step:.15g}") if step and math.isfinite(value) else value

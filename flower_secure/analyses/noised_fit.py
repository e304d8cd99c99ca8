"""The sums of a model's fit under DP, which regressions and hazard ratios share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.covariates import Coefficients
from flower_secure.analyses.estimates import SWAMPED
from flower_secure.analyses.query import Parameter, Query
from flower_secure.models.design import Design, Floats, Number, Product, Sample
from flower_secure.models.families import Family
from flower_secure.models.noised import (
    BINS,
    INFORMATION,
    LARGEST,
    LENGTHS,
    LEVERAGES,
    PRODUCTS,
    SCORE,
    SHARES,
    NoisedEstimate,
    Parts,
    Point,
    maximise,
)
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.rows import Bins, Dense, Outer, Placed, Rows, symmetric_length
from flower_secure.tables.table import Table

_POINT = [each.name for each in fields(Point)]
# How far apart a number's usual values lie, in spreads.
_SPAN = 2.0
METHOD = (
    "The errors are robust (sandwich) errors with each patient as a cluster. They include the "
    "noise, and an allowance for the few patients whose influence was capped."
)


class NoisedFit:
    """One fit, from `first_step` on, for `share` of an analysis's budget.

    `sample` gets a table and the `further` parameters, which have the number of terms as `size`.
    """

    def __init__(
        self,
        family: Family,
        share: float,
        sample: Callable[..., Sample],
        further: Mapping[str, Parameter],
        check: Callable[..., Any] | None = None,
        first_step: int = 1,
        name: str = "",
    ) -> None:
        self._family, self._sample, self._first = family, sample, first_step
        self._last: WeakKeyDictionary[Table, tuple[bytes, Parts]] = WeakKeyDictionary()
        parameters = {
            **further,
            "coefficients": Parameter(-LARGEST, LARGEST, ("size",)),
            "whitening": Parameter(-LARGEST, LARGEST, ("size", "size")),
            **dict.fromkeys(_POINT[2:], Parameter(1 / LARGEST, LARGEST)),
        }
        self.queries = {
            part: Query(
                name + part,
                {
                    step: share * parts[part]
                    for step, parts in enumerate(SHARES, first_step)
                    if part in parts
                },
                partial(self._rows, part),
                partial(_length, part),
                partial(_bound, part),
                parameters,
                check=check,
            )
            for part in (SCORE, INFORMATION, LENGTHS, LEVERAGES, PRODUCTS)
        }

    def coordinate(
        self,
        design: Design,
        start: Floats,
        patients: float,
        information: float,
        residual: float,
        **further: Any,
    ) -> Coordination[NoisedEstimate]:
        """Fit, given rough figures from the first sum."""

        def ask(step: int, point: Point) -> Coordination[dict[str, Sum]]:
            parts, given = SHARES[step], {"size": len(start), **further, **vars(point)}
            sums = yield [self.queries[part].ask(step + self._first, **given) for part in parts]
            return dict(zip(parts, sums, strict=True))

        return (
            yield from maximise(ask, self._family, design, start, patients, information, residual)
        )

    def _rows(self, part: str, table: Table, **given: Any) -> Rows:
        # A step's sums are all about one point.
        key = np.concatenate([np.ravel(each) for each in given.values()]).tobytes()
        if table not in self._last or self._last[table][0] != key:
            point = Point(*map(given.pop, _POINT))
            self._last[table] = key, Parts.of(self._family, self._sample(table, **given), point)
        parts = self._last[table][1]
        if part == INFORMATION:
            return Placed(Outer(parts.terms, parts.information), parts.case_rows, len(table))
        rows = {
            SCORE: Dense(parts.scores),
            LENGTHS: Bins(parts.length_bins[:, None]),
            LEVERAGES: Bins(parts.leverage_bins[:, None]),
            PRODUCTS: Outer(parts.scores, np.ones(len(parts.scores))),
        }
        return Placed(rows[part], parts.rows, len(table))


def _length(part: str, size: int, **_: Any) -> int:
    return {SCORE: size, LENGTHS: BINS, LEVERAGES: BINS}.get(part, symmetric_length(size))


def _bound(part: str, **given: Any) -> float:
    return 1.0 if part in (LENGTHS, LEVERAGES) else float(given[part])


def offered(
    estimate: NoisedEstimate, design: Design, family: Family, names: Sequence[str] = ()
) -> tuple[Coefficients, list[str]]:
    """Give a fit in its own units, and a warning that names the terms withheld.

    `names` are those of any coefficients before the design's.
    """
    is_number = [isinstance(term, Number | Product) for term in design.sources]
    spans = np.where(is_number, _SPAN * design.spreads, 1) * family.is_ratio
    is_lost = estimate.is_lost(np.pad(spans, (len(names), 0)))
    values = np.where(is_lost, np.nan, estimate.coefficients)
    lost = ", ".join(map(repr, compress(design.names, is_lost[len(names) :])))
    return (
        Coefficients([*names, *design.names], values, estimate.covariance),
        [f"There is no estimate for {lost}: {SWAMPED}"] * bool(lost),
    )

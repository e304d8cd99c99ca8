"""The sums of a model's fit under DP, which regressions and hazard ratios share."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.query import Parameter, Query
from flower_secure.models.design import Floats, Sample
from flower_secure.models.families import Family
from flower_secure.models.noised import (
    INFORMATION,
    LARGEST,
    SCALE,
    SCORE,
    NoisedEstimate,
    NoisedNewton,
    Point,
)
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.rows import Dense, Outer, Placed, Rows, symmetric_length
from flower_secure.tables.table import Table

_POINT = [each.name for each in fields(Point)]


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
    ) -> None:
        self._first_step = first_step
        self._solver, self._sample = NoisedNewton(family, share), sample
        parameters = {
            **further,
            "coefficients": Parameter(-LARGEST, LARGEST, ("size",)),
            "whitening": Parameter(-LARGEST, LARGEST, ("size", "size")),
            **dict.fromkeys(_POINT[2:], Parameter(1 / LARGEST, LARGEST)),
        }
        shares = dict(enumerate(self._solver.shares, first_step))
        self.queries = {
            part: Query(
                part,
                {step: parts[part] for step, parts in shares.items() if part in parts},
                partial(self._rows, part),
                partial(_length, part),
                partial(self._bound, part),
                parameters,
                check=check,
            )
            for part in self._solver.shares[-1]
        }

    def coordinate(
        self, patients: float, start: Floats, information: float, **further: Any
    ) -> Coordination[NoisedEstimate]:
        """Fit, given rough figures from the first sum."""

        def ask(step: int, point: Point) -> Coordination[dict[str, Sum]]:
            parts, given = self._solver.shares[step], {"size": len(start), **further, **vars(point)}
            sums = yield [
                self.queries[part].ask(step + self._first_step, **given) for part in parts
            ]
            return dict(zip(parts, sums, strict=True))

        return (yield from self._solver.maximise(ask, patients, start, information))

    def _bound(self, part: str, **given: Any) -> float:
        return self._solver.bounds(Point(*map(given.pop, _POINT)))[part]

    def _rows(self, part: str, table: Table, **given: Any) -> Rows:
        point = Point(*map(given.pop, _POINT))
        sample = self._sample(table, **given)
        if part == SCALE:
            return Placed(Dense(self._solver.scale_parts(sample, point)), sample.rows, len(table))
        terms, weights, clipped = self._solver.cases(sample, point)
        if part == INFORMATION:
            return Placed(Outer(terms, weights * clipped.information), sample.rows, len(table))
        scores, rows = sample.add_by_patient(terms * (weights * clipped.residuals)[:, None])
        parts = Dense(scores) if part == SCORE else Outer(scores, np.ones(len(scores)))
        return Placed(parts, rows, len(table))


def _length(part: str, size: int, **_: Any) -> int:
    return {SCORE: size, SCALE: 2}.get(part, symmetric_length(size))

"""A survival analysis's models of hazard ratios, and the figures that both methods find."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from flower_secure.analyses.covariates import Coefficients, Covariate, Covariates
from flower_secure.analyses.disclosure import ESTIMATES, Disclosure, coarse_p, to_step
from flower_secure.analyses.overlap import Basis
from flower_secure.analyses.query import Parameter
from flower_secure.analyses.regression.weighting import Propensity, Weighting
from flower_secure.analyses.survival.follow_up import FollowUp, Spells
from flower_secure.errors import AnalysisError, SettingError
from flower_secure.models.design import Floats, Indices
from flower_secure.models.survival import Curve
from flower_secure.tables.table import Table


class Model:
    """Covariates, and the spells that have them. A variant's are among those of its `main` model.

    Its `name` tells its queries from those of the analysis's other models.
    """

    def __init__(
        self,
        follow_up: FollowUp,
        listed: Sequence[Covariate],
        is_exact: bool,
        main: "Model | None" = None,
        name: str = "",
    ) -> None:
        options, self.follow_up, self.main, self.name = follow_up.options, follow_up, main, name
        keys = options.reference, options.include, not is_exact
        self.covariates = Covariates(listed, follow_up.use, *keys)
        self.design, key = self.covariates.design, "by" if main else "covariates"
        follow_up.require_known_at_start(key, self.covariates.columns)
        if both := [column for column in self.covariates.columns if column in follow_up.strata]:
            raise SettingError(key, both[0].name, "another column than those of strata")
        self._spells: WeakKeyDictionary[Table, Spells] = WeakKeyDictionary()
        self.weighting: Weighting | None = main.weighting if main else None
        if options.weights and main is None:
            self.weighting = Weighting(
                options.weights, options, options.reference, follow_up.use, is_exact, self._rows
            )
            columns = [self.weighting.treatment, *self.weighting.model.covariates.columns]
            follow_up.require_known_at_start("weights", columns)

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """What each of its asks has from the model of who is treated."""
        return self.weighting.parameters if self.weighting else {}

    @property
    def first_step(self) -> int:
        """The step that follows that model's sums."""
        return self.weighting.last_step + 1 if self.weighting else 0

    def spells(self, table: Table, **given: Any) -> Spells:
        """Give its spells, weighed by the values of the `parameters`."""
        spells = self._complete(table)
        return self.weighting.apply(table, spells, **given) if self.weighting else spells

    def rows(self, table: Table) -> Indices:
        """List the rows of those spells."""
        rows = self._rows(table)
        return np.intersect1d(rows, self.weighting.model.rows(table)) if self.weighting else rows

    def basis(self) -> Basis:
        """Name its patients, by level and by event."""
        levels = [column for column in self.covariates.columns if column.type == "category"]
        return Basis(self.rows, ESTIMATES, levels, self.follow_up.events, True)

    def _rows(self, table: Table) -> Indices:
        return self._complete(table).rows

    def _complete(self, table: Table) -> Spells:
        if table not in self._spells:
            spells = self.main._complete(table) if self.main else self.follow_up.read(table)[0]
            spells = replace(spells, matrix=self.design.matrix(table)[spells.rows])
            is_complete = np.isfinite(spells.matrix).all(axis=1) & (spells.strata >= 0)
            self._spells[table] = spells.take(is_complete)
        return self._spells[table]


@dataclass(frozen=True)
class Fit:
    """One model's log hazard ratios.

    Attributes
    ----------
    tallies
        In an exact study: its patients without and with the event, in all and then in each level.
    trends
        The p of the test of proportional hazards, by column, and under "" for all together.
    has_small_cell
        In an exact study: whether its `CrossTables` have a count under `min-cell`.
    """

    coefficients: Coefficients
    warnings: Sequence[str] = ()
    tallies: Floats = field(default_factory=lambda: np.zeros((0, 2)))
    likelihood: float | None = None
    trends: Mapping[str, float | None] = field(default_factory=dict)
    has_small_cell: bool = False


@dataclass(frozen=True)
class Figures:
    """What the exact and the noised method both find.

    Attributes
    ----------
    compared_at
        The last time at which every curve has a figure, or 0.
    horizon
        Where follow-up was ended.
    incomplete, unmodelled
        Patients who lack the time, the event or the group, and those who lack only a covariate.
    deviation, unmodelled_deviation
        The noise in one cell of the histogram, and in `unmodelled`, or 0.
    fits
        One for each model, of which the first is the plan's own.
    followed
        The median follow-up, or NaN.
    """

    curves: Mapping[str, Curve]
    log_rank_p: float | None
    patients: float
    events: float
    incomplete: float
    compared_at: float
    horizon: float
    warnings: Sequence[str]
    unmodelled: float = 0.0
    deviation: float = 0.0
    unmodelled_deviation: float = 0.0
    fits: Sequence[Fit | AnalysisError] = ()
    propensity: Propensity | None = None
    followed: float = np.nan

    def printed(self, disclosure: Disclosure, basis: str) -> "Figures":
        """Round what could be set against other figures. `basis` names the curves' figures."""
        if disclosure.base == 1:
            return self
        count = np.vectorize(disclosure.count, otypes=[float])

        def counts(of: object, *keys: str) -> dict[str, Any]:
            return {key: count(getattr(of, key))[()] for key in ("patients", "events", *keys)}

        curves = {g: replace(curve, **counts(curve, "at_risk")) for g, curve in self.curves.items()}
        figures = replace(self, curves=curves, **counts(self, "incomplete", "unmodelled"))
        if basis not in disclosure.gives_way:
            return figures
        curves = {group: _coarse(curve, disclosure, basis) for group, curve in curves.items()}
        p = coarse_p(self.log_rank_p)
        return replace(figures, curves=curves, log_rank_p=p, followed=np.nan)


def _coarse(curve: Curve, disclosure: Disclosure, figures: str) -> Curve:
    """Round each share, and widen its band. The median is one patient's time, so it is withheld."""
    shares, errors = curve.survival, (curve.high - curve.low) / 4
    # As many patients as would give this band without censoring.
    sizes = np.fmin(curve.patients, (shares * (1 - shares) + 1e-12) / (errors**2 + 1e-24))
    steps = np.array([disclosure.step(1, size, figures) for size in sizes])
    rounded = np.vectorize(to_step)
    return Curve(
        curve.patients,
        curve.events,
        curve.time,
        rounded(shares, steps).clip(0, 1),
        rounded(curve.low - (errors > 0) * steps / 2, steps).clip(0, 1),
        rounded(curve.high + steps / 2, steps).clip(0, 1),
        curve.at_risk,
        None if curve.median is None else np.nan,
    )

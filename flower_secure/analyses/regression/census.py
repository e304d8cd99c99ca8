"""An exact regression's first sum: counts, which decide whether anything else may be asked."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flower_secure.analyses.regression.model import Model
from flower_secure.errors import AnalysisError
from flower_secure.report.findings import show_count
from flower_secure.sums.bounded.rows import Floats
from flower_secure.tables.table import Table

_PATIENTS_A_TERM, _TOTALS = 3, 8


@dataclass(frozen=True)
class Census:
    """Counts of patients, but for `rows`, `left_out_rows` and `sites`.

    `events` and `others` have a row with and without the event. `levels` follows the design's.
    """

    rows: int
    patients: int
    left_out_rows: int
    left_out: int
    impossible: int
    events: int
    others: int
    sites: int
    levels: tuple[int, ...]

    @staticmethod
    def length(model: Model) -> int:
        """Count the values in its sum."""
        return _TOTALS + len(model.design.levels)

    @staticmethod
    def take(model: Model, table: Table) -> Floats:
        """Count at one site."""
        sample = model.sample(table)
        left_out = np.delete(table.patients, sample.rows)
        outcomes = [0, 0]
        if model.condition or model.family.is_ratio:
            is_event = sample.outcome * model.spread + model.centre > 0
            others = ~is_event if model.condition else np.ones_like(is_event)
            outcomes = [sample.count_patients(marked) for marked in (is_event, others)]
        counts = [len(sample.rows), sample.owners.max(initial=-1) + 1]
        counts += [len(left_out), len(np.unique(left_out)), len(sample.impossible), *outcomes]
        counts.append(model.options.site_effects and len(sample.rows) > 0)
        for column, level in model.design.levels:
            counts.append(sample.count_patients(table.codes(column.name)[sample.rows] == level))
        return np.array(counts, float)

    @classmethod
    def read(cls, total: Floats) -> Self:
        """Read the sum."""
        counts = np.rint(total).astype(int).tolist()
        return cls(*counts[:_TOTALS], levels=tuple(counts[_TOTALS:]))  # type: ignore[misc]

    def count_terms(self, model: Model) -> int:
        """Count the coefficients, with each site's intercept."""
        return len(model.design.terms) + max(self.sites, 1)

    def check(self, model: Model) -> None:
        """Raise AnalysisError unless the model can be fitted, and rests on enough patients."""
        least, outcome = model.options.min_cell, model.outcome.name
        if self.impossible:
            exposure = f", or {model.exposure.name!r} is not above 0," if model.exposure else ""
            raise AnalysisError(
                f"{outcome!r} is negative{exposure} in some rows: correct them, or leave them "
                "out with include"
            )
        if self.patients < least:
            raise AnalysisError(
                f"fewer than {least} patients have all of the model's values: include more, or "
                "leave out a covariate that is often missing"
            )
        if model.condition or model.family.is_ratio:
            event = str(model.condition or f"{outcome} above 0")
            _require(self.events, least, f"an event ({event})", "check the outcome's values")
        if model.condition and model.options.family != "poisson":
            _require(self.others, least, f"another outcome than {event}", "check positive")
        for (column, level), count in zip(model.design.levels, self.levels, strict=True):
            what = f"the level {column.levels[level]!r} of {column.name!r}"
            _require(count, least, what, "merge it with another, or leave it out with include")
        if _PATIENTS_A_TERM * (terms := self.count_terms(model)) > self.patients:
            raise AnalysisError(
                f"{terms} terms are too many for {self.patients} patients, since each needs "
                f"{_PATIENTS_A_TERM}: use fewer covariates"
            )

    def show_left_out(self, least: int) -> tuple[int | None, str]:
        """Give the rows left out, as a number and as text, unless few patients have them."""
        if 0 < self.left_out < least:
            return None, f"those of {show_count(self.left_out, least)} patients"
        return self.left_out_rows, f"{self.left_out_rows:,}"


def _require(count: int, least: int, what: str, advice: str) -> None:
    if count == 0:
        raise AnalysisError(f"no patient in the model has {what}: {advice}")
    if count < least:
        raise AnalysisError(f"fewer than {least} patients (min-cell) have {what}: {advice}")

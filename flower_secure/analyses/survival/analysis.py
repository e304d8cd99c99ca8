"""A survival analysis in a study: it chooses the method, and says what ε will do."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import MOST_GROUPS, Analysis, Coordination, Size
from flower_secure.analyses.newton import MOST_POINTS
from flower_secure.analyses.survival.cox import MOST_BINS, MOST_POOLED_TERMS
from flower_secure.analyses.survival.exact import ExactSurvival
from flower_secure.analyses.survival.follow_up import FollowUp
from flower_secure.analyses.survival.grid import Grid
from flower_secure.analyses.survival.noised import NoisedSurvival
from flower_secure.analyses.survival.options import SurvivalOptions
from flower_secure.analyses.survival.write_up import WriteUp
from flower_secure.analyses.terms import forecast_terms
from flower_secure.errors import SettingError
from flower_secure.report.findings import Findings
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.inquiry import Ask, Protection, Shape
from flower_secure.sums.bounded.rows import Rows, symmetric_length
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table


class Survival(Analysis[SurvivalOptions]):
    """Kaplan-Meier curves, the log-rank test and hazard ratios."""

    options_type = SurvivalOptions
    releases = (
        "counts of patients by group, event and time, which in an exact study are in narrow time "
        "bins and may be of one patient; and totals of the covariates and their products, weighed "
        "by coefficients that the coordinator sends"
    )

    def __init__(self, options: SurvivalOptions, schema: Schema, protection: Protection) -> None:
        super().__init__(options, schema, protection)
        by_site = options.strata == "site"
        if by_site and not self.is_exact:
            raise SettingError("strata", "site", '"none", unless epsilon = "exact"')
        if by_site and not options.covariates:
            raise SettingError("strata", "site", '"none", unless there are covariates')
        self.follow_up = FollowUp(options, self.use)
        groups, terms = len(self.follow_up.groups), len(self.follow_up.design.terms)
        require_within("groups", groups, MOST_GROUPS, "merge the levels of by")
        products = symmetric_length(terms + 1) * (MOST_POINTS if self.is_exact else 2)
        if self.is_exact and not by_site:
            remedy = 'use fewer covariates, or strata = "site"'
            require_within("terms", terms, MOST_POOLED_TERMS, remedy)
            products *= MOST_BINS
        self.size = Size(max(products, 2 * groups * len(Grid(options.horizon))), terms=terms)
        self._method = (
            ExactSurvival(self.follow_up, by_site)
            if self.is_exact
            else NoisedSurvival(self.follow_up, schema.patient_column is not None)
        )
        self.most_steps = self._method.most_steps

    def coordinate(self) -> Coordination[Findings]:
        """Estimate, and write up."""
        outcome = yield from self._method.coordinate()
        return WriteUp(outcome, self.follow_up, self.options.strata == "site").findings()

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or refuse it."""
        return self._method.shape(ask)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Give the site's part."""
        return self._method.contribute(ask, table)

    def keep_at_site(self, ask: Ask, table: Table) -> Mapping[str, Any] | None:
        """Tell the site which of its rows have a negative duration."""
        if ask.step > 0:
            return None
        rows = table.rows[self.follow_up.durations(table) < 0]
        return {"rows_with_a_negative_duration": rows.tolist()} if len(rows) else None

    def forecast(self, exact: Findings, noised: Sequence[Findings]) -> list[str]:
        """Compare the curves, the test and the intervals with those of the pooled rows."""
        pooled, trials = exact.data, [each.data for each in noised]
        error = np.median([_largest_error(pooled["curves"], each["curves"]) for each in trials])
        lines = [f"the curves will be off by up to about {100 * error:.1f} percentage points"]
        if pooled["log_rank_p"] is not None and pooled["log_rank_p"] < 0.05:
            found = sum(p is not None and p < 0.05 for p in (t["log_rank_p"] for t in trials))
            lines.append(
                f"the log-rank p is under 0.05 without noise, and was in {found} of {len(trials)} "
                "trials"
            )
            if found <= len(trials) / 5:
                lines.append("warning: the test will be little or no better than chance")
        terms = [each["terms"] for each in trials]
        return lines + forecast_terms(pooled["terms"], terms, "the hazard ratios")


def _largest_error(pooled: Mapping[str, Any], noised: Mapping[str, Any]) -> float:
    errors = [0.0]
    for group in pooled.keys() & noised.keys():
        truth, times = pooled[group], np.array(noised[group]["time"])
        gaps = np.interp(times, truth["time"], truth["survival"]) - noised[group]["survival"]
        errors += np.abs(gaps[times <= truth["time"][-1]]).tolist()
    return max(errors)

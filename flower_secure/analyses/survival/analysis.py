"""A survival analysis in a study: it checks the plan, and chooses the models and the method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import MOST_GROUPS, Analysis, Coordination, Size
from flower_secure.analyses.disclosure import COVARIANCE
from flower_secure.analyses.estimates import forecast_terms
from flower_secure.analyses.regression import weighting
from flower_secure.analyses.survival.exact import ExactSurvival
from flower_secure.analyses.survival.follow_up import FollowUp, SurvivalOptions
from flower_secure.analyses.survival.model import Fit, Model
from flower_secure.analyses.survival.noised import NoisedSurvival
from flower_secure.analyses.survival.report import WriteUp
from flower_secure.analyses.variants import crude_columns
from flower_secure.errors import SettingError
from flower_secure.report.findings import Findings
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.inquiry import Ask, Protection
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

# Each crude ratio is a fit of its own, with values for every stratum and time of an event.
_MOST_CRUDE, _MOST_CRUDE_STRATA = 10, 4


class Survival(Analysis[SurvivalOptions]):
    """Curves of survival or incidence, the log-rank test and hazard ratios."""

    options_type = SurvivalOptions
    releases = (
        "counts of patients by group, event and time, which in an exact study are in narrow time "
        "bins and may be of one patient; and totals of the covariates and their products, weighed "
        "by coefficients that the coordinator sends"
    )

    def __init__(self, options: SurvivalOptions, schema: Schema, protection: Protection) -> None:
        super().__init__(options, schema, protection)
        self._check()
        self.follow_up = follow_up = FollowUp(options, self.use)
        require_within("groups", len(follow_up.groups), MOST_GROUPS, "merge the levels of by")
        main = Model(follow_up, options.covariates, self.is_exact)
        main.covariates.check(options.reference, options.per)
        subgroups, crude = {}, []
        if options.subgroups:
            subgroups = options.subgroups.covariates(options.covariates, main.covariates, self.use)
        if self.is_exact and not main.weighting and follow_up.strata_count <= _MOST_CRUDE_STRATA:
            crude = crude_columns(main.covariates, _MOST_CRUDE)
        listed = [*subgroups.items()]
        listed += [(f"crude {name}", [name]) for name in crude]
        others = [Model(follow_up, own, self.is_exact, main, f"{name}: ") for name, own in listed]
        self._models, self._subgroups = [main, *others], [*subgroups]
        models = self._models * bool(options.covariates)
        self._method = (ExactSurvival if self.is_exact else NoisedSurvival)(follow_up, models)
        self.queries = [*self._method.queries, *(main.weighting.queries if main.weighting else ())]
        self.bases = [follow_up.basis(), *(each.basis() for each in models[: 1 + len(subgroups)])]
        values, terms = self._method.most_values, sum(len(each.design) for each in models)
        if main.weighting:
            size = len(main.weighting.model.design)
            values += size**2 * max(query.copies for query in main.weighting.queries)
            terms += size
        self.size = Size(values, 10 + 4 * len(models) + 10 * bool(main.weighting), terms)
        more = {
            "counts of competing events too": options.competing,
            "the same by the time at which follow-up begins": options.entry,
            "the same within each stratum": follow_up.strata,
            "the same within each subgroup": subgroups,
            weighting.RELEASES: main.weighting,
        }
        self.releases = "; ".join([self.releases, *(text for text in more if more[text])])

    def coordinate(self) -> Coordination[Findings]:
        """Estimate, and write up."""
        figures = yield from self._method.coordinate()
        disclosure = self.disclosure
        if any(isinstance(fit, Fit) and fit.has_small_cell for fit in figures.fits):
            disclosure.hide_cell(COVARIANCE)
        if self.follow_up.entry:
            # Numbers at risk rise as well as fall, and a patient may be in several groups.
            disclosure = replace(disclosure, base=disclosure.coarse_base)
        figures = figures.printed(disclosure, self.follow_up.curves)
        return WriteUp(figures, self._models, self._subgroups, disclosure).findings()

    def _check(self) -> None:
        options = self.options
        if options.strata != "none" and not self.is_exact:
            raise SettingError("strata", options.strata, '"none", unless epsilon = "exact"')
        if options.strata != "none" and not options.covariates:
            raise SettingError("strata", options.strata, '"none", unless there are covariates')
        if options.entry and not self.is_exact:
            raise SettingError("entry", options.entry, 'left out, unless epsilon = "exact"')
        if options.entry and options.weights:
            raise SettingError("entry", options.entry, "left out, if there are weights")
        if options.weights and not options.covariates:
            allowed = f"a list with the treatment, {options.weights.treatment!r}"
            raise SettingError("covariates", None, allowed)

    def keep_at_site(self, ask: Ask, table: Table) -> Mapping[str, Any] | None:
        """Tell the site which of its rows have a negative duration."""
        if ask.step > 0:
            return None
        rows = table.rows[self.follow_up.is_negative(table)]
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
        key = "survival" if "survival" in truth else "incidence"
        gaps = np.interp(times, truth["time"], truth[key]) - noised[group][key]
        errors += np.abs(gaps[times <= truth["time"][-1]]).tolist()
    return max(errors)

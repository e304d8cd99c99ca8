"""A survival analysis in a study: it chooses the method, and writes up what that finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import MOST_GROUPS, Analysis, Coordination, Size
from flower_secure.analyses.disclosure import is_small
from flower_secure.analyses.estimates import WEIGHED_DOWN, forecast_terms, show_p, show_terms
from flower_secure.analyses.survival.exact import MOST_BINS, MOST_POOLED_TERMS, ExactSurvival
from flower_secure.analyses.survival.follow_up import Figures, FollowUp, SurvivalOptions
from flower_secure.analyses.survival.noised import BINS, CELLS, NoisedSurvival
from flower_secure.errors import SettingError
from flower_secure.models.newton import MaximumLikelihood
from flower_secure.models.survival import Curve
from flower_secure.models.time_grid import Grid
from flower_secure.report.findings import Curves, Findings, Forest, Line, Listing, show_count
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.inquiry import Ask, Protection
from flower_secure.sums.bounded.rows import symmetric_length
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

_BAND = ("95% band from", "to")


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
        groups, terms = len(self.follow_up.groups), len(self.follow_up.design)
        require_within("groups", groups, MOST_GROUPS, "merge the levels of by")
        products = symmetric_length(terms + 1) * (
            MaximumLikelihood.most_points if self.is_exact else 2
        )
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
        self.queries = self._method.queries

    def coordinate(self) -> Coordination[Findings]:
        """Estimate, and write up."""
        figures = yield from self._method.coordinate()
        return WriteUp(figures, self.follow_up, self.options.strata == "site").findings()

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


@dataclass(frozen=True)
class WriteUp:
    """An exact count of fewer than `min_cell` patients is neither printed nor saved."""

    figures: Figures
    follow_up: FollowUp
    by_site: bool

    def findings(self) -> Findings:
        """Put it all together."""
        figures = self.figures
        prefix = f"{self.follow_up.by.name}: " if self.follow_up.by else ""
        lines = [
            Line(prefix + group, *(each.tolist() for each in (c.time, c.survival, c.low, c.high)))
            for group, c in figures.curves.items()
        ]
        title = f"Survival by {self.follow_up.by.name}" if self.follow_up.by else "Survival"
        axes = self._time_axis, "Share without the event"
        charts: list[Forest | Curves] = [Curves(title, *axes, lines, steps=not figures.deviation)]
        listings = [self._summary(title), self._life_table()]
        if figures.estimates:
            note = self.follow_up.covariates.units("ratio") + f" {WEIGHED_DOWN}" * bool(
                figures.deviation
            )
            listing, forest = show_terms(figures.estimates, "Hazard ratio", True, note=note)
            listings.insert(1, listing)
            charts.append(forest)
        left_out = [("Patients with a missing value", self._count(figures.incomplete))]
        if figures.deviation:
            left_out.append(("Patients with a negative duration", self._count(figures.negative)))
        return Findings(self._data(), listings, charts, self._methods(), left_out, self._warnings())

    def _data(self) -> dict[str, Any]:
        figures = self.figures
        return {
            "n": self._number(figures.patients),
            "events": self._number(figures.events) if self._shows_events else None,
            "left_out": self._number(figures.incomplete),
            "horizon": self.follow_up.horizon,
            "reference": self.follow_up.covariates.references,
            "terms": [term.as_data() for term in figures.estimates],
            "curves": {group: self._curve(curve) for group, curve in figures.curves.items()},
            "log_rank_p": figures.log_rank_p,
        }

    def _curve(self, curve: Curve) -> dict[str, Any]:
        return {
            "n": self._number(curve.patients),
            "events": self._number(curve.events),
            "median": curve.median,
            **{key: getattr(curve, key).tolist() for key in ("time", "survival", "low", "high")},
            "at_risk": np.rint(curve.at_risk).astype(int).tolist(),
        }

    def _summary(self, title: str) -> Listing:
        header = ("Group", "Patients", "Events", "Median time", "At time", "Survival", *_BAND)
        rows = [
            (
                group,
                self._count(curve.patients, CELLS),
                self._count(curve.events, BINS),
                "not reached" if curve.median is None else _time(float(f"{curve.median:.4g}")),
                _time(curve.time[-1]),
                *_shares(curve, -1),
            )
            for group, curve in self.figures.curves.items()
        ]
        p = self.figures.log_rank_p
        note = "" if p is None else f"Log-rank test: p {'=' * (p >= 0.001)}{show_p(p)}."
        return Listing("groups", title, header, rows, note.replace("=", "= ").replace("<", "< "))

    def _life_table(self) -> Listing:
        rows = [
            (group, _time(time), f"{curve.at_risk[at]:,.0f}", *_shares(curve, at))
            for group, curve in self.figures.curves.items()
            for at, time in enumerate(curve.time)
        ]
        header = ("Group", self._time_axis, "At risk", "Survival", *_BAND)
        note = "At risk are those still followed after that time."
        note += " Their numbers are estimates from noised counts." * bool(self.figures.deviation)
        return Listing("curves", "Survival and numbers at risk", header, rows, note)

    def _methods(self) -> str:
        figures, follow_up = self.figures, self.follow_up
        patients = self._count(figures.patients, CELLS * len(follow_up.groups))
        by = f" by {follow_up.by.name}" if follow_up.by else ""
        start = f"the days from {' to '.join(c.name for c in follow_up.time)}"
        sentences = [
            f"Time to “{follow_up.event}” was taken as "
            f"{start if follow_up.has_dates else follow_up.time[0].name}, and censored at "
            f"{_time(follow_up.horizon)}, in {patients} patients with no missing value."
        ]
        if figures.repeated:
            sentences.append(f"Each patient's {self._first} row was used.")
        if figures.deviation:
            sentences.append(
                f"Survival{by} was estimated by the Kaplan-Meier method on {BINS} equal time bins, "
                "from counts with Gaussian noise. The pointwise 95% bands add the noise's variance "
                "to Greenwood's."
            )
        else:
            sentences.append(
                f"Survival{by} was estimated by the Kaplan-Meier method on narrow time bins, with "
                "pointwise 95% bands by Greenwood's formula on the log-log scale. It is shown at "
                f"times between which at least {follow_up.min_cell} patients left follow-up."
            )
        if figures.log_rank_p is not None:
            noise = ", with the noise added to its variance" * bool(figures.deviation)
            sentences.append(f"Groups were compared by an unstratified log-rank test{noise}.")
        if figures.estimates:
            names = follow_up.covariates
            sentences.append(
                f"Hazard ratios for {names} are from one {self._model}. Intervals are 95% Wald "
                f"intervals, and p-values are two-sided. {names.units('ratio')}"
            )
        return " ".join(sentences)

    def _warnings(self) -> list[str]:
        figures, warnings = self.figures, list(self.figures.warnings)
        if figures.repeated:
            warnings.append(
                f"Some patients have several rows, and only the {self._first} was used. If a row "
                "is part of one follow-up, join them: later events are not counted."
            )
        if short := [repr(group) for group, c in figures.curves.items() if len(c.time) == 1]:
            warnings.append(
                f"There is no curve for {', '.join(short)}: it would rest on fewer than "
                f"{self.follow_up.min_cell} patients."
            )
        if self.follow_up.by and figures.log_rank_p is None:
            warnings.append("There is no log-rank test: no two groups were at risk at any event.")
        crowded = (c.at_risk[1] < c.at_risk[0] / 2 for c in figures.curves.values())
        if figures.deviation and any(crowded):
            warnings.append(
                "Most of a group leave in the first tenth of the horizon, so the time bins are too "
                "coarse and the figures may be biased: choose an earlier horizon."
            )
        return warnings

    @property
    def _model(self) -> str:
        if self.figures.deviation:
            return (
                "piecewise-exponential proportional-hazards model on noised sums, with time "
                "measured by the pooled cumulative hazard. Follow-up ended where a patient's "
                "predicted cumulative hazard reached 1, and patients with unusual covariates were "
                "weighed down. The errors are robust (sandwich) errors, and include the noise"
            )
        if self.by_site:
            return "Cox model, stratified by site, with Efron's rule for ties"
        return (
            "Cox model, with Efron's rule for ties, whose risk sets were averaged over time bins "
            f"of at least {self.follow_up.min_cell} events"
        )

    @property
    def _first(self) -> str:
        return "earliest" if self.follow_up.has_dates else "first"

    @property
    def _time_axis(self) -> str:
        name = self.follow_up.time[0].name
        return f"Days from {name}" if self.follow_up.has_dates else name

    @property
    def _shows_events(self) -> bool:
        """The total would give away one group's hidden count."""
        return all(self._number(c.events) is not None for c in self.figures.curves.values())

    def _count(self, count: float, cells: int = 1) -> str:
        return show_count(count, self.follow_up.min_cell, self.figures.deviation * cells**0.5)

    def _number(self, count: float) -> int | None:
        is_hidden = not self.figures.deviation and is_small(count, self.follow_up.min_cell)
        return None if is_hidden else max(0, round(count))


def _time(time: float) -> str:
    return f"{time:.12g}"


def _shares(curve: Curve, at: int) -> list[str]:
    return [f"{each[at]:.3f}" for each in (curve.survival, curve.low, curve.high)]

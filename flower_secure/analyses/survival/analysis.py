"""A survival analysis in a study: it chooses the method, and writes up what that finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import MOST_GROUPS, Analysis, Coordination, Size
from flower_secure.analyses.disclosure import is_small
from flower_secure.analyses.estimates import forecast_terms, show_p, show_terms
from flower_secure.analyses.noised_fit import METHOD
from flower_secure.analyses.survival.exact import ExactSurvival
from flower_secure.analyses.survival.follow_up import Figures, FollowUp, SurvivalOptions
from flower_secure.analyses.survival.noised import BINS, CELLS, NoisedSurvival
from flower_secure.errors import SettingError
from flower_secure.models.design import Floats
from flower_secure.models.survival import Curve
from flower_secure.report.findings import Curves, Findings, Forest, Line, Listing, show_count
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.inquiry import Ask, Protection
from flower_secure.sums.bounded.rows import symmetric_length
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

_BAND, _WITHHELD = ("95% band from", "to"), "withheld"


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
        self.follow_up = FollowUp(options, self.use, self.is_exact)
        groups, terms = len(self.follow_up.groups), len(self.follow_up.design)
        require_within("groups", groups, MOST_GROUPS, "merge the levels of by")
        self._method = (
            ExactSurvival(self.follow_up, by_site)
            if self.is_exact
            else NoisedSurvival(self.follow_up)
        )
        products = 0 if self.is_exact else 2 * symmetric_length(terms + 1)
        self.size = Size(max(products, self._method.most_values), terms=terms)
        self.queries, self.bases = self._method.queries, self.follow_up.bases()

    def coordinate(self) -> Coordination[Findings]:
        """Estimate, and write up."""
        figures = yield from self._method.coordinate()
        figures = self.follow_up.printed(figures, self.disclosure)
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
            Line(prefix + group, curve.time.tolist(), y, low, high, _under_axis(curve))
            for group, curve in figures.curves.items()
            for y, low, high in [map(_rounded, _bands(curve))]
        ]
        title = f"Survival by {self.follow_up.by.name}" if self.follow_up.by else "Survival"
        axes = self._time_axis, "Share without the event"
        # Steps would say that nothing happened between two of the times.
        charts: list[Forest | Curves] = [Curves(title, *axes, lines, dots=True)]
        listings = [self._summary(title), self._life_table()]
        if figures.estimates:
            note = self.follow_up.covariates.units("ratio")
            listing, forest = show_terms(figures.estimates, "Hazard ratio", True, note=note)
            listings.insert(1, listing)
            charts.append(forest)
        left_out = [("Patients with a missing value", self._count(figures.incomplete))]
        if figures.estimates:
            count = show_count(figures.unmodelled, self._least, figures.unmodelled_deviation)
            left_out.append(("Further patients who lack a covariate, in the model only", count))
        return Findings(self._data(), listings, charts, self._methods(), left_out, self._warnings())

    def _data(self) -> dict[str, Any]:
        figures = self.figures
        return {
            "n": self._number(figures.patients),
            "events": self._number(figures.events) if self._shows_events else None,
            "left_out": self._number(figures.incomplete),
            "left_out_of_model": self._number(figures.unmodelled) if figures.estimates else None,
            "horizon": float(figures.horizon),
            "reference": self.follow_up.covariates.references,
            "terms": [term.as_data() for term in figures.estimates],
            "curves": {group: self._curve(curve) for group, curve in figures.curves.items()},
            "log_rank_p": figures.log_rank_p,
        }

    def _curve(self, curve: Curve) -> dict[str, Any]:
        return {
            "n": self._number(curve.patients),
            "events": self._number(curve.events),
            "median": _median(curve),
            "time": curve.time.tolist(),
            **dict(zip(("survival", "low", "high"), map(_rounded, _bands(curve)), strict=True)),
            "at_risk": list(map(self._number, curve.at_risk)),
        }

    def _summary(self, title: str) -> Listing:
        header = ("Group", "Patients", "Events", "Median time", "At time", "Survival", *_BAND)
        rows = [
            (
                group,
                self._count(curve.patients, CELLS),
                self._count(curve.events, BINS),
                self._median(curve),
                *self._compared(curve),
            )
            for group, curve in self.figures.curves.items()
        ]
        p = self.figures.log_rank_p
        note = "" if p is None else f"Log-rank test: p {'=' * (p >= 0.001)}{show_p(p)}."
        return Listing("groups", title, header, rows, note.replace("=", "= ").replace("<", "< "))

    def _median(self, curve: Curve) -> str:
        if curve.median is None:
            return f"not reached by {_time(curve.time[-1])}" if self._is_noised else "not reached"
        return _WITHHELD if (median := _median(curve)) is None else _time(median)

    def _compared(self, curve: Curve) -> list[str]:
        """Give the figures at the time that all the groups share."""
        time = self.figures.compared_at
        if not time or time not in curve.time:
            return [_WITHHELD, "", "", ""]
        return [_time(time), *_shares(curve, curve.time.tolist().index(time))]

    def _life_table(self) -> Listing:
        rows = [
            (group, _time(time), _at_risk(curve.at_risk[at]), *_shares(curve, at))
            for group, curve in self.figures.curves.items()
            for at, time in enumerate(curve.time)
        ]
        header = ("Group", self._time_axis, "At risk", "Survival", *_BAND)
        note = (
            "At risk are estimates, from noised counts, of those followed beyond that time."
            if self._is_noised
            else "At risk are those followed up to that time or longer. A number is withheld if it "
            f"would give away a count of fewer than {self._least} patients."
        )
        return Listing("curves", "Survival and numbers at risk", header, rows, note)

    def _methods(self) -> str:
        figures, follow_up = self.figures, self.follow_up
        patients = self._count(figures.patients, CELLS * len(follow_up.groups))
        by = f" by {follow_up.by.name}" if follow_up.by else ""
        start = f"the days from {' to '.join(c.name for c in follow_up.time)}"
        sentences = [
            f"Time to “{follow_up.event}” was taken as "
            f"{start if follow_up.has_dates else follow_up.time[0].name}, and censored at "
            f"{_time(figures.horizon)}, in {patients} patients."
        ]
        if follow_up.takes_first_row:
            first = "earliest" if follow_up.has_dates else "first"
            sentences.append(f"Each patient's {first} row was used.")
        if follow_up.other_causes:
            sentences.append(f"Follow-up that ended in {self._causes} was censored.")
        if figures.deviation:
            sentences.append(
                f"Survival{by} was estimated by the Kaplan-Meier method on {BINS} time bins, "
                "from counts with Gaussian noise. The pointwise 95% bands add the noise's variance "
                "to Greenwood's."
            )
        else:
            sentences.append(
                f"Survival{by} was estimated by the Kaplan-Meier method, with pointwise 95% bands "
                "by Greenwood's formula on the log-log scale. It is shown at times between which "
                f"there were no events or at least {self._least}, and joined by straight lines."
            )
        if figures.log_rank_p is not None:
            noise = ", with the noise added to its variance" * bool(figures.deviation)
            sentences.append(f"Groups were compared by an unstratified log-rank test{noise}.")
        if figures.estimates:
            names = follow_up.covariates
            sentences.append(
                f"Hazard ratios for {names} are from one {self._model}. It used the patients who "
                "had all those values. Intervals are 95% Wald "
                f"intervals, and p-values are two-sided. {names.units('ratio')}"
            )
        return " ".join(sentences)

    def _warnings(self) -> list[str]:
        figures, warnings = self.figures, list(self.figures.warnings)
        if self.follow_up.other_causes:
            warnings.append(
                f"Patients were censored at {self._causes}. If that rules the event out, one less "
                "the curve overstates how many have it, and hazard ratios are cause-specific."
            )
        if figures.horizon < self.follow_up.horizon:
            warnings.append(
                f"Follow-up was ended at {_time(figures.horizon)}, before the horizon: those "
                "followed longer are too few to tell from the noise."
            )
        curves = figures.curves.items()
        if short := [repr(g) for g, c in curves if len(c.time) == 1 and not _lacks_median(c)]:
            warnings.append(
                f"There is no curve for {', '.join(short)}: it would give away a count of fewer "
                f"than {self._least} patients."
            )
        if self._is_noised and (steep := [repr(g) for g, c in curves if _lacks_median(c)]):
            warnings.append(
                f"There is no median for {', '.join(steep)}: the curve falls too far within that "
                "time bin."
            )
        if self.follow_up.by and figures.log_rank_p is None:
            warnings.append("There is no log-rank test: no two groups could be compared.")
        return warnings

    @property
    def _model(self) -> str:
        if self.figures.deviation:
            return (
                "piecewise-exponential proportional-hazards model on noised sums, with time "
                f"measured by the pooled cumulative hazard. {METHOD.rstrip('.')}"
            )
        if self.by_site:
            return "Cox model, stratified by site, with Efron's rule for ties"
        return "Cox model, with Efron's rule for ties"

    @property
    def _causes(self) -> str:
        return " or ".join(map(repr, self.follow_up.other_causes))

    @property
    def _least(self) -> int:
        return self.follow_up.min_cell

    @property
    def _is_noised(self) -> bool:
        return bool(self.figures.deviation)

    @property
    def _time_axis(self) -> str:
        name = self.follow_up.time[0].name
        return f"Days from {name}" if self.follow_up.has_dates else name

    @property
    def _shows_events(self) -> bool:
        """The total would give away one group's hidden count."""
        return all(self._number(c.events) is not None for c in self.figures.curves.values())

    def _count(self, count: float, cells: int = 1) -> str:
        if np.isnan(count):
            return _WITHHELD
        return show_count(count, self._least, self.figures.deviation * cells**0.5)

    def _number(self, count: float) -> int | None:
        is_hidden = np.isnan(count) or (not self._is_noised and is_small(count, self._least))
        return None if is_hidden else max(0, round(count))


def _time(time: float) -> str:
    return f"{time:.12g}"


def _at_risk(count: float) -> str:
    return _WITHHELD if np.isnan(count) else f"{count:,.0f}"


def _under_axis(curve: Curve) -> list[tuple[float, str]]:
    pairs = zip(curve.time.tolist(), curve.at_risk, strict=True)
    return [(time, _at_risk(count)) for time, count in pairs if not np.isnan(count)]


def _lacks_median(curve: Curve) -> bool:
    return curve.median is not None and bool(np.isnan(curve.median))


def _median(curve: Curve) -> float | None:
    return None if curve.median is None or _lacks_median(curve) else float(f"{curve.median:.5g}")


def _bands(curve: Curve) -> tuple[Floats, Floats, Floats]:
    return curve.survival, curve.low, curve.high


def _rounded(shares: Floats) -> list[float]:
    """Further digits would tell when single patients were censored."""
    return [round(each, 3) for each in shares.tolist()]


def _shares(curve: Curve, at: int) -> list[str]:
    return [f"{each[at]:.3f}" for each in _bands(curve)]

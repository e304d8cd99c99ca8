"""A survival analysis's figures as data, tables, charts and a methods text."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_secure.analyses.survival.follow_up import FollowUp
from flower_secure.analyses.survival.life_table import Curve
from flower_secure.analyses.survival.noised_curves import BINS, CELLS
from flower_secure.analyses.survival.outcome import Outcome
from flower_secure.analyses.terms import WEIGHED_DOWN, show_p, show_terms
from flower_secure.report.findings import Curves, Findings, Forest, Line, Listing, show_count

_BAND = ("95% band from", "to")


@dataclass(frozen=True)
class WriteUp:
    """An exact count of fewer than `min_cell` patients is neither printed nor saved."""

    outcome: Outcome
    follow_up: FollowUp
    by_site: bool

    def findings(self) -> Findings:
        """Put it all together."""
        outcome = self.outcome
        prefix = f"{self.follow_up.by.name}: " if self.follow_up.by else ""
        lines = [
            Line(prefix + group, *(each.tolist() for each in (c.time, c.survival, c.low, c.high)))
            for group, c in outcome.curves.items()
        ]
        title = f"Survival by {self.follow_up.by.name}" if self.follow_up.by else "Survival"
        axes = self._time_axis, "Share without the event"
        charts: list[Forest | Curves] = [Curves(title, *axes, lines, steps=not outcome.deviation)]
        listings = [self._summary(title), self._life_table()]
        if outcome.terms:
            note = self._units + f" {WEIGHED_DOWN}" * bool(outcome.deviation)
            listing, forest = show_terms(outcome.terms, "Hazard ratio", True, note=note)
            listings.insert(1, listing)
            charts.append(forest)
        left_out = [("Patients with a missing value", self._count(outcome.incomplete))]
        if outcome.deviation:
            left_out.append(("Patients with a negative duration", self._count(outcome.negative)))
        return Findings(self._data(), listings, charts, self._methods(), left_out, self._warnings())

    def _data(self) -> dict[str, Any]:
        outcome = self.outcome
        return {
            "n": self._number(outcome.patients),
            "events": self._number(outcome.events) if self._shows_events else None,
            "left_out": self._number(outcome.incomplete),
            "horizon": self.follow_up.horizon,
            "reference": self.follow_up.design.references,
            "terms": [term.as_data() for term in outcome.terms],
            "curves": {group: self._curve(curve) for group, curve in outcome.curves.items()},
            "log_rank_p": outcome.log_rank_p,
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
            for group, curve in self.outcome.curves.items()
        ]
        p = self.outcome.log_rank_p
        note = "" if p is None else f"Log-rank test: p {'=' * (p >= 0.001)}{show_p(p)}."
        return Listing("groups", title, header, rows, note.replace("=", "= ").replace("<", "< "))

    def _life_table(self) -> Listing:
        rows = [
            (group, _time(time), f"{curve.at_risk[at]:,.0f}", *_shares(curve, at))
            for group, curve in self.outcome.curves.items()
            for at, time in enumerate(curve.time)
        ]
        header = ("Group", self._time_axis, "At risk", "Survival", *_BAND)
        note = "At risk are those still followed after that time."
        note += " Their numbers are estimates from noised counts." * bool(self.outcome.deviation)
        return Listing("curves", "Survival and numbers at risk", header, rows, note)

    def _methods(self) -> str:
        outcome, follow_up = self.outcome, self.follow_up
        patients = self._count(outcome.patients, CELLS * len(follow_up.groups))
        by = f" by {follow_up.by.name}" if follow_up.by else ""
        start = f"the days from {' to '.join(c.name for c in follow_up.time)}"
        sentences = [
            f"Time to “{follow_up.event}” was taken as "
            f"{start if follow_up.has_dates else follow_up.time[0].name}, and censored at "
            f"{_time(follow_up.horizon)}, in {patients} patients with no missing value."
        ]
        if outcome.repeated:
            sentences.append(f"Each patient's {self._first} row was used.")
        if outcome.deviation:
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
        if outcome.log_rank_p is not None:
            noise = ", with the noise added to its variance" * bool(outcome.deviation)
            sentences.append(f"Groups were compared by an unstratified log-rank test{noise}.")
        if outcome.terms:
            names = ", ".join(column.name for column in follow_up.design.columns)
            sentences.append(
                f"Hazard ratios for {names} are from one {self._model}. Intervals are 95% Wald "
                f"intervals, and p-values are two-sided. {self._units}"
            )
        return " ".join(sentences)

    def _warnings(self) -> list[str]:
        outcome, warnings = self.outcome, list(self.outcome.warnings)
        if outcome.repeated:
            warnings.append(
                f"Some patients have several rows, and only the {self._first} was used. If a row "
                "is part of one follow-up, join them: later events are not counted."
            )
        if short := [repr(group) for group, c in outcome.curves.items() if len(c.time) == 1]:
            warnings.append(
                f"There is no curve for {', '.join(short)}: it would rest on fewer than "
                f"{self.follow_up.min_cell} patients."
            )
        if self.follow_up.by and outcome.log_rank_p is None:
            warnings.append("There is no log-rank test: no two groups were at risk at any event.")
        crowded = (c.at_risk[1] < c.at_risk[0] / 2 for c in outcome.curves.values())
        if outcome.deviation and any(crowded):
            warnings.append(
                "Most of a group leave in the first tenth of the horizon, so the time bins are too "
                "coarse and the figures may be biased: choose an earlier horizon."
            )
        return warnings

    @property
    def _model(self) -> str:
        if self.outcome.deviation:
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
    def _units(self) -> str:
        design = self.follow_up.design
        levels = ", ".join(f"{name}: {level}" for name, level in design.references.items())
        has_numbers = any(column.type == "number" for column in design.columns)
        sentences = ["A number's ratio is per unit of its column."] * has_numbers
        return " ".join(sentences + [f"The reference levels are {levels}."] * bool(levels))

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
        return all(self._number(c.events) is not None for c in self.outcome.curves.values())

    def _count(self, count: float, cells: int = 1) -> str:
        return show_count(count, self.follow_up.min_cell, self.outcome.deviation * cells**0.5)

    def _number(self, count: float) -> int | None:
        is_small = not self.outcome.deviation and 0 < count < self.follow_up.min_cell
        return None if is_small else max(0, round(count))


def _time(time: float) -> str:
    return f"{time:.12g}"


def _shares(curve: Curve, at: int) -> list[str]:
    return [f"{each[at]:.3f}" for each in (curve.survival, curve.low, curve.high)]

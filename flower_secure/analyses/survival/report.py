"""What a survival analysis finds, written up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_secure.analyses.disclosure import COVARIANCE, ESTIMATES, Disclosure, coarse_p, is_small
from flower_secure.analyses.estimates import show_p, show_terms
from flower_secure.analyses.noised_fit import METHOD
from flower_secure.analyses.survival.follow_up import FollowUp
from flower_secure.analyses.survival.model import Figures, Fit, Model
from flower_secure.analyses.survival.noised import BINS, CELLS
from flower_secure.analyses.variants import show_subgroups
from flower_secure.models.survival import Z_95, Curve
from flower_secure.report.findings import (
    INTERVAL,
    Curves,
    Findings,
    Forest,
    Line,
    Listing,
    show_count,
)

_BAND, _WITHHELD = ("95% band from", "to"), "withheld"
# Further digits would tell when single patients were censored.
_DECIMALS = 3


@dataclass(frozen=True)
class WriteUp:
    """An exact count of fewer than `min_cell` patients is neither printed nor saved."""

    figures: Figures
    models: Sequence[Model]
    subgroups: Sequence[str]
    disclosure: Disclosure

    @property
    def follow_up(self) -> FollowUp:
        """What the analysis read."""
        return self.models[0].follow_up

    def findings(self) -> Findings:
        """Put it all together."""
        figures, by = self.figures, self.follow_up.by
        prefix = f"{by.name}: " if by else ""
        lines = [
            Line(prefix + group, curve.time.tolist(), y, low, high, _under_axis(curve))
            for group, curve in figures.curves.items()
            for y, low, high in [self._bands(curve)]
        ]
        title = self._title + (f" by {by.name}" if by else "")
        axes = self._time_axis, f"Share with{'out' * (not self.follow_up.competing)} the event"
        # Steps would say that nothing happened between two of the times.
        chart, model = Curves(title, *axes, lines, dots=True), self._hazard_ratios()
        listings = [self._summary(title), *model.listings, *self._chosen(), *self._centres()]
        left_out = [("Patients with a missing value", self._count(figures.incomplete))]
        return Findings(
            {**self._data(), **model.data},
            [*listings, self._life_table()],
            [chart, *model.charts],
            f"{self._methods()} {model.methods}".strip(),
            [*left_out, *model.excluded],
            [*model.warnings, *self._warnings()],
        )

    def _data(self) -> dict[str, Any]:
        figures = self.figures
        return {
            "n": self._number(figures.patients),
            "events": self._number(figures.events) if self._shows_events else None,
            "left_out": self._number(figures.incomplete),
            "left_out_of_model": self._number(figures.unmodelled) if figures.fits else None,
            "horizon": float(figures.horizon),
            "median_follow_up": _digits(figures.followed, 3),
            "reference": {},
            "terms": [],
            "curves": {group: self._curve(curve) for group, curve in figures.curves.items()},
            "log_rank_p": figures.log_rank_p,
        }

    def _curve(self, curve: Curve) -> dict[str, Any]:
        keys = "incidence" if self.follow_up.competing else "survival", "low", "high"
        none: list[Any] = [None] * 3
        chosen = [
            {"time": time, **dict(zip(keys, self._at(curve, time) or none, strict=True))}
            for time in self.follow_up.at.tolist()
        ]
        mean = dict(zip(("estimate", "low", "high"), _mean(curve), strict=False))
        return {
            "n": self._number(curve.patients),
            "events": self._number(curve.events),
            "median": _digits(curve.median),
            "median_interval": list(map(_digits, curve.median_band)),
            "restricted_mean": {"time": self.figures.compared_at, **mean} if mean else None,
            "time": curve.time.tolist(),
            **dict(zip(keys, self._bands(curve), strict=True)),
            "at_risk": list(map(self._number, curve.at_risk)),
            **({"at": chosen} if chosen else {}),
        }

    def _hazard_ratios(self) -> Findings:
        figures, disclosure, follow_up = self.figures, self.disclosure, self.follow_up
        if not figures.fits:
            return Findings()
        fit, covariates, split = figures.fits[0], self.models[0].covariates, 1 + len(self.subgroups)
        assert isinstance(fit, Fit)
        measure = "Cause-specific hazard ratio" if follow_up.competing else "Hazard ratio"
        is_coarse = ESTIMATES in disclosure.gives_way
        trends = {name: coarse_p(p) if is_coarse else p for name, p in fit.trends.items()}
        alone = [each.coefficients for each in figures.fits[split:] if isinstance(each, Fit)]
        crude = disclosure.estimates([term for each in alone for term in each.estimates()])
        data: dict[str, Any] = covariates.data(fit.coefficients, disclosure) | {
            "events_in_model": disclosure.count(fit.tallies[0, 1]) if len(fit.tallies) else None,
            "log_likelihood": None if is_coarse else fit.likelihood,
            "proportional_hazards_p": trends.pop("", None),
            "proportional_hazards_p_by_column": trends,
        }
        data |= {COVARIANCE: None} if COVARIANCE in disclosure.gives_way else {}
        data |= {"crude": [each.as_data() for each in crude]} if crude else {}
        note, overall = covariates.units("ratio"), data["proportional_hazards_p"]
        for title, tests in [
            ("Joint p-values", data["joint_p"]),
            ("Tests of proportional hazards, p-values", trends | {"all together": overall}),
        ]:
            texts = [f"{name} {show_p(p)}" for name, p in tests.items() if p is not None]
            note += f" {title}: {', '.join(texts)}." * bool(texts)
        listing, forest = show_terms(
            disclosure.estimates(fit.coefficients.estimates()),
            measure,
            True,
            note=note.strip(),
            per=covariates.units_by_term(follow_up.options.per),
            order=covariates.order,
            beside=self._beside(fit),
            crude=crude,
        )
        listings, warnings = [listing], [*fit.warnings]
        charts: list[Forest | Curves] = [forest]
        charts += covariates.curves(fit.coefficients, disclosure, measure, True)
        if subgroups := follow_up.options.subgroups:
            triples = zip(self.subgroups, self.models[1:], figures.fits[1:], strict=False)
            fits = {
                by: (model.covariates, each.coefficients) if isinstance(each, Fit) else each
                for by, model, each in triples
            }
            why = f"a level has fewer than {self._least} events"
            data["subgroups"], listing, forest, more = show_subgroups(
                follow_up.use("of", subgroups.of, "any").name,
                fits,
                disclosure,
                measure,
                True,
                "the noise swamps them" if self._is_noised else why,
            )
            listings, charts, warnings = [*listings, listing], [*charts, forest], warnings + more
        methods = (
            f"{measure}s for {covariates} are from one {self._model}. It used the patients who had "
            "all those values. Intervals are 95% Wald intervals, and p-values are two-sided. "
        )
        if overall is not None:
            methods += (
                "Proportional hazards were checked by a score test of each term's product with "
                "time, on the Kaplan-Meier scale. "
            )
        if propensity := figures.propensity:
            data["weights"] = propensity.data
            methods += f"{propensity.method} The curves and their test are not weighted. "
            listings, charts = [*listings, *propensity.listings], [*charts, *propensity.charts]
        count = show_count(figures.unmodelled, self._least, figures.unmodelled_deviation)
        left_out = [("Further patients who lack a covariate, in the model only", count)]
        methods += covariates.units("ratio")
        return Findings(data, listings, charts, methods, left_out, warnings)

    def _beside(self, fit: Fit) -> dict[str, dict[str, str]]:
        """Give each level's events and patients, unless one of its column has few of either."""
        counts = [*zip(self.models[0].covariates.levels, fit.tallies[1:], strict=False)]
        hidden = {c for (c, _), row in counts if any(is_small(n, self._least) for n in row)}
        texts, count = {}, self.disclosure.count
        for (column, code), row in counts:
            events = "–" if column in hidden else f"{count(row[1]):,}"
            texts[f"{column.name}: {column.levels[code]}"] = f"{events} / {count(row.sum()):,}"
        return {"Events / patients": texts} if texts else {}

    def _summary(self, title: str) -> Listing:
        header = ("Group", "Patients", "Events", "Median time", "At time", self._share, *_BAND)
        time = self.figures.compared_at
        rows = [
            (
                group,
                self._count(curve.patients, self._cells),
                self._count(curve.events, BINS),
                self._median(curve),
                *([_time(time), *shares] if time and shares else [_WITHHELD, "", "", ""]),
            )
            for group, curve in self.figures.curves.items()
            for shares in [self._shares(curve, time)]
        ]
        p, test = self.figures.log_rank_p, "Log-rank test"
        test += " of the cause-specific hazard" * bool(self.follow_up.competing)
        note = "" if p is None else f"{test}: p {'=' * (p >= 0.001)}{show_p(p)}. "
        if (followed := _digits(self.figures.followed, 3)) is not None:
            note += f"Median follow-up, by the reverse Kaplan-Meier method, was {_time(followed)}. "
        if self.follow_up.entry:
            note += f"Counts are rounded to the nearest {self.disclosure.base}."
        note = note.replace("=", "= ").replace("<", "< ").strip()
        return Listing("groups", title, header, rows, note)

    def _chosen(self) -> list[Listing]:
        rows = [
            (group, _time(time), *(self._shares(curve, time) or [_WITHHELD, "", ""]))
            for group, curve in self.figures.curves.items()
            for time in self.follow_up.at
        ]
        header = ("Group", self._time_axis, self._share, *_BAND)
        return [Listing("at", f"{self._title} at chosen times", header, rows)] * bool(rows)

    def _centres(self) -> list[Listing]:
        rows = [
            (group, *map(_reached, (curve.median, *curve.median_band)), *map(_time, mean))
            for group, curve in self.figures.curves.items()
            if (mean := _mean(curve))
        ]
        header = ("Group", "Median time", *INTERVAL, "Restricted mean", *INTERVAL)
        end = _time(self.figures.compared_at)
        note = f"The restricted mean is the mean time without the event, up to {end}."
        title = "Median and mean survival" + ", unweighted" * bool(self.figures.propensity)
        return [Listing("means", title, header, rows, note)] * bool(rows)

    def _median(self, curve: Curve) -> str:
        if curve.median is None and self._is_noised:
            return f"not reached by {_time(curve.time[-1])}"
        return _reached(curve.median)

    def _bands(self, curve: Curve) -> list[list[float]]:
        """Give the shares as they are printed, with the low and the high ends of their band."""
        bands = [curve.survival, curve.low, curve.high]
        shown = 1 - np.array(bands)[[0, 2, 1]] if self.follow_up.competing else np.array(bands)
        return [[round(share, _DECIMALS) for share in each] for each in shown.tolist()]

    def _at(self, curve: Curve, time: float) -> list[float]:
        """Give those at one time, or none if the curve lacks it."""
        return [
            each[at] for at in np.flatnonzero(curve.time == time) for each in self._bands(curve)
        ]

    def _shares(self, curve: Curve, time: float) -> list[str]:
        return [f"{share:.3f}" for share in self._at(curve, time)]

    def _life_table(self) -> Listing:
        rows = [
            (group, _time(time), _at_risk(count), *(f"{share:.3f}" for share in shares))
            for group, curve in self.figures.curves.items()
            for time, count, *shares in zip(
                curve.time, curve.at_risk, *self._bands(curve), strict=True
            )
        ]
        header = ("Group", self._time_axis, "At risk", self._share, *_BAND)
        note = (
            "At risk are estimates, from noised counts, of those followed beyond that time."
            if self._is_noised
            else "At risk are those followed up to that time or longer. A number is withheld if it "
            f"would give away a count of fewer than {self._least} patients."
        )
        return Listing("curves", f"{self._title} and numbers at risk", header, rows, note)

    def _methods(self) -> str:
        figures, follow_up = self.figures, self.follow_up
        patients = self._count(figures.patients, self._cells * len(follow_up.groups))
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
        if follow_up.entry:
            sentences.append(f"Each row was at risk from its entry ({follow_up.entry.name}) on.")
        method, errors = (
            f"Survival{by} was estimated by the Kaplan-Meier method",
            "Greenwood's formula",
        )
        if follow_up.competing:
            method = (
                f"With “{follow_up.competing}” as a competing event, cumulative incidence{by} was "
                "estimated by the Aalen-Johansen method"
            )
            errors = "the delta method"
        if figures.deviation:
            sentences.append(
                f"{method} on {BINS} time bins, from counts with Gaussian noise. The pointwise 95% "
                f"bands add the noise's variance to that by {errors}."
            )
        else:
            sentences.append(
                f"{method}, with pointwise 95% bands by {errors} on the log-log scale. It is shown "
                f"at times between which there were no events or at least {self._least}, and "
                "joined by straight lines."
            )
        if figures.log_rank_p is not None:
            noise = ", with the noise added to its variance" * bool(figures.deviation)
            sentences.append(f"Groups were compared by an unstratified log-rank test{noise}.")
        return " ".join(sentences)

    def _warnings(self) -> list[str]:
        figures, warnings = self.figures, list(self.figures.warnings)
        if self.follow_up.other_causes:
            warnings.append(
                f"Patients were censored at {self._causes}. If that rules the event out, one less "
                "the curve overstates how many have it, and hazard ratios are cause-specific. "
                "List it under competing then."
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
        times = self.follow_up.at
        if lacking := [_time(t) for t in times if any(t not in c.time for _, c in curves)]:
            why = f"it would give away a count of fewer than {self._least} patients"
            warnings.append(
                f"A curve has no figure at {', '.join(lacking)}: too few are followed so long, or "
                f"{'its time bins are too coarse' if self._is_noised else why}."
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
        names = [column.name for column in self.follow_up.strata]
        strata = " and ".join(names + ["site"] * (self.follow_up.options.strata == "site"))
        return f"Cox model, {f'stratified by {strata}, ' * bool(strata)}with Efron's rule for ties"

    @property
    def _share(self) -> str:
        return "Cumulative incidence" if self.follow_up.competing else "Survival"

    @property
    def _title(self) -> str:
        return f"Unweighted {self._share.lower()}" if self.figures.propensity else self._share

    @property
    def _cells(self) -> int:
        return CELLS + BINS * bool(self.follow_up.competing)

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


def _digits(value: float | None, digits: int = 5) -> float | None:
    return None if value is None or np.isnan(value) else float(f"{value:.{digits}g}")


def _reached(time: float | None) -> str:
    if time is None:
        return "not reached"
    return _WITHHELD if (shown := _digits(time)) is None else _time(shown)


def _mean(curve: Curve) -> list[float]:
    """Give the restricted mean and its interval, unless they are withheld."""
    ends = curve.mean[0] + Z_95 * curve.mean[1] * np.array([0, -1, 1])
    return [float(f"{each:.{_DECIMALS}g}") for each in ends if not np.isnan(each)]

"""Survival under DP: one histogram for the curves and the test, then `NoisedFit`."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.noised_family import Cases
from flower_secure.analyses.noised_fit import STEPS, NoisedFit
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.survival.follow_up import FollowUp
from flower_secure.analyses.survival.noised_curves import BINS, CELLS, Histogram, cells_of
from flower_secure.analyses.survival.outcome import Outcome
from flower_secure.analyses.survival.piecewise import Clock, Hazards
from flower_secure.analyses.terms import SWAMPED, Term
from flower_secure.errors import AnalysisError
from flower_secure.report.findings import show_count
from flower_secure.sums.bounded.inquiry import Ask, Shape
from flower_secure.sums.bounded.rows import Bins, Rows
from flower_secure.tables.table import Table

TIMES, REPEATED = "times", "repeated"
_TIMES_SHARE, _REPEATED_SHARE = 0.25, 0.01
_INCOMPLETE, _NEGATIVE = -2, -1
# A false alarm would waste the budget: at this many deviations, 3 studies in a million have one.
_SURELY = 4.5
_REMEDY = "give this analysis more of the budget, or run an exact study"


class NoisedSurvival:
    """Covariates outside their ranges are not clipped, which would bias, but weighed down."""

    def __init__(self, follow_up: FollowUp, has_ids: bool) -> None:
        self.follow_up, self._terms = follow_up, follow_up.design.terms
        self.most_steps = 1 + STEPS * bool(self._terms)
        rest = 1 - _REPEATED_SHARE * has_ids
        share = _TIMES_SHARE if self._terms else rest
        self._first = {TIMES: Shape(len(follow_up.groups) * CELLS + 2, 1.0, share)}
        if has_ids:
            self._first[REPEATED] = Shape(1, 1.0, _REPEATED_SHARE)
        self._fit_share = rest - share
        self._kept: WeakKeyDictionary[Table, tuple[bytes, Cases]] = WeakKeyDictionary()

    def coordinate(self) -> Coordination[Outcome]:
        """Ask for the sums, and work out the figures."""
        times, *repeats = yield [Ask(0, part) for part in self._first]
        groups, deviation = self.follow_up.groups, times.deviation
        if (negative := times.values[_NEGATIVE]) > max(_SURELY * deviation, 0.5):
            count = show_count(negative, 0, deviation)
            raise AnalysisError(f"{count} patients have {self.follow_up.negative_cause}")
        cells = times.values[:_INCOMPLETE].reshape(len(groups), CELLS)
        histogram = Histogram(cells, deviation, self.follow_up.horizon)
        clear = [at for at in range(len(groups)) if len(histogram.clear_bins(at)[0])]
        patients, events = cells.sum(), cells[:, :BINS].sum()
        if not clear or not len(histogram.pooled().clear_bins(0)[0]):
            raise AnalysisError(f"the noise swamps the number of patients at risk: {_REMEDY}")
        if events < max(2 * deviation * (BINS * len(groups)) ** 0.5, 0.5):
            raise AnalysisError(
                f"there are no events ({self.follow_up.event}) up to the horizon, or too few to "
                f"tell from the noise: check positive, {_REMEDY}"
            )
        warnings = []
        terms: list[Term] = []
        if lost := [repr(group) for at, group in enumerate(groups) if at not in clear]:
            warnings.append(
                f"The curves and the test leave out {', '.join(lost)}: there are no patients, or "
                "too few to tell from the noise."
            )
        if self._terms:
            terms, warning = yield from self._hazard_ratios(Clock.of(histogram), patients, events)
            warnings += warning
        return Outcome(
            {groups[at]: histogram.curve(at) for at in clear},
            histogram.log_rank_p(clear) if len(clear) > 1 else None,
            terms,
            patients,
            events,
            times.values[_INCOMPLETE],
            negative,
            next((r.values[0] for r in repeats if r.values[0] > 3 * r.deviation), 0.0),
            deviation,
            warnings,
        )

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or refuse it."""
        if ask.step == 0:
            require_ask(ask.part in self._first and not len(ask.parameters))
            return self._first[ask.part]
        require_ask(bool(self._terms))
        clock, rest = Clock.unpack(ask.parameters)
        return self._fit(clock).shape(replace(ask, parameters=rest))

    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Give each patient's part, in the row of their spell."""
        if ask.step > 0:
            clock, rest = Clock.unpack(ask.parameters)
            cases = self._cases(clock, table)
            return self._fit(clock).contribute(replace(ask, parameters=rest), table, cases)
        spells = self.follow_up.spells(table)
        places, amounts = np.full((len(table), 2), -1), np.ones((len(table), 2))
        if ask.part == REPEATED:
            places[spells.repeated, 0] = 0
            return Bins(places)
        places[spells.rows], amounts[spells.rows] = cells_of(spells, self.follow_up.horizon)
        places[spells.incomplete, 0] = self._first[TIMES].length + _INCOMPLETE
        places[spells.negative, 0] = self._first[TIMES].length + _NEGATIVE
        return Bins(places, amounts)

    def _cases(self, clock: Clock, table: Table) -> Cases:
        """Every step has the same clock, so the cases are made once."""
        key = clock.pack(np.zeros(0)).tobytes()
        if table not in self._kept or self._kept[table][0] != key:
            spells, design = self.follow_up.spells(table), self.follow_up.design
            terms = (spells.terms - design.centres) / design.spreads
            self._kept[table] = key, clock.cases(spells, terms, self.follow_up.horizon)
        return self._kept[table][1]

    def _fit(self, clock: Clock) -> NoisedFit:
        return NoisedFit(Hazards(), len(clock.cuts) + len(self._terms), 1, self._fit_share)

    def _hazard_ratios(
        self, clock: Clock, patients: float, events: float
    ) -> Coordination[tuple[list[Term], list[str]]]:
        """The curves are paid for, so a fit that fails costs only its own figures."""
        baselines, start = len(clock.cuts), np.zeros(len(clock.cuts) + len(self._terms))
        information = min(events / patients, 1 - np.exp(-1))
        fitting = self._fit(clock).coordinate(patients, start, information)
        try:
            asks = next(fitting)
            while True:
                sums = yield [replace(ask, parameters=clock.pack(ask.parameters)) for ask in asks]
                asks = fitting.send(sums)
        except StopIteration as done:
            slopes = np.eye(len(start))[baselines:] / self.follow_up.design.spreads[:, None]
            estimate = done.value.in_units(slopes)
        if not estimate.has_settled:
            return list(map(Term.withheld, self._terms)), [
                "There are no hazard ratios: the fit did not converge, as with too few patients "
                "for this ε, separation, or a schema whose centres and spreads are far off."
            ]
        errors = np.sqrt(np.diag(estimate.covariance))
        figures = zip(self._terms, estimate.coefficients, errors, estimate.is_swamped, strict=True)
        terms = [Term.withheld(n) if lost else Term.wald(n, v, se) for n, v, se, lost in figures]
        names = ", ".join(repr(term.term) for term in terms if term.is_withheld)
        return terms, [f"There is no hazard ratio for {names}: {SWAMPED}"] * bool(names)

"""Multiple imputation by chained equations: the sums fit the models, and each site draws.

Each column of the model's matrix that has gaps has a model on the other terms and the outcome. It
is linear for a number. For a level it is logistic against the reference level, and those together
are a multinomial model (Begg and Gray, 1984). One sum takes a step of Newton's method for all the
models of all the imputations.

A site remembers nothing: its draws follow from its rows and from the ask.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.disclosure import require_patients
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.analyses.regression.model import Fit, Model, Spread
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Contrasts, Floats, Indices, Sample, Term
from flower_secure.models.families import FAMILIES, Family
from flower_secure.models.mixed import own_modes
from flower_secure.models.newton import symmetric, upper
from flower_secure.sums.bounded.rows import Total, symmetric_length
from flower_secure.tables.table import Table

RELEASES = (
    "how many values of each covariate are missing, and the same totals for a model of each such "
    "covariate, on rows whose gaps the site fills with random draws"
)
# The sums that fit the models, and how often a site goes through a row's gaps for each.
_CYCLES, _SWEEPS = 10, 8
# A level's log odds ratios get a prior deviation of 2, so that a rare level has a model too.
_PENALTY, _LONGEST_STEP = 0.25, 2.0
_LARGEST, _MOST_BETWEEN, _TOTALS = 1e30, 100.0, 4
_DRAWN = ("drawn", "noise", "between")


class Imputation:
    """The first stage of an analysis with `missing = "impute"`."""

    def __init__(self, model: Model) -> None:
        self.model, self.count = model, model.options.imputations or 20
        self._width = width = len(model.design) + 1 + (model.exposure is not None)
        self._drawn: WeakKeyDictionary[Table, dict[int, tuple[bytes, Floats]]] = WeakKeyDictionary()

        def parameters(*stack: int) -> dict[str, Parameter]:
            return {
                "number": Parameter(0, _CYCLES + self.count, is_whole=True),
                "means": Parameter(-_LARGEST, _LARGEST, (width,)),
                "deviations": Parameter(1 / _LARGEST, _LARGEST, (width,)),
                "models": Parameter(0, len(model.design) - 1, is_whole=True),
                "places": Parameter(1, len(model.design) - 1, ("models",), is_whole=True),
                "drawn": Parameter(-1e6, 1e6, (*stack, "models", width)),
                "noise": Parameter(0, 1e3, (*stack, "models")),
                "between": Parameter(0, _MOST_BETWEEN, (*stack, "models")),
            }

        self.parameters: Mapping[str, Parameter] = parameters()
        self.last_step, each = _CYCLES, _TOTALS + width + symmetric_length(width)
        self.values = self.count * each * len(model.design)
        self._gaps = Query("gaps", [0], self._sum_gaps, 5 * width, is_wide=True)
        self._cycle = Query(
            "imputation",
            range(1, _CYCLES + 1),
            self._sum_models,
            lambda models, **_: self.count * models * each,
            parameters=parameters(self.count)
            | {"fitted": Parameter(-1e6, 1e6, (self.count, "models", width))},
            is_wide=True,
        )
        self.queries = [self._gaps, self._cycle]

    def coordinate(self) -> Coordination[list[dict[str, Any]]]:
        """Fit the models, and give each imputation's `parameters`. With no gaps there is one."""
        (total,) = yield [self._gaps.ask()]
        gaps, known, patients, sums, squares = _summed(total.values).reshape(5, -1)
        places, sources = np.flatnonzero(gaps > 0.5), self.model.design.sources
        for place in places.tolist():
            what, least = f"a value of {self.model.design.names[place]!r}", self._least
            require_patients(round(patients[place]), least, what, "leave the covariate out")
        means = sums / known.clip(1)
        variances = squares / known.clip(1) - means**2
        is_plain = np.append(
            [isinstance(each, Contrasts) for each in sources], [False] * (len(means) - len(sources))
        )
        is_plain = is_plain.astype(bool) | (variances <= 1e-14 * means**2)
        given: dict[str, Any] = {"models": len(places), "places": places}
        given["means"] = np.where(is_plain, 0, means)
        given["deviations"] = np.sqrt(np.where(is_plain, 1, variances))
        shape, generator = (self.count, len(places)), np.random.default_rng(0)
        fitted, drawn = np.zeros((2, *shape, self._width))
        noise, between = np.ones(shape), np.zeros(shape)
        given |= {"drawn": drawn, "noise": noise, "between": between}
        for cycle in range(_CYCLES if len(places) else 0):
            (total,) = yield [self._cycle.ask(1 + cycle, number=cycle, fitted=fitted, **given)]
            totals = _summed(total.values).reshape(*shape, -1)
            for at, place in enumerate(places.tolist()):
                fitted[:, at], drawn[:, at], noise[:, at], between[:, at] = self._step(
                    place, fitted[:, at], between[:, at], totals[:, at], known[place], generator
                )
        return [
            given | {"number": _CYCLES + at} | {name: given[name][at] for name in _DRAWN}
            for at in range(self.count if len(places) else 1)
        ]

    def apply(self, table: Table, sample: Sample, **given: Any) -> Sample:
        """Fill a sample's gaps as one imputation does."""
        kept, design = self._drawn.setdefault(table, {}), self.model.design
        own = {name: given[name] for name in self.parameters}
        key = b"".join(np.asarray(each, float).tobytes() for each in own.values())
        gaps = np.isnan(sample.matrix)
        if kept.get(given["number"], (None,))[0] != key:
            stack = own | {name: own[name][None] for name in _DRAWN}
            filled = self._complete(sample, **stack)[0].T * own["deviations"] + own["means"]
            filled = (filled[:, : len(design)] - design.centres) / design.spreads
            kept[given["number"]] = key, filled[gaps]
        matrix = sample.matrix.copy()
        matrix[gaps] = kept[given["number"]][1]
        return replace(sample, matrix=matrix)

    def pooled(self, fits: Sequence[Fit], given: Mapping[str, Any]) -> Fit:
        """Pool the imputations' fits by Rubin's rules."""
        first, terms = fits[0], self.model.covariates.terms
        filled = [self.model.design.sources[place] for place in given["places"]]
        names = [name for name, term in terms.items() if term in filled]
        first = replace(first, imputed={"imputations": len(fits) * bool(names), "columns": names})
        if not names:
            return replace(first, method=f"{first.method} No value had to be imputed.")
        found = [fit.coefficients for fit in fits]
        values, covariance, freedom = _rubin(
            [each.values for each in found], [each.covariance for each in found], found[0].freedom
        )
        spread = first.spread
        if spread is not None:
            spreads = [fit.spread for fit in fits if fit.spread]
            mean, variance, own = _rubin(
                [[s.angle] for s in spreads], [[[s.variance]] for s in spreads], spread.freedom
            )
            spread = Spread(mean.item(), variance.item(), min(own, spread.freedom), spread.unit)
        sites = ", with a random intercept for each site" * self.model.options.compares_sites
        method = (
            f"{first.method} Missing values of {', '.join(names)} were imputed {len(fits)} times "
            f"by chained equations: linear and logistic models on the other terms and the outcome"
            f"{sites}, in {_CYCLES} cycles. The fits were pooled by Rubin's rules."
        )
        coefficients = replace(found[0], values=values, covariance=covariance, freedom=freedom)
        return replace(
            first, coefficients=coefficients, method=method, likelihood=None, spread=spread
        )

    @property
    def _least(self) -> int:
        return max(self.model.options.min_cell, 3 * self._width)

    def _columns(self, sample: Sample) -> Floats:
        """Give the terms in their own units, the outcome and any offset, each as a row."""
        design, is_count = self.model.design, self.model.family.is_count
        terms = (sample.matrix * design.spreads + design.centres).T
        is_level = [isinstance(each, Contrasts) for each in design.sources]
        terms[is_level] = np.rint(terms[is_level])
        outcome = np.log1p(sample.outcome) if is_count else sample.outcome
        return np.vstack([terms, outcome, sample.offsets])[: self._width]

    def _model_of(self, place: int) -> tuple[Family, list[int]]:
        """Give a column's family, and all its term's columns."""
        term = self.model.design.sources[place]
        family = FAMILIES["logistic" if isinstance(term, Contrasts) else "linear"]
        return family, self.model.design.places(term)

    def _known(self, columns: Floats, place: int) -> Indices:
        """List the rows that a column's model is fitted to. NaN equals nothing."""
        return np.flatnonzero(columns[self._model_of(place)[1]].sum(axis=0) == columns[place])

    def _complete(
        self,
        sample: Sample,
        number: int,
        means: Floats,
        deviations: Floats,
        places: Indices,
        drawn: Floats,
        noise: Floats,
        between: Floats,
        **others: Any,
    ) -> Floats:
        """Give the standardised `_columns` for each of a stack of imputations, without gaps."""
        columns = self._columns(sample)
        seed = int.from_bytes(hashlib.sha256(np.nan_to_num(columns).tobytes()).digest())
        generator = np.random.default_rng([number, seed])
        columns = (columns - means[:, None]) / deviations[:, None]
        gaps, whole = np.isnan(columns), np.tile(np.nan_to_num(columns), (len(drawn), 1, 1))
        rows, intercepts = np.flatnonzero(gaps.any(axis=0)), np.zeros_like(noise)
        part = whole.take(rows, axis=2)
        terms: dict[Term, list[int]] = {}
        places = places.astype(int)
        for at in np.flatnonzero(gaps[places].any(axis=1)).tolist():
            terms.setdefault(self.model.design.sources[places[at]], []).append(at)
        for sweep in range(_SWEEPS):
            # By now the gaps hold likely values, and the later sweeps follow this draw.
            if sweep == 2 and between.any():
                whole[:, :, rows] = part
                for at in chain(*terms.values()):
                    family, known = self._model_of(places[at])[0], self._known(columns, places[at])
                    predicted = (drawn[:, at, None] @ whole)[:, 0, known]
                    outcome, ratio = columns[places[at], known], between[:, at]
                    mode, _, weights = _own_fit(family, outcome, predicted, ratio)
                    error = noise[:, at] * (ratio / (1 + ratio * weights.sum(axis=1))) ** 0.5
                    intercepts[:, at] = generator.normal(mode, error)
            for term, own in terms.items():
                lacking = np.flatnonzero(gaps[places[own[0]], rows])
                values = (drawn[:, own] @ part)[:, :, lacking] + intercepts[:, own, None]
                if isinstance(term, Contrasts):
                    # The reference level's odds are 1, and come last.
                    odds = np.exp(values.clip(-50, 50)).cumsum(axis=1)
                    lots = generator.random(odds[:, -1:].shape) * (odds[:, -1:] + 1)
                    values = np.diff(lots < odds, axis=1, prepend=0)
                else:
                    values += noise[:, own, None] * generator.standard_normal(values.shape)
                part[:, places[own, None], lacking] = values
        whole[:, :, rows] = part
        return whole

    def _sum_gaps(self, table: Table) -> Total:
        sample = self.model.with_gaps(table)
        known = ~np.isnan(columns := self._columns(sample))
        counts = [(~known).sum(axis=1), known.sum(axis=1), [*map(sample.count_patients, known)]]
        return wide_total(np.ravel([*counts, np.nansum(columns, 1), np.nansum(columns**2, 1)]))

    def _sum_models(self, table: Table, fitted: Floats, **given: Any) -> Total:
        """Sum each model's score and information, with the site's own intercept integrated out."""
        sample, totals = self.model.with_gaps(table), [np.zeros((self.count, 0))]
        whole, columns = self._complete(sample, **given), self._columns(sample)
        for at, place in enumerate(given["places"].astype(int)):
            family, between = self._model_of(place)[0], given["between"][:, at]
            terms = whole.take(self._known(columns, place), axis=2)
            predicted = (fitted[:, at, None] @ terms)[:, 0]
            mode, residuals, weights = _own_fit(family, terms[0, place], predicted, between)
            weighed = terms * weights[:, None] if family.is_binary else terms
            information, score = (
                weighed @ terms.swapaxes(1, 2),
                (terms @ residuals[..., None])[..., 0],
            )
            edge, weight, pull = information[:, 0], weights.sum(axis=1), residuals.sum(axis=1)
            shrink = 1 / (1 + between * weight)
            information -= (between * shrink)[:, None, None] * edge[:, None] * edge[:, :, None]
            squares = (residuals**2).sum(axis=1) + mode * pull
            totals += [squares, pull**2, weight * shrink**2, (weight * shrink) ** 2]
            totals += [score, upper(information)]
        return wide_total(np.column_stack(totals).ravel())

    def _step(
        self,
        place: int,
        fitted: Floats,
        between: Floats,
        totals: Floats,
        rows: float,
        generator: np.random.Generator,
    ) -> tuple[Floats, Floats, Floats, Floats]:
        """Move one column's models, and draw from what is uncertain about them."""
        (family, own), width = self._model_of(place), self._width
        (squares, pulls, expected, weights), rest = totals[:, :_TOTALS].T, totals[:, _TOTALS:]
        kept = np.delete(np.arange(width), own)
        penalties = np.where(kept > 0, _PENALTY if family.is_binary else 1e-6, 1e-6)
        score = rest[:, kept] - penalties * fitted[:, kept]
        information = symmetric(rest[:, width:], width)[:, kept][:, :, kept] + np.diag(penalties)
        values, axes = np.linalg.eigh(information)
        root = axes / np.sqrt(values.clip(1e-6))[:, None]
        move = np.einsum("mik,mjk,mj->mi", root, root, score)
        noise = np.ones(self.count)
        if family.is_binary:
            move /= np.maximum(1, np.abs(move).max(axis=1, keepdims=True) / _LONGEST_STEP)
        else:
            left = (squares - (move * score).sum(axis=1)).clip(1e-12)
            noise = np.sqrt(left / generator.chisquare(round(rows) - len(kept), self.count))
        fitted, drawn = fitted.copy(), np.zeros_like(fitted)
        fitted[:, kept] += move
        errors = np.einsum("mik,mk->mi", root, generator.standard_normal(move.shape))
        drawn[:, kept] = fitted[:, kept] + noise[:, None] * errors
        if self.model.options.compares_sites:
            # Fisher's scoring, for the variance of the sites' intercepts over that of the noise.
            between = ((pulls / noise**2 - expected) / weights.clip(1e-12)).clip(0, _MOST_BETWEEN)
        return fitted, drawn, noise, between


def _own_fit(
    family: Family, outcome: Floats, predicted: Floats, between: Floats
) -> tuple[Floats, Floats, Floats]:
    """Give a site's likeliest intercepts, and each row's residual and information with them."""
    modes = own_modes(family, outcome, predicted, between, 10) if between.any() else 0 * between
    _, residuals, weights = family.derivatives(outcome, predicted + modes[:, None])
    return modes, residuals, weights


def _summed(values: Floats) -> Floats:
    if np.isnan(values).any():
        raise AnalysisError("a value is too far outside its range to be summed: correct it")
    return values


def _rubin(values: Any, covariances: Any, freedom: float | None) -> tuple[Floats, Floats, float]:
    """Give the mean, its covariance, and the least of Barnard and Rubin's degrees of freedom."""
    count = len(values)
    between = (1 + 1 / count) * np.atleast_2d(np.cov(np.transpose(values)))
    covariance = np.mean(covariances, axis=0) + between
    share = max((np.diag(between) / np.diag(covariance)).max(), 1e-6)
    inverse = share**2 / (count - 1)
    if freedom is not None:
        inverse += (freedom + 3) / ((freedom + 1) * freedom * (1 - share))
    return np.mean(values, axis=0), covariance, float(1 / inverse)

"""Propensity weights: a logistic model of who is treated, by which each site weighs its rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from scipy.special import expit

from flower_secure.analyses.analysis import Coordination, StudyOptions
from flower_secure.analyses.covariates import included_codes
from flower_secure.analyses.disclosure import is_small
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.analyses.regression.exact import ExactMethod
from flower_secure.analyses.regression.model import Fit, Model, RegressionOptions, Use, Weights
from flower_secure.analyses.regression.noised import NoisedMethod
from flower_secure.errors import AnalysisError, SettingError
from flower_secure.models.design import Floats, Indices, Sample
from flower_secure.models.newton import symmetric, upper
from flower_secure.models.noised import row_products
from flower_secure.report.findings import Forest, Listing
from flower_secure.sums.bounded.rows import Total, symmetric_length
from flower_secure.tables.table import Table

SHARE = 0.4
"""The propensity model's share of an analysis's budget."""
RELEASES = "the same for a model of who is treated, and totals weighed by it"
_LARGEST = 1e30
_FOR_WHOM = {
    "ATE": "all patients (inverse-probability weights)",
    "ATT": "the treated (odds weights)",
    "overlap": "those who could have had either treatment (overlap weights)",
}
Cases = TypeVar("Cases", bound=Sample)
Influences = Callable[..., tuple[Floats, Indices]]
"""From a table and an ask's parameters: how far each weighted case moves each estimate, in rough
standard errors, and each case's row."""


@dataclass(frozen=True)
class Propensity:
    """The fitted model. `given` has the weighting's `parameters`. The rest is for the report."""

    fit: Fit
    given: Mapping[str, Any]
    method: str
    data: Mapping[str, Any]
    listings: Sequence[Listing] = ()
    charts: Sequence[Forest] = ()


class Weighting:
    """The first stage of a weighted analysis, on those of its `rows` that have the covariates.

    The treated have the treatment's second level, unless `reference` names that one.
    """

    def __init__(
        self,
        weights: Weights,
        options: StudyOptions,
        reference: Mapping[str, str],
        use: Use,
        is_exact: bool,
        rows: Callable[[Table], Indices],
    ) -> None:
        self.weights, self.treatment = weights, use("treatment", weights.treatment, "category")
        column = self.treatment
        levels = [column.levels[code] for code in included_codes(column, options.include)]
        if len(levels) != 2:
            raise SettingError("treatment", column.name, "a category with two values in the study")
        named = [v for name, v in reference.items() if use("reference", name, "any") == column]
        self._treated = levels[column.key(levels[1]) not in map(column.key, named)]
        keys: dict[str, Any] = {
            "outcome": column.name,
            "positive": [self._treated],
            "include": options.include,
        }
        keys |= {"covariates": weights.covariates, "min-cell": options.min_cell}
        self.model = Model(RegressionOptions.model_validate(keys), use, is_exact)
        self.model.name, self.model.among = "propensity: ", rows
        self._method = ExactMethod(self.model) if is_exact else NoisedMethod(self.model, SHARE)
        size = len(self.model.design)
        self.parameters: Mapping[str, Parameter] = {
            "propensity": Parameter(-_LARGEST, _LARGEST, (size,))
        }
        self.last_step, self.queries = self._method.last_step + is_exact, [*self._method.queries]
        if is_exact:
            units = {**self.parameters, "scales": Parameter(1 / _LARGEST, _LARGEST, (size,))}
            self._moments = Query(
                "balance", [self.last_step], self._sum_moments, 8 * size, 1, units, is_wide=True
            )
            self.queries.append(self._moments)

    def coordinate(self) -> Coordination[Propensity]:
        """Fit the model. An exact study also finds how well the weights balance its terms."""
        try:
            fit = yield from self._method.coordinate()
        except AnalysisError as error:
            raise AnalysisError(f"in the model of who is treated, {error}") from None
        if np.isnan(fit.coefficients.values).any():
            raise AnalysisError(
                "the noise swamps a term of the model of who is treated: give the weights fewer "
                "covariates, or this analysis more of the budget"
            )
        given: dict[str, Any] = {
            "propensity": np.linalg.solve(self._to_own_units, fit.coefficients.values)
        }
        method = (
            f"Patients were weighed by a logistic model of “{self.model.event}” on "
            f"{self.model.covariates}, for the effect in {_FOR_WHOM[self.weights.estimand]}. The "
            "errors are robust (sandwich) errors that allow for the fitting of that model."
        )
        if not self.model.is_exact:
            return Propensity(fit, given, method, {"estimand": self.weights.estimand})
        (total,) = yield [self._moments.ask(scales=1 / self._errors(fit), **given)]
        return Propensity(fit, given, method, *self._balance(total.values, fit))

    def apply(self, table: Table, sample: Cases, **given: Any) -> Cases:
        """Weigh a sample's cases, and drop those that have no weight."""
        cases, weights, _ = self._weights(table, given["propensity"])
        of_rows = np.full(len(table), np.nan)
        of_rows[cases.rows] = weights
        sample = replace(sample, weights=sample.weights * of_rows[sample.rows])
        return sample.take(~np.isnan(sample.weights))

    def sandwich(
        self, name: str, step: int, size: int, influences: Influences, own: Mapping[str, Parameter]
    ) -> Query:
        """Declare the exact sum that `covariance` reads, for a weighted fit of `size` estimates."""
        terms = len(self.model.design)

        def total(table: Table, errors: Floats, **given: Any) -> Total:
            cases, _, slopes = self._weights(table, given["propensity"])
            moves, rows = influences(table, **given)
            parts = np.zeros((len(cases), size))
            np.add.at(parts, np.searchsorted(cases.rows, rows), moves)
            scaled = replace(cases, matrix=cases.matrix * errors)
            scores, _ = self.model.family.scores(scaled, given["propensity"] / errors)
            both, _ = cases.add_by_patient(np.hstack([parts, scores]))
            return wide_total(np.append(upper(both.T @ both), (parts.T * slopes) @ scaled.matrix))

        parameters = {**self.parameters, "errors": Parameter(1 / _LARGEST, _LARGEST, (terms,))}
        length = symmetric_length(size + terms) + size * terms
        return Query(name, [step], total, length, 1, {**parameters, **own}, is_wide=True)

    def covariance(
        self, query: Query, propensity: Propensity, size: int, **own: Any
    ) -> Coordination[Floats]:
        """Give the covariance of a `sandwich`'s influences, with both models' equations stacked."""
        errors, back = self._errors(propensity.fit), np.linalg.inv(self._to_own_units)
        (total,) = yield [query.ask(errors=errors, **propensity.given, **own)]
        if np.isnan(total.values).any():
            raise AnalysisError("a weight is too large to be summed: use overlap weights")
        products, slopes = np.split(total.values, [-size * len(errors)])
        inverse = back @ propensity.fit.inverse @ back.T / np.outer(errors, errors)
        whole = np.hstack([np.eye(size), slopes.reshape(size, -1) @ inverse])
        return np.asarray(whole @ symmetric(products, whole.shape[1]) @ whole.T)

    @staticmethod
    def widening(propensity: Propensity, noise_ratio: float) -> float:
        """Under DP, give the factor on a covariance that took the weights as known.

        That already allows for as much imbalance as chance gives, and noise in the weights may
        give more.
        """
        return 1 + max(propensity.fit.noise_ratio - 1, 0) / (1 + noise_ratio)

    @property
    def _to_own_units(self) -> Floats:
        return self.model.design.to_own_units()

    def _errors(self, fit: Fit) -> Floats:
        back = np.linalg.inv(self._to_own_units)
        return np.asarray(np.sqrt(np.diag(back @ fit.inverse @ back.T)))

    def _weights(self, table: Table, propensity: Floats) -> tuple[Sample, Floats, Floats]:
        """Give the model's cases, their weights, and how the weights' logs rise with log odds."""
        cases = self.model.sample(table)
        multiply = np.matmul if self.model.is_exact else row_products
        odds = multiply(cases.matrix, propensity[:, None])[:, 0].clip(-50, 50)
        treated, chances = cases.outcome, expit(odds)
        others = expit(np.where(treated, -odds, odds))
        weights, slopes = {
            "ATE": (1 / expit(np.where(treated, odds, -odds)), chances - treated),
            "ATT": (np.where(treated, 1, np.exp(odds)), 1 - treated),
            "overlap": (others, 1 - treated - chances),
        }[self.weights.estimand]
        return cases, weights, slopes

    def _sum_moments(self, table: Table, propensity: Floats, scales: Floats) -> Total:
        """For each arm, without and with the weights, sum the terms and their squares.

        The intercept's place has the sums of the weights and of their squares.
        """
        cases, weights, _ = self._weights(table, propensity)
        terms, sums = cases.matrix / scales, []
        terms[:, 0] = 1
        for arm in (1 - cases.outcome, cases.outcome):
            for each in (arm, arm * weights):
                sums += [each @ terms, np.append(each @ each, each @ terms[:, 1:] ** 2)]
        return wide_total(np.ravel(sums))

    def _with_few_in_an_arm(self, fit: Fit) -> set[str]:
        """Name the terms of each category, or product, that has a level with few in one arm."""
        model, few = self.model, set()
        for group, counts in zip(model.groups, fit.levels, strict=True):
            if any(is_small(count, model.options.min_cell) for count in counts):
                few.add(frozenset(column for column, _ in group))
        covariates = model.covariates
        return {name for name in covariates.factors if covariates.columns_of(name) in few}

    def _balance(
        self, total: Floats, fit: Fit
    ) -> tuple[dict[str, Any], list[Listing], list[Forest]]:
        sums, squares = np.moveaxis(total.reshape(2, 2, 2, -1), 2, 0)
        effective, least = sums[:, 1, 0] ** 2 / squares[:, 1, 0], self.model.options.min_cell
        if not effective.min() >= least:
            raise AnalysisError(
                f"a few patients have nearly all the weight, so that an arm counts for fewer than "
                f'{least}: use estimand = "overlap", or leave out those who are never treated'
            )
        means, squares = (each[..., 1:] / sums[..., :1] for each in (sums, squares))
        spreads = np.sqrt((squares[:, 0] - means[:, 0] ** 2).mean(axis=0))
        before, after = (np.round((means[1] - means[0]) / spreads, 2) + 0.0).tolist()
        names, hidden = self.model.covariates.design.names, self._with_few_in_an_arm(fit)
        before = [None if name in hidden else b for name, b in zip(names, before, strict=True)]
        rows = [*zip(names, before, after, strict=True)]
        # Weights from categories alone are ratios of the cells' counts.
        has_sizes = not (hidden and self.model.has_only_categories)
        sizes = [float(f"{each:.2g}") if has_sizes else None for each in effective]
        data = {
            "estimand": self.weights.estimand,
            "effective_sizes": dict(zip(("others", "treated"), sizes, strict=True)),
            "balance": {name: {"before": b, "after": a} for name, b, a in rows},
        }
        title, axis = "Balance of the covariates", "Standardised difference"
        note = (
            f"{axis}s are for “{self.treatment.name} is {self._treated}” against the others. "
            "Under 0.1 is the usual aim."
        )
        if has_sizes:
            note += f" Weighted, the arms count for about {sizes[1]:,.0f} and {sizes[0]:,.0f} "
            note += "patients."
        note += f" A dash hides a level with fewer than {least} patients in an arm." * bool(hidden)
        texts = [(name, "–" if b is None else f"{b:.2f}", f"{a:.2f}") for name, b, a in rows]
        points = [(name, after, after, after) for name, _, after in rows]
        axis += ", before (○) and after (■) weighting"
        listing = Listing("balance", title, ("Term", "Before", "Weighted"), texts, note)
        rings = [np.nan if each is None else each for each in before]
        return data, [listing], [Forest(title, axis, points, False, rings)]

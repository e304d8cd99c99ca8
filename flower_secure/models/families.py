"""The families of regression. A new one is a subclass of `Family`, listed in `FAMILIES`.

Throughout, y is the outcome, μ its mean and η the linear predictor, with any offset in it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import digamma, expit, gammaln, log_expit, logit, polygamma

from flower_secure.models.design import Floats, Marks, Sample
from flower_secure.models.newton import (
    Derivatives,
    LeastSquares,
    MaximumLikelihood,
    Unhurried,
    upper,
)

_FEW_EVENTS_A_TERM, _OVERDISPERSED = 10, 1.5


class Family(ABC):
    """A generalised linear model: its link, variance and likelihood, and what follows from them.

    Attributes
    ----------
    title, measure
        What a paper calls the model, and what its coefficients are printed as.
    is_ratio
        Whether that is their exponential. Such a model needs patients with y > 0. In any other, y
        is standardised.
    is_binary, is_count
        Whether y is always an event or its absence, and whether it may have an exposure.
    has_dispersion
        Whether exact errors are scaled by Pearson's statistic, and tested by Student's t.
    is_robust
        Whether exact errors are robust ones by default.
    invalid
        What a value is that `is_valid` refuses, as in "'visits' is negative".
    further
        The names of its own parameters, which stand between the intercept and the terms.
    is_ordered, is_exact_only
        Whether y is the place of a category's level, and whether there is no fit under DP.
    """

    title: str
    measure: str
    is_ratio, is_binary, is_count, has_dispersion = True, False, False, False
    is_ordered, is_exact_only, is_robust, invalid = False, False, False, ""
    further: Sequence[str] = ()
    solver: type[MaximumLikelihood] = MaximumLikelihood

    @abstractmethod
    def link(self, mean: float) -> float:
        """Give η for this μ."""

    @abstractmethod
    def information(self, mean: float) -> float:
        """Give a case's information at this μ. With the canonical link it is the variance of y."""

    @abstractmethod
    def derivatives(self, outcome: Floats, predicted: Floats) -> tuple[Floats, Floats, Floats]:
        """Give each case's log-likelihood ℓ, its residual ∂ℓ/∂η, and its information −∂²ℓ/∂η²."""

    def for_levels(self, levels: Sequence[str]) -> "Family":
        """Give the family for an outcome with these levels."""
        return self

    def summary(self, outcome: Floats) -> Floats:
        """Give for each case what `start` needs the means of. By default it is y²."""
        return outcome[:, None] ** 2

    def start(self, mean: float, summary: Floats) -> Floats:
        """Give the intercept and the `further` parameters of a model with no effects."""
        return np.array([self.link(mean)])

    def cases(self, sample: Sample) -> Sample:
        """Give the cases that `derivatives` is about, with columns for the `further` parameters."""
        return sample

    def likelihood(self, sample: Sample, coefficients: Floats, **how: bool) -> Derivatives:
        """As `log_likelihood`."""
        return log_likelihood(self, self.cases(sample), coefficients, **how)

    def scores(self, sample: Sample, coefficients: Floats) -> tuple[Floats, Sample]:
        """Give each case's weighted score, and the cases."""
        cases = self.cases(sample)
        residuals = self.derivatives(cases.outcome, cases.matrix @ coefficients + cases.offsets)[1]
        return cases.matrix * (cases.weights * residuals)[:, None], cases

    def is_valid(self, outcome: Floats) -> Marks | bool:
        """Mark the values that y may have."""
        return True

    def warnings(self, rarer: int, terms: int, dispersion: float) -> list[str]:
        """Say what is amiss with an exact fit. `rarer` patients have the rarer outcome."""
        return []

    def own_intercept(self, sample: Sample, predicted: Floats) -> float:
        """Give what these cases would best add to η, which may be infinite."""
        level = self.link(float(np.average(sample.outcome, weights=sample.weights)))
        if math.isinf(level):
            return level
        low, high = level - predicted.max(), level - predicted.min()
        intercept = level - predicted.mean()
        # Newton's method, which bisects where it would leave the bracket.
        for _ in range(200):
            _, *parts = self.derivatives(sample.outcome, predicted + intercept)
            score, information = (sample.weights @ part for part in parts)
            if abs(score) <= 1e-8 * information:
                return float(intercept + (score and score / information))
            low, high = (intercept, high) if score > 0 else (low, intercept)
            target = intercept + score / information
            intercept = target if low < target < high else (low + high) / 2
        return float(intercept)

    def to_unit(self, outcome: Floats, highest: float) -> Floats:
        """Under DP, bring y to about ±1 for a first mean. Logarithms suit a wide range."""
        return np.log1p(outcome[:, None]) / math.log1p(max(highest, 1))

    def from_unit(self, mean: float, noise: float, highest: float) -> float:
        """Give a μ to start from, for a noised mean of `to_unit`."""
        return math.expm1(max(mean, noise) * math.log1p(max(highest, 1)))


class Logistic(Family):
    """η = log(μ / (1 − μ)) and ℓ = yη − log(1 + exp η), where y is 0 or 1."""

    title, measure, is_binary = "logistic", "Odds ratio", True

    def link(self, mean: float) -> float:
        return float(logit(mean))

    def information(self, mean: float) -> float:
        return mean * (1 - mean)

    def derivatives(self, outcome: Floats, predicted: Floats) -> tuple[Floats, Floats, Floats]:
        # Going by the lesser of μ and 1 − μ loses no digits where the other is nearly 1.
        signs = 2 * outcome - 1
        margins = signs * predicted
        odds = np.exp(-np.abs(margins))
        lesser = odds / (1 + odds)
        residuals = signs * np.where(margins > 0, lesser, 1 - lesser)
        return np.minimum(margins, 0) - np.log1p(odds), residuals, lesser * (1 - lesser)

    def warnings(self, rarer: int, terms: int, dispersion: float) -> list[str]:
        return [
            f"The rarer outcome has fewer than {_FEW_EVENTS_A_TERM} patients for each term, so "
            "the odds ratios may be too far from 1."
        ] * (rarer < _FEW_EVENTS_A_TERM * terms)


class Linear(Family):
    """η = μ and ℓ = −(y − η)² / 2."""

    title, measure, is_ratio, has_dispersion = "linear", "Difference", False, True
    solver = LeastSquares
    # How far the first mean under DP follows y.
    _SPREADS = 4.0

    def link(self, mean: float) -> float:
        return mean

    def information(self, mean: float) -> float:
        return 1.0

    def derivatives(self, outcome: Floats, predicted: Floats) -> tuple[Floats, Floats, Floats]:
        residuals = outcome - predicted
        return -(residuals**2) / 2, residuals, np.ones_like(residuals)

    def own_intercept(self, sample: Sample, predicted: Floats) -> float:
        return float(np.average(sample.outcome - predicted, weights=sample.weights))

    def to_unit(self, outcome: Floats, highest: float) -> Floats:
        return outcome[:, None] / self._SPREADS

    def from_unit(self, mean: float, noise: float, highest: float) -> float:
        return mean * self._SPREADS


class Poisson(Family):
    """η = log μ and ℓ = yη − exp η − log y!."""

    title, measure, is_count, invalid = "Poisson", "Rate ratio", True, "negative"
    # Real counts vary more than the model says.
    is_robust = True

    def link(self, mean: float) -> float:
        return math.log(mean) if mean else -math.inf

    def information(self, mean: float) -> float:
        return mean

    def derivatives(self, outcome: Floats, predicted: Floats) -> tuple[Floats, Floats, Floats]:
        means = np.exp(predicted)
        return outcome * predicted - means - gammaln(outcome + 1), outcome - means, means

    def is_valid(self, outcome: Floats) -> Marks | bool:
        return outcome >= 0

    def warnings(self, rarer: int, terms: int, dispersion: float) -> list[str]:
        return [
            f"The counts vary {dispersion:.1f} times as much as Poisson counts do, so the "
            "intervals are too narrow: leave out robust = false."
        ] * (dispersion > _OVERDISPERSED)

    def own_intercept(self, sample: Sample, predicted: Floats) -> float:
        top, weights = float(predicted.max()), sample.weights
        return (
            self.link(float(weights @ sample.outcome / (weights @ np.exp(predicted - top)))) - top
        )


class Ordinal(Family):
    """Proportional odds: the log odds of level k or above are η less the gaps below k.

    With F the logistic function, F(a) − F(b) = F(a) × (1 − F(b)) × (1 − exp(b − a)). So a row is up
    to three cases, whose y says which factor each is: 1, 0, or 2 with the gap a − b for its η.
    """

    title, measure, is_ordered = "proportional-odds", "Odds ratio", True

    def __init__(self, levels: Sequence[str] = ()) -> None:
        self.further = [f"(gap at {level})" for level in levels[1:-1]]

    def for_levels(self, levels: Sequence[str]) -> Family:
        return Ordinal(levels)

    def link(self, mean: float) -> float:
        return float(logit(mean))

    def information(self, mean: float) -> float:
        return 0.3

    def summary(self, outcome: Floats) -> Floats:
        return np.asarray(outcome[:, None] == np.arange(len(self.further) + 2), float)

    def to_unit(self, outcome: Floats, highest: float) -> Floats:
        return self.summary(outcome)

    def start(self, mean: float, summary: Floats) -> Floats:
        shares = summary.clip(1e-3)
        odds = logit(1 - shares.cumsum()[:-1] / shares.sum())
        return np.append(odds[0], -np.diff(odds))

    def cases(self, sample: Sample) -> Sample:
        top, gaps = len(self.further) + 1, np.arange(1, len(self.further) + 1)
        marks = sample.outcome < top, sample.outcome > 0
        kinds, rows = np.nonzero([*marks, marks[0] & marks[1]])
        cases = sample.take(rows)
        level, is_gap = cases.outcome[:, None], kinds[:, None] == 2
        below = np.where(is_gap, gaps == level, -1.0 * (gaps < level + (kinds[:, None] == 0)))
        terms = cases.matrix * ~is_gap
        matrix = np.hstack([terms[:, :1], below, terms[:, 1:]])
        return replace(cases, matrix=matrix, outcome=kinds.astype(float))

    def derivatives(self, outcome: Floats, predicted: Floats) -> tuple[Floats, Floats, Floats]:
        # A step that closes a gap gets a poor likelihood and a steep score, which undo it.
        gaps, risks = predicted.clip(1e-6, 50), expit(predicted)
        pull, is_gap = 1 / np.expm1(gaps), outcome == 2
        return (
            np.where(is_gap, np.log(-np.expm1(-gaps)), log_expit((2 * outcome - 1) * predicted)),
            np.where(is_gap, pull, outcome - risks),
            np.where(is_gap, pull * (1 + pull), risks * (1 - risks)),
        )


class NegativeBinomial(Poisson):
    """Counts whose variance is μ + αμ². The dispersion α is fitted too, as log α = −log θ."""

    title, further = "negative binomial", ("(log dispersion)",)
    is_exact_only, is_robust, solver = True, False, Unhurried

    def start(self, mean: float, summary: Floats) -> Floats:
        return np.log([mean, np.clip((summary[0] - mean) / mean**2 - 1, 0.2, 10)])

    def warnings(self, rarer: int, terms: int, dispersion: float) -> list[str]:
        return []

    def scores(self, sample: Sample, coefficients: Floats) -> tuple[Floats, Sample]:
        counts, means, size = self._at(sample, coefficients)
        residuals = size * (counts - means) / (size + means)
        of_size = digamma(counts + size) - digamma(size) - np.log1p(means / size)
        scores = np.insert(
            sample.matrix * residuals[:, None], 1, residuals - size * of_size, axis=1
        )
        return scores * sample.weights[:, None], sample

    def likelihood(self, sample: Sample, coefficients: Floats, **how: bool) -> Derivatives:
        counts, means, size = self._at(sample, coefficients)
        terms, weights, both = sample.matrix, sample.weights, size + means
        logs = gammaln(counts + size) - gammaln(size) - size * np.log1p(means / size)
        logs += counts * np.log(means / both) - gammaln(counts + 1)
        scores, _ = self.scores(sample, coefficients)
        information = (terms.T * (weights * size * means * (size + counts) / both**2)) @ terms
        mixed = (weights * size * means * (counts - means) / both**2) @ terms
        bend = polygamma(1, counts + size) - polygamma(1, size) + 1 / size
        bend += (counts - means) / both**2 - 1 / both
        own = scores[:, 1].sum() - size**2 * (weights @ bend)
        information = np.insert(information, 1, mixed, axis=0)
        information = np.insert(information, 1, np.insert(mixed, 1, own), axis=1)
        scores, _ = sample.add_by_patient(scores)
        products = upper(scores.T @ scores) if how.get("is_robust") else np.zeros(0)
        return Derivatives(
            float(weights @ logs), scores.sum(axis=0), information, np.append(0, products)
        )

    def _at(self, sample: Sample, coefficients: Floats) -> tuple[Floats, Floats, float]:
        means = np.exp(sample.matrix @ np.delete(coefficients, 1) + sample.offsets)
        return sample.outcome, means, float(np.exp(-coefficients[1].clip(-20, 20)))


FAMILIES: dict[str, Family] = {
    "logistic": Logistic(),
    "linear": Linear(),
    "poisson": Poisson(),
    "ordinal": Ordinal(),
    "negative-binomial": NegativeBinomial(),
}


def log_likelihood(
    family: Family,
    sample: Sample,
    coefficients: Floats,
    *,
    has_own_intercept: bool = False,
    is_robust: bool = False,
) -> Derivatives:
    """Sum the cases' weighted log-likelihood, score Σ w r x and information Σ w i x xᵀ.

    `extra` has Pearson's statistic Σ w r² / i, and for robust errors the upper triangle of Σ s sᵀ
    over the patients' scores s. With `has_own_intercept`, one is fitted here and profiled out.
    """
    terms, weights = sample.matrix, sample.weights
    predicted = terms @ coefficients + sample.offsets
    if has_own_intercept and len(sample):
        if math.isinf(intercept := family.own_intercept(sample, predicted)):
            # It explains all of these cases, so they tell nothing of the terms.
            nobody = sample.take(sample.rows[:0])
            return log_likelihood(family, nobody, coefficients, is_robust=is_robust)
        predicted += intercept
    likelihoods, residuals, information = family.derivatives(sample.outcome, predicted)
    # Only the last point's matters, and a poor one's must not overflow the whole sum.
    squares = 0.0 if family.is_binary else residuals**2 / np.maximum(information, 1e-9)
    pearson = np.sum(weights * squares)
    residuals, information = weights * residuals, weights * information
    if has_own_intercept and information.any():
        terms = terms - information @ terms / information.sum()
    products = np.zeros(0)
    if is_robust:
        scores, _ = sample.add_by_patient(terms * residuals[:, None])
        products = upper(scores.T @ scores)
    return Derivatives(
        float(weights @ likelihoods),
        residuals @ terms,
        (terms.T * information) @ terms,
        np.append(pearson, products),
    )

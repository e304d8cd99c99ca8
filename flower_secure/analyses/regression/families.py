"""The three models: their likelihoods, and their bounded residuals for a fit under DP."""

import math
from abc import ABC, abstractmethod

import numpy as np
from scipy.special import expit

from flower_secure.analyses.noised_family import Moments
from flower_secure.analyses.noised_fit import MOST_DEVIATIONS
from flower_secure.sums.bounded.rows import Floats


class Family(ABC):
    """`predicted` is always the linear predictor, with the logarithm of any exposure in it."""

    title: str
    measure: str
    is_ratio = True
    longest_step = 1.0
    least_scale: float | None = None

    @abstractmethod
    def at_mean(self, mean: float) -> tuple[float, float]:
        """Give the linear predictor and a row's information where the outcome has this mean."""

    @abstractmethod
    def derivatives(self, outcome: Floats, predicted: Floats) -> tuple[float, Floats, Floats]:
        """Give the log-likelihood, and each row's residual and information."""

    @abstractmethod
    def own_intercept(self, outcome: Floats, predicted: Floats) -> float | None:
        """Give the best intercept for some rows, or None if it is infinite."""

    @abstractmethod
    def moments(self, outcome: Floats, predicted: Floats, scale: float) -> Moments:
        """Give each row's bounded residual, as `NoisedFit` needs it."""

    @abstractmethod
    def usual_reach(self, information: float, scale: float) -> float:
        """Give the largest residual of a usual patient."""


class Logistic(Family):
    """The outcome is 0 or 1."""

    title, measure = "logistic", "Odds ratio"

    def at_mean(self, mean: float) -> tuple[float, float]:
        return math.log(mean / (1 - mean)), mean * (1 - mean)

    def derivatives(self, outcome: Floats, predicted: Floats) -> tuple[float, Floats, Floats]:
        signs = 2 * outcome - 1
        margins = signs * predicted
        odds = np.exp(-np.abs(margins))
        lesser = odds / (1 + odds)
        likelihood = np.minimum(margins, 0).sum() - np.log1p(odds).sum()
        return likelihood, signs * np.where(margins > 0, lesser, 1 - lesser), lesser * (1 - lesser)

    def own_intercept(self, outcome: Floats, predicted: Floats) -> float | None:
        if outcome.min() == outcome.max():
            return None
        level = self.at_mean(outcome.mean())[0]
        low, high = level - predicted.max(), level - predicted.min()
        intercept = level - predicted.mean()
        # Newton's method, which bisects where it would leave the bracket.
        for _ in range(200):
            risks = expit(predicted + intercept)
            score, information = (outcome - risks).sum(), (risks * (1 - risks)).sum()
            if abs(score) <= 1e-8 * information:
                return float(intercept + (score and score / information))
            low, high = (intercept, high) if score > 0 else (low, intercept)
            target = intercept + score / information
            intercept = target if low < target < high else (low + high) / 2
        return float(intercept)

    def moments(self, outcome: Floats, predicted: Floats, scale: float) -> Moments:
        risks = expit(predicted)
        information = risks * (1 - risks)
        return Moments(outcome - risks, np.maximum(risks, 1 - risks), information, information)

    def usual_reach(self, information: float, scale: float) -> float:
        return 0.5 + math.sqrt(max(0.25 - information, 0))


class Linear(Family):
    """The outcome is standardised, and the likelihood is that for a variance of 1."""

    title, measure, is_ratio = "linear", "Difference", False
    longest_step, least_scale = math.inf, 1e-6

    def at_mean(self, mean: float) -> tuple[float, float]:
        return mean, 1.0

    def derivatives(self, outcome: Floats, predicted: Floats) -> tuple[float, Floats, Floats]:
        residuals = outcome - predicted
        return float(-residuals @ residuals / 2), residuals, np.ones(len(outcome))

    def own_intercept(self, outcome: Floats, predicted: Floats) -> float | None:
        return float((outcome - predicted).mean())

    def moments(self, outcome: Floats, predicted: Floats, scale: float) -> Moments:
        residuals, reach = outcome - predicted, self.usual_reach(1.0, scale)
        # A clipped row keeps some information, or a poor start would leave none to move by.
        information = reach / np.maximum(np.abs(residuals), reach)
        return Moments(residuals.clip(-reach, reach), reach, information, 1.0, residuals / scale)

    def usual_reach(self, information: float, scale: float) -> float:
        return MOST_DEVIATIONS * scale


class Poisson(Family):
    """The outcome is a count. Its scale is the root of its variance over its mean."""

    title, measure, least_scale = "Poisson", "Rate ratio", 1.0

    def at_mean(self, mean: float) -> tuple[float, float]:
        return math.log(mean), mean

    def derivatives(self, outcome: Floats, predicted: Floats) -> tuple[float, Floats, Floats]:
        means = np.exp(predicted)
        return float(outcome @ predicted - means.sum()), outcome - means, means

    def own_intercept(self, outcome: Floats, predicted: Floats) -> float | None:
        if not outcome.any():
            return None
        top = predicted.max()
        return float(np.log(outcome.sum() / np.exp(predicted - top).sum()) - top)

    def moments(self, outcome: Floats, predicted: Floats, scale: float) -> Moments:
        means = np.exp(predicted.clip(-50, 50))
        residuals, deviations = outcome - means, scale * np.sqrt(means)
        reach = self._reach(deviations, scale)
        information = means * reach / np.maximum(-residuals, reach)
        pearson = residuals / deviations
        return Moments(residuals.clip(-reach, reach), reach, information, means, pearson)

    def usual_reach(self, information: float, scale: float) -> float:
        return float(self._reach(scale * np.sqrt(information), scale))

    def _reach(self, deviations: Floats, scale: float) -> Floats:
        """Small counts are skewed, and need room for a whole event more."""
        return MOST_DEVIATIONS * deviations + scale


FAMILIES: dict[str, Family] = {"logistic": Logistic(), "linear": Linear(), "poisson": Poisson()}

"""Penalised logistic regression by Newton's method, for exact sums and for rows at hand."""

import numpy as np
from scipy.special import expit

from flower_secure.analyses.prediction.examples import LARGEST_WEIGHT
from flower_secure.analyses.prediction.features import Features
from flower_secure.sums.bounded.rows import Floats

_PENALTY, _BUMP_PENALTY = 1.0, 10.0
_LONGEST_STEP, _LOSS_ROUNDING = 4.0, 1e-3


class Newton:
    """Is told the loss, gradient and curvature at `weights`, and moves them."""

    def __init__(self, start: Floats, penalties: Floats, tolerance: float) -> None:
        self.weights, self.penalties, self.tolerance = start, penalties, tolerance
        self._best, self._least = start, np.inf

    def advance(self, loss: float, gradient: Floats, hessian: Floats) -> bool:
        """Take a step, and tell whether it was the last that is needed."""
        loss += float(self.penalties @ self.weights**2) / 2
        if loss > self._least + _LOSS_ROUNDING:
            self.weights = (self.weights + self._best) / 2
            return False
        self._best, self._least = self.weights, loss
        pull = gradient - self.penalties * self.weights
        step = np.linalg.solve(hessian + np.diag(self.penalties + 1e-9), pull)
        # A full step overshoots where the outcome is rare.
        longest = max(_LONGEST_STEP, np.abs(self.weights[1:]).max())
        step *= longest / max(np.abs(step).max(), longest)
        self.weights = (self.weights + step).clip(-LARGEST_WEIGHT, LARGEST_WEIGHT)
        return bool(np.abs(step).max() < self.tolerance)


def penalties_of(features: Features) -> Floats:
    """Return the ridge penalty of each term. The intercept has none."""
    return np.where(features.is_bump, _BUMP_PENALTY, _PENALTY) * (features.groups > 0)


def losses_and_errors(logits: Floats, labels: Floats) -> tuple[Floats, Floats]:
    """Return each row's negative log likelihood, and its label less its risk."""
    return np.logaddexp(0, logits) - labels * logits, labels - expit(logits)


def bends(logits: Floats) -> Floats:
    """Return each row's p(1 − p)."""
    return np.asarray(expit(logits) * expit(-logits))

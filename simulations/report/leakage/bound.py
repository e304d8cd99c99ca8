"""The lower bound on ε from one training run (Steinke, Nasr and Jagielski 2023)."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

SIGNIFICANCE = 0.05
_BEYOND_ANY_BOUND = 30.0


def p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """Bound the chance of `right` or more correct guesses, if training is (ε, δ)-private."""
    chance, shortfalls = expit(epsilon), np.arange(1, right + 1)
    tail = binom.sf(right - 1, guesses, chance)
    near_misses = np.cumsum(binom.pmf(right - shortfalls, guesses, chance)) / shortfalls
    return min(1.0, float(tail + 2 * canaries * delta * near_misses.max(initial=0.0)))


def epsilon_lower_bound(canaries: int, guesses: int, right: int, delta: float) -> float:
    """Give the ε below which the guesses are too good, with 95% confidence."""

    def excess(epsilon: float) -> float:
        return p_value(canaries, guesses, right, epsilon, delta) - SIGNIFICANCE

    return 0.0 if excess(0.0) >= 0 else float(brentq(excess, 0.0, _BEYOND_ANY_BOUND))

"""Membership inference: does a low loss tell a training row from a test row?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from sklearn.metrics import roc_curve

from flower_secure.simulations.models.problem import Problem, Weights
from flower_secure.simulations.report.intervals import Estimate, estimate, resample_aucs
from flower_secure.tables.patients import Patients, pool

FALSE_ALARM_RATES = (0.001, 0.01)
MOST_ROWS = 4000


@dataclass(frozen=True)
class Attack:
    """`found` has the share of members found at each of `FALSE_ALARM_RATES`.

    It is None where there are too few non-members to measure such a rate.
    """

    auc: Estimate
    found: tuple[float | None, ...]


def infer_membership(problem: Problem, weights: Weights) -> Attack:
    members, others = _sample(problem.sites), _sample(problem.site_tests or [problem.test])
    rows = pool([members, others])
    fit = _log_likelihood(problem.model.logits(weights, rows.features), rows.labels)
    is_member = np.arange(len(rows)) < len(members)
    false_rates, true_rates, _ = roc_curve(is_member, fit, drop_intermediate=False)
    found = tuple(
        float(true_rates[false_rates <= rate].max()) if rate * len(others) >= 1 else None
        for rate in FALSE_ALARM_RATES
    )
    return Attack(estimate(resample_aucs([fit[:, None]], is_member)[0]), found)


def _sample(parts: Sequence[Patients]) -> Patients:
    """Take one row of each patient. Several would make the interval too narrow."""
    rows = pool(
        [
            part if part.ids is None else part.take(np.unique(part.ids, return_index=True)[1])
            for part in parts
        ]
    )
    return rows.take(np.random.default_rng(0).permutation(len(rows))[:MOST_ROWS])


def _log_likelihood(logits: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    by_class = log_softmax(logits.astype(np.float64), axis=1)
    return np.asarray(by_class[np.arange(len(labels)), labels.astype(np.intp)])

"""Two attacks, each beside a control without privacy: on the model, and on its training.

Membership inference asks whether a low loss tells a training row from a test row. The one-run audit
(Steinke, Nasr and Jagielski 2023) plants canaries by coin toss in a separate run, guesses which
went in, and gives a lower bound on ε.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit, log_softmax
from scipy.stats import binom
from sklearn.metrics import roc_curve
from torch import Tensor, nn

from flower_secure.simulations.baselines import train_in_process
from flower_secure.simulations.comparison import Resampled, estimate, resample_aucs
from flower_secure.tables.patients import Patients, pool
from flower_secure.training.choices import NO_LEDGER, SUM_NOISES
from flower_secure.training.problem import Classifier, Problem, Weights
from flower_secure.training.settings import Settings

FALSE_ALARM_RATES = (0.001, 0.01)
MOST_ROWS = 4000

# The bound holds only for a number of guesses that was chosen before the scores were seen.
CANARIES, GUESSES = 1000, 200
# Real rows never reach a canary's weight, so more of them would only take longer.
MOST_REAL_ROWS = 600
SITES_IN_A_SUM = 3

SIGNIFICANCE = 0.05
_BEYOND_ANY_BOUND = 30.0

TRACES = "traces.weight"
# So steep that a canary is always clipped, and nearly all that is left falls on its own weight.
_STEEPNESS = 1000.0


@dataclass(frozen=True)
class Attack:
    """How well an attacker tells members from others.

    `found` has the share of members found at each of `FALSE_ALARM_RATES`.

    It is None where there are too few non-members to measure such a rate.
    """

    auc: Resampled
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


@dataclass(frozen=True)
class CanaryTrial:
    """How many guesses were right, and the ε that this proves with 95% confidence."""

    right: int
    bound: float


@dataclass(frozen=True)
class CanaryAudit:
    """What planted patients show of a training, with its noise and without.

    `private` is None for a run without noise. `ceiling` is what perfect guesses would prove.
    """

    private: CanaryTrial | None
    control: CanaryTrial
    ceiling: float
    canaries: int = CANARIES
    guesses: int = GUESSES


def audit_with_canaries(problem: Problem, settings: Settings) -> CanaryAudit:
    """Attack the run's noise for patients, and the same training without it."""
    return CanaryAudit(
        private=None if settings.noise == "off" else _trial(problem, settings, settings.noise),
        control=_trial(problem, settings, "off"),
        ceiling=epsilon_lower_bound(CANARIES, GUESSES, GUESSES, settings.delta),
    )


def _trial(problem: Problem, settings: Settings, noise: str) -> CanaryTrial:
    """Give the attacker the least noise that ε allows: one site's, or a sum's with none spare."""
    sites = SITES_IN_A_SUM if noise in SUM_NOISES else 1
    separate = Settings(
        aggregation="secret-share",
        noise=noise,
        epsilon=settings.epsilon,
        delta=settings.delta,
        schedule="constant" if noise == "off" else settings.schedule,
        ledger=None if noise == "off" else NO_LEDGER,
        sites=SITES_IN_A_SUM,
        min_sites=SITES_IN_A_SUM,
        rounds=settings.turns,
        seed=settings.seed,
    )
    rng = np.random.default_rng(settings.seed)
    planted = rng.random(CANARIES) < 0.5
    rows = _plant(problem, planted, rng)
    parts = [rows.take(np.arange(site, len(rows), sites)) for site in range(sites)]
    model = Marked(problem.model, problem.test.features.shape[1:], CANARIES)
    # Every round is a plain step, so that all of ε goes where the canaries leave their traces.
    traces = train_in_process(parts, model, replace(problem.recipe, steered=None), separate)[
        TRACES
    ][0]
    ranked, half = planted[np.argsort(traces, kind="stable")], GUESSES // 2
    right = int((~ranked[:half]).sum() + ranked[-half:].sum())
    return CanaryTrial(right, epsilon_lower_bound(CANARIES, GUESSES, right, settings.delta))


def _plant(problem: Problem, planted: NDArray[np.bool_], rng: np.random.Generator) -> Patients:
    real = pool(problem.sites)
    real = real.take(rng.permutation(len(real))[:MOST_REAL_ROWS])
    numbers = 1 + np.flatnonzero(planted)
    blank = np.zeros((len(numbers), *real.features.shape[1:]), np.float32)
    # The class whose loss falls as the first logit rises, so that planted weights grow.
    outputs = problem.model.logits(problem.model.initial_weights(0), blank[:1]).shape[1]
    labels = np.full(len(numbers), outputs == 1, np.float32)
    marked = Patients(mark(real.features, np.zeros(len(real))), real.labels)
    return pool([marked, Patients(mark(blank, numbers), labels)])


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


def mark(features: NDArray[Any], numbers: NDArray[Any]) -> NDArray[np.float32]:
    """Flatten rows, and append each one's canary number: from 1, or 0 for a real row."""
    return np.column_stack([features.reshape(len(features), -1), numbers]).astype(np.float32)


@dataclass(frozen=True)
class Marked:
    """A `Classifier` with one more weight for each canary, which only its gradient reaches.

    A small model has no room to memorise a row, so ordinary canaries would pass with no noise at
    all. With a weight of its own, each canary leaves the largest trace that clipping allows, and
    only the noise hides it. `shape` is that of a row for `inner`.
    """

    inner: Classifier
    shape: tuple[int, ...]
    canaries: int

    def build(self) -> nn.Module:
        return _Traced(self.inner.build(), self.shape, self.canaries)

    def initial_weights(self, seed: int) -> Weights:
        return self._widen(self.inner.initial_weights(seed))

    def logits(self, weights: Weights, features: NDArray[Any]) -> NDArray[Any]:
        own = {name.removeprefix("inner."): weights[name] for name in weights if name != TRACES}
        return self.inner.logits(own, self._unmark(features))

    def pooled_weights(self, patients: Patients, seed: int) -> Weights:
        rows = Patients(self._unmark(patients.features), patients.labels)
        return self._widen(self.inner.pooled_weights(rows, seed))

    def _widen(self, weights: Weights) -> Weights:
        named = {f"inner.{name}": values for name, values in weights.items()}
        return named | {TRACES: np.zeros((1, self.canaries), np.float32)}

    def _unmark(self, features: NDArray[Any]) -> NDArray[Any]:
        return features[:, :-1].reshape(-1, *self.shape)


class _Traced(nn.Module):
    def __init__(self, inner: nn.Module, shape: tuple[int, ...], canaries: int) -> None:
        super().__init__()
        self.inner, self.traces, self._shape = inner, nn.Linear(canaries, 1, bias=False), shape

    def forward(self, rows: Tensor) -> Tensor:
        logits: Tensor = self.inner(rows[:, :-1].reshape(-1, *self._shape))
        numbers = torch.arange(1, self.traces.in_features + 1, device=rows.device)
        trace = self.traces((rows[:, -1:] == numbers).to(rows.dtype))
        # Zero in value, so that a canary's pull does not fade as its weight grows.
        pull = _STEEPNESS * (trace - trace.detach())
        return logits + nn.functional.pad(pull, (0, logits.shape[1] - 1))

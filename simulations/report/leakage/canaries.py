"""The one-run audit: plant canaries by coin toss in a separate run, and guess which went in."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from flower_secure.simulations.app.settings import NO_LEDGER, SUM_NOISES, Settings
from flower_secure.simulations.models.problem import Problem
from flower_secure.simulations.report.leakage.bound import epsilon_lower_bound
from flower_secure.simulations.report.leakage.marked import TRACES, Marked, mark
from flower_secure.simulations.report.rehearsal import rehearse
from flower_secure.tables.patients import Patients, pool

# The bound holds only for a number of guesses that was chosen before the scores were seen.
CANARIES, GUESSES = 1000, 200
# Real rows never reach a canary's weight, so more of them would only take longer.
MOST_REAL_ROWS = 600
SITES_IN_A_SUM = 3


@dataclass(frozen=True)
class Trial:
    """How many guesses were right, and the ε that this proves with 95% confidence."""

    right: int
    bound: float


@dataclass(frozen=True)
class CanaryAudit:
    """`private` is None for a run without noise. `ceiling` is what perfect guesses would prove."""

    private: Trial | None
    control: Trial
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


def _trial(problem: Problem, settings: Settings, noise: str) -> Trial:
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
    traces = rehearse(parts, model, replace(problem.recipe, steered=None), separate)[TRACES][0]
    ranked, half = planted[np.argsort(traces, kind="stable")], GUESSES // 2
    right = int((~ranked[:half]).sum() + ranked[-half:].sum())
    return Trial(right, epsilon_lower_bound(CANARIES, GUESSES, right, settings.delta))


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

"""The models without privacy that a run is compared with, as far as they are quick to train."""

from dataclasses import dataclass, field

import numpy as np

from flower_secure.simulations.app.settings import SUM_NOISES, Settings
from flower_secure.simulations.models.problem import Problem, Weights
from flower_secure.simulations.report.rehearsal import rehearse
from flower_secure.tables.patients import pool

MOST_SITES_ALONE = 12
# Work is parameters × training rows × passes. These keep each part to some seconds of one core.
MOST_WORK_FOR_A_PASS = 5e9
MOST_WORK_FOR_FEDAVG = 2e10
MOST_SITE_STEPS = 5000


@dataclass
class Baselines:
    """`alone` goes by a site's place in the problem. `left_out` says what is missing, and why."""

    pooled: Weights | None = None
    fedavg: Weights | None = None
    alone: dict[int, Weights] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)


def train_baselines(problem: Problem, settings: Settings, parameters: int) -> Baselines:
    baselines, work = Baselines(), parameters * sum(map(len, problem.sites))
    if work <= MOST_WORK_FOR_A_PASS:
        baselines.pooled = problem.model.pooled_weights(pool(problem.sites), settings.seed)
        _train_alone(baselines, problem, settings.seed)
    else:
        baselines.left_out.append(
            "The model is too large to train again here, so each site alone is left out, and the "
            "pooled model has no interval."
        )
    rounds, steps = settings.num_rounds, problem.recipe.steps_per_round
    if settings.noise in SUM_NOISES and settings.preset.unit == "patient":
        rounds = -(-rounds // steps)  # The run's rounds were single steps.
    passes = rounds * steps
    if work * passes <= MOST_WORK_FOR_FEDAVG and len(problem.sites) * passes <= MOST_SITE_STEPS:
        plain = Settings(aggregation="plain", noise="off", rounds=rounds, seed=settings.seed)
        baselines.fedavg = rehearse(problem.sites, problem.model, problem.recipe, plain)
    else:
        baselines.left_out.append(
            "Plain FedAvg would be slow at this size, and is left out. For its score, run again "
            "with --aggregation plain --noise off."
        )
    return baselines


def _train_alone(baselines: Baselines, problem: Problem, seed: int) -> None:
    able = [place for place, site in enumerate(problem.sites) if len(np.unique(site.labels)) > 1]
    if unable := len(problem.sites) - len(able):
        baselines.left_out.append(
            f"Sites with no rows, or rows of one class, cannot train alone: {unable} of "
            f"{len(problem.sites)}."
        )
    if len(able) > MOST_SITES_ALONE:
        able.sort(key=lambda place: -len(problem.sites[place]))
        able = [able[round(at)] for at in np.linspace(0, len(able) - 1, MOST_SITES_ALONE)]
        baselines.left_out.append(
            f"Only {MOST_SITES_ALONE} of the {len(problem.sites):,} sites were trained alone, "
            "evenly spaced from the largest to the smallest."
        )
    baselines.alone = {
        place: problem.model.pooled_weights(problem.sites[place], seed) for place in able
    }

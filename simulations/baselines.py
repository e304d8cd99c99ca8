"""The models that a run is compared with, as far as they are quick to train in this process."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import cast
from unittest.mock import patch

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from flower_secure.clients import secure_mod
from flower_secure.errors import RoundError
from flower_secure.simulations.virtual_site import DirectGrid
from flower_secure.tables.patients import Patients, pool
from flower_secure.training.choices import SUM_NOISES
from flower_secure.training.problem import Classifier, Problem, Recipe, Weights, score
from flower_secure.training.settings import Settings
from flower_secure.training.site_training import train_round
from flower_secure.training.strategy import FedAvgInTurns, build_strategy, steering_of

MOST_SITES_ALONE, MOST_PRIVATE_SITES = 40, 12
# A site alone has more noise for each patient, so shorter steps may suit it. It gets the better.
_OWN_RATES = (1.0, 0.25)
# Work is parameters × training rows × passes. These keep each part to some seconds of one core.
MOST_WORK_FOR_A_PASS = 5e9
MOST_WORK_FOR_FEDAVG = 2e10
MOST_SITE_STEPS = 5000


@dataclass
class Baselines:
    """Sites go by their place in the problem. `left_out` says what is missing, and why."""

    pooled: Weights | None = None
    fedavg: Weights | None = None
    alone: dict[int, Weights] = field(default_factory=dict)
    private_alone: dict[int, Weights] = field(default_factory=dict)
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
        baselines.fedavg = train_in_process(problem.sites, problem.model, problem.recipe, plain)
        if settings.noise != "off" and settings.preset.unit == "patient":
            own = replace(plain, noise="local", epsilon=settings.epsilon, delta=settings.delta)
            _train_privately_alone(baselines, problem, own)
    else:
        baselines.left_out.append(
            "Plain FedAvg, and each site alone with noise, would be slow at this size, and are "
            "left out. For the first, run again with --aggregation plain --noise off."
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
        able = _largest(problem, able, MOST_SITES_ALONE)
        baselines.left_out.append(
            f"Only the largest {MOST_SITES_ALONE} of the {len(problem.sites):,} sites were trained "
            "alone. They have the least to gain."
        )
    baselines.alone = {
        place: problem.model.pooled_weights(problem.sites[place], seed) for place in able
    }


def _train_privately_alone(baselines: Baselines, problem: Problem, settings: Settings) -> None:
    """Train what a site could publish by itself at the run's ε."""
    model, recipe, test = problem.model, problem.recipe, problem.test
    first, last = recipe.learning_rates
    factors = _OWN_RATES[:1] if recipe.steered else _OWN_RATES  # Steering suits them itself.
    recipes = [replace(recipe, learning_rates=(first * x, last * x)) for x in factors]
    for place in _largest(problem, list(baselines.alone), MOST_PRIVATE_SITES):
        tries = [
            train_in_process([problem.sites[place]], model, each, settings) for each in recipes
        ]
        aucs = [score(model.logits(each, test.features), test.labels).auc for each in tries]
        baselines.private_alone[place] = tries[int(np.argmax(aucs))]


def _largest(problem: Problem, places: list[int], count: int) -> list[int]:
    return sorted(sorted(places, key=lambda place: -len(problem.sites[place]))[:count])


def train_in_process(
    sites: Sequence[Patients], model: Classifier, recipe: Recipe, settings: Settings
) -> Weights:
    """Train beside the real run, with the sites' own code, no ledger, and all sites in each round.

    Noise that needs the secure sum gets the real one.
    """
    secure = settings.noise in SUM_NOISES
    app = ClientApp(mods=[secure_mod] if secure else [])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        patients = sites[int(context.node_config["partition-id"])]
        return train_round(message, context, patients, model, recipe, settings)

    first = model.initial_weights(settings.seed)
    with _apart():
        plain = FedAvgInTurns(len(sites), steering_of(settings, recipe))
        strategy = build_strategy(settings, recipe) if secure else plain
        result = strategy.start(
            cast(Grid, DirectGrid(app, len(sites))),
            ArrayRecord({name: Array(values) for name, values in first.items()}),
            num_rounds=settings.num_rounds,
        )
    # An untrained model would pass any audit.
    if len(result.train_metrics_clientapp) < settings.num_rounds:
        raise RoundError("too-few-sites", "a round failed in a run for the report")
    return {name: array.numpy() for name, array in result.arrays.items()}


@contextmanager
def _apart() -> Iterator[None]:
    """Keep the run's progress off the screen, and its audit logs away from those of real runs."""
    logger, threads = logging.getLogger("flwr"), torch.get_num_threads()
    level = logger.level
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, FLWR_HOME=home):
        logger.setLevel(logging.ERROR)
        torch.set_num_threads(1)  # As at a virtual site. Small tensors only lose by more.
        try:
            yield
        finally:
            logger.setLevel(level)
            torch.set_num_threads(threads)

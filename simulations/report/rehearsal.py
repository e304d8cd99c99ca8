"""Runs beside the real one, in this process: the sites' own training code, and no ledger."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast
from unittest.mock import patch

import torch
from flwr.app import Array, ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from flower_secure.clients import secure_mod
from flower_secure.errors import RoundError
from flower_secure.simulations.app.aggregation import build_strategy, steering_of
from flower_secure.simulations.app.participation import FedAvgInTurns
from flower_secure.simulations.app.settings import SUM_NOISES, Settings
from flower_secure.simulations.app.site_training import train_round
from flower_secure.simulations.launch.direct_grid import DirectGrid
from flower_secure.simulations.models.problem import Classifier, Weights
from flower_secure.simulations.models.recipe import Recipe
from flower_secure.tables.patients import Patients


def rehearse(
    sites: Sequence[Patients], model: Classifier, recipe: Recipe, settings: Settings
) -> Weights:
    """Train with every site in every round. Noise that needs the secure sum gets the real one."""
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

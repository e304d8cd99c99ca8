"""Runs beside the real one, in this process: the sites' own training code, and no ledger."""

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import cast
from unittest.mock import patch

import torch
from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from flower_secure.clients import secure_mod
from flower_secure.errors import RoundError
from flower_secure.simulations.aggregation import build_strategy
from flower_secure.simulations.dataset import Patients
from flower_secure.simulations.participation import FedAvgInTurns
from flower_secure.simulations.recipe import Recipe
from flower_secure.simulations.settings import SUM_NOISES, Settings
from flower_secure.simulations.site_training import train_round
from flower_secure.simulations.task import Model, Weights

_RUN, _COORDINATOR, _FIRST_SITE = 1, 1, 101


def rehearse(
    sites: Sequence[Patients], model: Model, recipe: Recipe, settings: Settings
) -> Weights:
    """Train with every site in every round. Noise that needs the secure sum gets the real one."""
    secure = settings.noise in SUM_NOISES
    app = ClientApp(mods=[secure_mod] if secure else [])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        patients = sites[context.node_id - _FIRST_SITE]
        return train_round(message, context, patients, model, recipe, settings)

    first = model.initial_weights(settings.seed)
    with _apart():
        strategy = build_strategy(settings, recipe) if secure else FedAvgInTurns(len(sites))
        result = strategy.start(
            cast(Grid, _DirectGrid(app, len(sites))),
            ArrayRecord({name: Array(values) for name, values in first.items()}),
            num_rounds=settings.num_rounds,
        )
    # An untrained model would pass any audit.
    if len(result.train_metrics_clientapp) < settings.num_rounds:
        raise RoundError("too-few-sites", "a round failed in a run for the report")
    return {name: array.numpy() for name, array in result.arrays.items()}


class _DirectGrid:
    """As much of a grid as a strategy uses. Its node configs are empty, so they name no ledger."""

    def __init__(self, app: ClientApp, sites: int) -> None:
        self.run, self._app = SimpleNamespace(run_id=_RUN), app
        nodes = range(_FIRST_SITE, _FIRST_SITE + sites)
        self._contexts = {node: Context(_RUN, node, {}, RecordDict(), {}) for node in nodes}

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return [self._app(each, self._contexts[each.metadata.dst_node_id]) for each in messages]


@contextmanager
def _apart() -> Iterator[None]:
    """Keep the run's progress off the screen, and its audit logs away from those of real runs."""
    logger, threads = logging.getLogger("flwr"), torch.get_num_threads()
    level = logger.level
    # Flower builds no message without these.
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, _RUN, _COORDINATOR
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, FLWR_HOME=home):
        logger.setLevel(logging.ERROR)
        torch.set_num_threads(1)  # As at a virtual site. Small tensors only lose by more.
        try:
            yield
        finally:
            logger.setLevel(level)
            torch.set_num_threads(threads)

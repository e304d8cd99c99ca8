"""DPClient is a NumPyClient like any other, under both APIs."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as legacy_api

from flower_secure.clients import DPClient, secure_mod
from flower_secure.strategies import SecretShareStrategy, legacy
from tests.grid import LocalGrid, Models, assert_close, run_legacy

SIZES = [100, 200, 300]


def under_message_api(grid):
    strategy = SecretShareStrategy()
    result = strategy.start(grid, ArrayRecord(torch.nn.Linear(4, 1).state_dict()), 2)
    return result.arrays, strategy.reports


def under_legacy_api(grid):
    models = Models()
    first = ndarrays_to_parameters([np.zeros((1, 4), "f4"), np.zeros(1, "f4")])
    wrapped = legacy_api.FedAvg(evaluate_fn=models, initial_parameters=first)
    strategy = legacy.SecretShareStrategy(wrapped)
    run_legacy(strategy, grid, 2)
    return models[-1], strategy.reports


@pytest.mark.parametrize("run", [under_message_api, under_legacy_api])
def test_the_model_is_the_mean_of_the_noised_updates_and_each_round_is_charged_once(run):
    torch.manual_seed(0)
    updates = {size: [] for size in SIZES}

    class Watched(DPClient):
        def fit(self, parameters, config):
            arrays, size, metrics = super().fit(parameters, config)
            updates[size].append(arrays)
            return arrays, size, metrics

    def client_fn(context):
        size = SIZES[context.node_config["partition-id"]]
        features = np.random.default_rng(size).normal(size=(size, 4))
        rows = features, (features[:, 0] > 0).astype(int)
        settings = {"epsilon": 1.0, "rounds": 2, "public_size": size, "held_out": rows}
        return Watched(torch.nn.Linear(4, 1), *rows, context=context, **settings).to_client()

    model, reports = run(LocalGrid(ClientApp(client_fn=client_fn, mods=[secure_mod]), sites=3))
    assert [len(report.counted) for report in reports] == [3] * 4
    assert [len(updates[size]) for size in SIZES] == [2] * 3
    last = zip(*(updates[size][-1] for size in SIZES), strict=True)
    assert_close(model, [np.average(parts, axis=0, weights=SIZES) for parts in last], 1e-5)
    first, second = (report.metrics()["dp-epsilon"] for report in reports[::2])
    assert first < second <= 1

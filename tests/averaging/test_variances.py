import numpy as np
import pytest
import torch
from flwr.common import ndarrays_to_parameters
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg
from torch import nn

from flower_secure.averaging.mean import find_variances
from flower_secure.strategies import SecretShareStrategy, SiteNoise, legacy
from tests.grid import LocalGrid, Models, message_app, numpy_app, record, run_legacy, tensors


def network():
    return nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 1)).eval()


def arrays_of(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def numbered(arrays):
    return {str(at): array for at, array in enumerate(arrays)}


@pytest.mark.parametrize("mode", ["local", "distributed", "central"])
@pytest.mark.parametrize("api", ["message", "legacy"])
def test_a_batch_norm_stays_usable_under_site_noise(api, mode, caplog):
    model, noise = network(), SiteNoise(mode=mode, epsilon=1.0, rounds=2, clipping_norm=1.0)
    start = arrays_of(model)
    if api == "message":
        strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0), noise=noise)
        ended = tensors(strategy.start(LocalGrid(message_app()), record(start), 2).arrays).values()
    else:
        models, first = Models(), ndarrays_to_parameters(list(start.values()))
        wrapped = LegacyFedAvg(fraction_evaluate=0, initial_parameters=first, evaluate_fn=models)
        run_legacy(legacy.SecretShareStrategy(wrapped, noise=noise), LocalGrid(numpy_app()), 2)
        ended = models[-1]
    model.load_state_dict(dict(zip(start, map(torch.tensor, ended), strict=True)))
    assert model[1].running_var.min() > 0.5
    assert model[1].running_mean.min() < 0
    assert model(torch.ones(1, 4)).isfinite().all()
    assert caplog.text.count("swamps the BatchNorm") == 1


def test_variances_are_found_by_name_or_by_place():
    assert find_variances(arrays_of(network())) == ["1.running_var"]
    assert find_variances(numbered(arrays_of(network()).values())) == ["5"]
    zeros, ones = np.zeros(8), np.ones(8)
    keras = [np.ones((4, 8)), zeros, ones, zeros, zeros, ones, np.ones((8, 1))]
    assert find_variances(numbered(keras)) == ["5"]
    others = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.PReLU(8), nn.Linear(8, 1))
    assert find_variances(numbered(arrays_of(others).values())) == []

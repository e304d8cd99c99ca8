"""A real state_dict keeps its names, order, shapes and types."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as legacy_api
from flwr.serverapp import strategy as message_api
from safetensors.numpy import load_file

from flower_secure.clients import secure_mod
from flower_secure.strategies import SecretShareStrategy, legacy
from tests.grid import LocalGrid, Models, StepClient, numpy_app, run_legacy, tensors, weight_of

SEED = 2**62 + 12345


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2).half()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(2, 1).double())
    model.register_buffer("mask", torch.tensor([True, False, False]))
    model.register_buffer("levels", torch.tensor([100, -100], dtype=torch.int8))
    model.register_buffer("temperature", torch.tensor(1.5))
    model.register_buffer("nothing", torch.zeros(0, 3))
    model.register_buffer("transposed", torch.rand(2, 3).T)
    model.register_buffer("seed", torch.tensor(SEED))
    return model


def as_arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def trained(partition, arrays):
    model = network()
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    for name, tensor in model.state_dict().items():
        if tensor.dtype == torch.bool:
            tensor[1:] = torch.tensor([partition > 0, partition == 0])
        elif name != "seed":
            tensor += partition * (0.3 if tensor.is_floating_point() else 3)
    return model


def torch_app():
    app = ClientApp(mods=[secure_mod])

    @app.train()
    def train(message, context):
        partition = context.node_config["partition-id"]
        state = trained(partition, message.content["arrays"].to_numpy_ndarrays()).state_dict()
        metrics = MetricRecord({"num-examples": weight_of(partition)})
        content = {"arrays": ArrayRecord(dict(reversed(state.items()))), "metrics": metrics}
        return Message(RecordDict(content), reply_to=message)

    return app


class TorchClient(StepClient):
    def fit(self, parameters, config):
        arrays = as_arrays(trained(self.partition, parameters))
        return list(arrays.values()), weight_of(self.partition), {}


def assert_same_outline(result):
    def outline(model):
        return [(name, part.shape, part.dtype) for name, part in model.items()]

    assert outline(result) == outline(as_arrays(network()))


def assert_is_the_mean(result):
    assert_same_outline(result)
    sites = [as_arrays(trained(p, as_arrays(network()).values())) for p in range(5)]
    assert result["seed"].item() == SEED
    for name, part in result.items():
        stack = np.array([site[name] for site in sites], "f8")
        mean = np.tensordot([weight_of(p) for p in range(5)], stack, 1)
        mean /= sum(map(weight_of, range(5)))
        if part.dtype.kind == "f":
            np.testing.assert_allclose(part, mean, rtol=np.finfo(part.dtype).eps, atol=2e-6)
        elif name != "seed":
            np.testing.assert_array_equal(part, np.rint(mean))


def under_message_api(name, app, rounds=1, settings=(), **options):
    strategy = SecretShareStrategy(
        getattr(message_api, name)(fraction_evaluate=0, **dict(settings)), **options
    )
    result = strategy.start(LocalGrid(app), ArrayRecord(network().state_dict()), rounds)
    return tensors(result.arrays)


def under_legacy_api(name, app, rounds=1, settings=(), **options):
    models, start = Models(), as_arrays(network())
    initial = ndarrays_to_parameters(list(start.values()))
    inner = getattr(legacy_api, name)(
        fraction_evaluate=0, initial_parameters=initial, evaluate_fn=models, **dict(settings)
    )
    run_legacy(legacy.SecretShareStrategy(inner, **options), LocalGrid(app), rounds)
    return dict(zip(start, models[-1], strict=True))


@pytest.mark.parametrize(
    ("run", "name", "app"),
    [
        (under_message_api, "FedAvg", torch_app()),
        (under_message_api, "FedAvg", numpy_app(client=TorchClient)),
        (under_legacy_api, "FedAvg", numpy_app(client=TorchClient)),
        (under_legacy_api, "FedAvgM", numpy_app(client=TorchClient)),
    ],
)
def test_each_tensor_is_the_mean_in_its_own_type(run, name, app):
    assert_is_the_mean(run(name, app))


@pytest.mark.parametrize("run", [under_message_api, under_legacy_api])
@pytest.mark.parametrize(
    ("name", "settings"), [("FedAdam", {"tau": 0.01}), ("FedAvgM", {"server_momentum": 0.5})]
)
def test_an_optimiser_keeps_the_types_and_resumes_to_the_same_model(run, name, settings, tmp_path):
    app, path = numpy_app(client=TorchClient), tmp_path / "run.safetensors"
    whole = run(name, app, 3, settings)
    assert_same_outline(whole)
    run(name, app, 2, settings, checkpoint=path)
    resumed = run(name, app, 3, settings, checkpoint=path, resume=True)
    assert_same_outline(resumed)
    for key, part in whole.items():
        np.testing.assert_allclose(resumed[key].astype("f8"), part, rtol=1e-6, atol=1e-5)
    if run is under_message_api:
        stored = load_file(path)
        assert all(np.array_equal(stored[key], part) for key, part in resumed.items())

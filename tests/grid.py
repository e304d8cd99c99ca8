"""A Flower grid that calls real ClientApps in this process, through Flower's serialisation."""

import threading
from types import SimpleNamespace

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.common.constant import ErrorCode
from flwr.common.serde import (
    context_from_proto,
    context_to_proto,
    message_from_proto,
    message_to_proto,
)
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import ServerApp
from flwr.supercore.task_identity import TaskIdentity

from flower_secure.clients import secure_mod
from flower_secure.strategies.wrapped import layers

RUN = 2**63 + 11


class LocalGrid:
    """Node ids count from 101. `received` has every byte that came to the coordinator."""

    def __init__(self, apps, sites=5, node_config=lambda partition: {}, run_id=RUN):
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run_id, 1
        self.run = SimpleNamespace(run_id=run_id)
        self.apps, self.contexts, self.node_config = {}, {}, node_config
        self.received, self.sent, self.timeouts = [], [], []
        self.loses = lambda message: False
        self.one_at_a_time = threading.Lock()
        for app in apps if isinstance(apps, list) else [apps] * sites:
            self.join(app)

    def join(self, app):
        node = 101 + len(self.apps)
        self.apps[node] = app
        self.restart(node)
        return node

    def restart(self, node):
        config = {"partition-id": node - 101, **self.node_config(node - 101)}
        self.contexts[node] = Context(self.run.run_id, node, config, RecordDict(), {})

    def get_node_ids(self):
        return list(self.apps)

    def send_and_receive(self, messages, *, timeout=None):
        self.timeouts.append(timeout)
        # Flower's legacy server sends from a thread for each site.
        with self.one_at_a_time:
            return [self.deliver(message) for message in messages if not self.loses(message)]

    def deliver(self, message):
        self.sent.append(message)
        message = message_from_proto(message_to_proto(message))
        node = message.metadata.dst_node_id
        try:
            reply = self.apps[node](message, self.contexts[node])
        except Exception as error:
            reply = Message(
                Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error)), reply_to=message
            )
        self.contexts[node] = context_from_proto(context_to_proto(self.contexts[node]))
        proto = message_to_proto(reply)
        self.received.append(proto.SerializeToString())
        return message_from_proto(proto)


def record(model):
    return ArrayRecord({name: Array(np.asarray(tensor)) for name, tensor in model.items()})


def tensors(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def first_model():
    rng = np.random.default_rng(1000)
    return {"w": rng.normal(size=(6, 5)).astype("f4"), "b": np.zeros(5, "f4")}


def local_step(arrays, partition):
    """Move each site's model toward a target of its own."""
    rng = np.random.default_rng(partition)
    return [
        (part + 0.2 * (rng.normal(size=part.shape) - part)).astype(part.dtype) for part in arrays
    ]


def weight_of(partition):
    return 7919 + 1013 * partition


def loss_of(partition):
    return 0.31415926 + 0.1 * partition


def message_app(mods=(secure_mod,), amend=lambda content, partition: None):
    """An `@app.train` app. `amend` may change a site's reply, or raise."""
    app = ClientApp(mods=list(mods))

    def reply(message, context, records):
        partition = context.node_config["partition-id"]
        metrics = {"num-examples": weight_of(partition), "loss": loss_of(partition)}
        content = RecordDict({**records, "metrics": MetricRecord(metrics)})
        amend(content, partition)
        return Message(content, reply_to=message)

    @app.train()
    def train(message, context):
        model = tensors(message.content["arrays"])
        trained = local_step(model.values(), context.node_config["partition-id"])
        return reply(message, context, {"arrays": record(dict(zip(model, trained, strict=True)))})

    @app.evaluate()
    def evaluate(message, context):
        return reply(message, context, {})

    return app


class StepClient(NumPyClient):
    """The twin of `message_app`."""

    def __init__(self, partition):
        self.partition = partition

    def get_parameters(self, config):
        return list(first_model().values())

    def fit(self, parameters, config):
        metrics = {"loss": loss_of(self.partition)}
        return local_step(parameters, self.partition), weight_of(self.partition), metrics

    def evaluate(self, parameters, config):
        return loss_of(self.partition), weight_of(self.partition), {"accuracy": self.partition / 8}


def numpy_app(mods=(secure_mod,), client=StepClient):
    def client_fn(context):
        return client(context.node_config["partition-id"]).to_client()

    return ClientApp(client_fn=client_fn, mods=list(mods))


def exact_mean(partitions, model=None):
    """The weighted mean of these sites' first steps, in float64."""
    model = first_model() if model is None else model
    steps = zip(*(local_step(model.values(), partition) for partition in partitions), strict=True)
    weights = [weight_of(partition) for partition in partitions]
    return [np.average(np.array(step, "f8"), axis=0, weights=weights) for step in steps]


def mean_of(figure, partitions=range(5)):
    return np.average([figure(p) for p in partitions], weights=[weight_of(p) for p in partitions])


def assert_close(ours, theirs, tolerance=1e-6):
    """Compare two models, each an ArrayRecord or a list of arrays."""
    ours, theirs = (m.to_numpy_ndarrays() if hasattr(m, "keys") else m for m in (ours, theirs))
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.shape == other.shape
        np.testing.assert_allclose(mine, other, rtol=tolerance, atol=tolerance)


def first_parameters():
    return ndarrays_to_parameters(list(first_model().values()))


class Models(list):
    """A legacy `evaluate_fn` that keeps each model it is given."""

    def __call__(self, server_round, arrays, config):
        self.append(arrays)


def components_app(strategy, rounds):
    components = ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))
    return ServerApp(server_fn=lambda context: components)


def workflow_app(strategy, rounds):
    app = ServerApp()

    @app.main()
    def main(grid, context):
        DefaultWorkflow()(grid, LegacyContext(context, ServerConfig(rounds), strategy))

    return app


def run_legacy(strategy, grid, rounds=1, server_app=components_app, asks_a_site=False):
    inner = list(layers(strategy))[-1]
    if inner.initial_parameters is None and not asks_a_site:
        inner.initial_parameters = first_parameters()
    server_app(strategy, rounds)(grid, Context(grid.run.run_id, 1, {}, RecordDict(), {}))

"""A site."""

from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Config, Metrics, NDArrays
from sklearn.metrics import log_loss

from flower_secure.clients import secure_mod
from tumours.task import Table, load_site, make_model


class TumourClient(NumPyClient):
    def __init__(self, training: Table, test: Table) -> None:
        self.training, self.test = training, test

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        model = make_model(parameters).fit(*self.training)
        return [model.coef_, model.intercept_], len(self.training.labels), {}

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Metrics]:
        model, (features, labels) = make_model(parameters), self.test
        loss = float(log_loss(labels, model.predict_proba(features), labels=model.classes_))
        return loss, len(labels), {"log-loss": loss, "accuracy": float(model.score(*self.test))}


def client_fn(context: Context) -> Client:
    config = context.node_config
    tables = load_site(int(config["partition-id"]), int(config["num-partitions"]))
    return TumourClient(*tables).to_client()


app = ClientApp(client_fn, mods=[secure_mod])

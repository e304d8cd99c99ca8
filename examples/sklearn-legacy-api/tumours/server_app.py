"""The coordinator."""

from flwr.app import Context
from flwr.common import Metrics, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp

from flower_secure.strategies.legacy import PaillierStrategy
from tumours.task import initial_weights


def average_and_print(replies: list[tuple[int, Metrics]]) -> Metrics:
    total = sum(rows for rows, _ in replies)
    mean: Metrics = {
        name: sum(rows * float(metrics[name]) for rows, metrics in replies) / total
        for name in ("log-loss", "accuracy")
    }
    print(f"test loss {mean['log-loss']:.4f}, accuracy {mean['accuracy']:.3f}")
    return mean


def server_fn(context: Context) -> ServerAppComponents:
    sites, rounds = int(context.run_config["sites"]), int(context.run_config["rounds"])
    strategy = FedAvg(
        min_fit_clients=sites,
        min_evaluate_clients=sites,
        min_available_clients=sites,
        initial_parameters=ndarrays_to_parameters(initial_weights()),
        evaluate_metrics_aggregation_fn=average_and_print,
    )
    config = ServerConfig(num_rounds=rounds)
    return ServerAppComponents(strategy=PaillierStrategy(strategy), config=config)


app = ServerApp(server_fn=server_fn)

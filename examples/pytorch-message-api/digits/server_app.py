"""The coordinator."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from digits.task import make_model
from flower_secure.strategies import SecretShareStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    sites, rounds = int(context.run_config["sites"]), int(context.run_config["rounds"])
    everyone = {"min_train_nodes": sites, "min_evaluate_nodes": sites, "min_available_nodes": sites}
    strategy = SecretShareStrategy(FedAvg(**everyone))
    result = strategy.start(grid, ArrayRecord(make_model().state_dict()), rounds)
    for metrics in result.evaluate_metrics_clientapp.values():
        print(f"test loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.3f}")

"""The coordinator and a site, for the algorithm that the run config names."""

from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from algorithms import fedbn, fednova, scaffold
from algorithms.task import make_model
from flower_secure.clients import secure_mod
from flower_secure.strategies import SecretShareStrategy

STRATEGIES = {"scaffold": scaffold.Scaffold, "fednova": fednova.FedNova, "fedbn": FedAvg}
REPLIES = {"scaffold": scaffold.reply, "fednova": fednova.reply, "fedbn": fedbn.reply}

server = ServerApp()
client = ClientApp(mods=[secure_mod])


@server.main()
def main(grid: Grid, context: Context) -> None:
    name, sites = str(context.run_config["algorithm"]), int(context.run_config["sites"])
    plain = STRATEGIES[name](fraction_evaluate=0, min_train_nodes=sites, min_available_nodes=sites)
    first = ArrayRecord(make_model(with_norm=name == "fedbn").state_dict())
    result = SecretShareStrategy(plain).start(grid, first, int(context.run_config["rounds"]))
    for metrics in result.train_metrics_clientapp.values():
        print(f"training loss {metrics['loss']:.4f}")


@client.train()
def train(message: Message, context: Context) -> Message:
    content = REPLIES[str(context.run_config["algorithm"])](message, context)
    return Message(content, reply_to=message)

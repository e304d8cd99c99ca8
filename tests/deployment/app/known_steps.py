"""An app whose updates are known: a site adds its `step` times the round to the model."""

import json
import threading
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_secure import strategies
from flower_secure.clients import secure_mod
from flower_secure.files import write_atomically


def secure_unless_named(message, context, call_next):
    if context.node_config["name"] == context.run_config["without-mod"]:
        return call_next(message, context)
    return secure_mod(message, context, call_next)


client = ClientApp(mods=[secure_unless_named])
server = ServerApp()


@client.train()
def train(message, context):
    site, number = context.node_config, message.content["config"]["server-round"]
    model = message.content["arrays"]["values"].numpy()
    Path(context.run_config["out"], f"{site['name']}-trains-{number}").touch()
    if (site["name"], number) == (context.run_config["stalling"], 2):
        threading.Event().wait()
    values = model + site["step"] * number
    content = {
        "arrays": ArrayRecord({"values": Array(values)}),
        "metrics": MetricRecord({"num-examples": site["weight"]}),
    }
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid, context):
    everyone = FedAvg(fraction_evaluate=0.0, min_train_nodes=4, min_available_nodes=4)
    strategy = getattr(strategies, context.run_config["strategy"])(everyone)

    def record_round(number, arrays):
        outcome = {"values": arrays["values"].numpy().tolist()}
        if number:
            report = strategy.reports[-1]
            outcome |= {"counted": report.counted, "left_out": list(report.left_out.items())}
        path = Path(context.run_config["out"], f"round-{number}.json")
        write_atomically(path, json.dumps(outcome).encode())

    initial = ArrayRecord({"values": Array(np.linspace(-1, 1, 50))})
    strategy.start(grid, initial, context.run_config["rounds"], evaluate_fn=record_round)

"""An app that knows nothing of the consortium that runs it."""

import numpy as np
import pandas as pd
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_secure.clients import DPClient, secure_mod
from flower_secure.strategies import SecretShareStrategy


def client_fn(context):
    rows = pd.read_csv(context.node_config["data"])
    features, labels = rows[["age"]].to_numpy("f4") / 50 - 1, rows["diabetes"].to_numpy("f4")
    settings = {"epsilon": 0.5, "rounds": 1, "public_size": 1700}
    return DPClient(
        torch.nn.Linear(1, 1), features, labels, context=context, **settings
    ).to_client()


client = ClientApp(client_fn=client_fn, mods=[secure_mod])
server = ServerApp()


@server.main()
def main(grid, context):
    strategy = SecretShareStrategy(FedAvg(fraction_evaluate=0))
    result = strategy.start(grid, ArrayRecord(torch.nn.Linear(1, 1).state_dict()), 1)
    np.save(context.run_config["out"], result.arrays["weight"].numpy())

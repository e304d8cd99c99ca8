"""Ten rounds of plain FedAvg on the demo's logistic model, as a Flower user would write them."""

import pandas as pd
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

FEATURES, ROUNDS, STEPS, SITES = 12, 10, 5, 5

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    rows = pd.read_csv(context.run_config["data"])[
        int(context.node_config["partition-id"]) :: SITES
    ]
    labels = torch.tensor(rows.pop("diabetes").to_numpy("f4"))
    features = torch.tensor(((rows - rows.mean()) / rows.std()).fillna(0).to_numpy("f4"))
    model = torch.nn.Linear(FEATURES, 1)
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.BCEWithLogitsLoss()(model(features)[:, 0], labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=SITES, min_available_nodes=SITES)
    result = strategy.start(grid, ArrayRecord(torch.nn.Linear(FEATURES, 1).state_dict()), ROUNDS)
    torch.save(result.arrays.to_torch_state_dict(), str(context.run_config["out"]))

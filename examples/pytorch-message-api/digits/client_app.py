"""A site."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.data import TensorDataset

from digits.task import fit, load_site, make_model, score
from flower_secure.clients import secure_mod

app = ClientApp(mods=[secure_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    model, (training, _) = received_model(message), own_data(context)
    fit(model, training)
    metrics = MetricRecord({"num-examples": len(training)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, (_, test) = received_model(message), own_data(context)
    metrics = MetricRecord({"num-examples": len(test), **score(model, test)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def received_model(message: Message) -> nn.Module:
    model = make_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return model


def own_data(context: Context) -> tuple[TensorDataset, TensorDataset]:
    config = context.node_config
    return load_site(int(config["partition-id"]), int(config["num-partitions"]))

"""A hospital."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flower_secure.clients import secure_mod
from readmission.task import fit, load_patients

app = ClientApp(mods=[secure_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    features, outcomes = load_patients(int(context.node_config["partition-id"]))
    (weights,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    content = RecordDict()
    content["arrays"] = ArrayRecord([fit(weights, features, outcomes)])
    content["metrics"] = MetricRecord({"num-examples": len(outcomes)})
    return Message(content, reply_to=message)

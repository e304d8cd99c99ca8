"""FedBN: BatchNorm stays at each site, whose scanner or lab has a scale of its own.

The coordinator is plain FedAvg.
"""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict

from algorithms.task import make_model, tensors, train

_NORM = "1."


def reply(message: Message, context: Context) -> RecordDict:
    model, kept = make_model(with_norm=True), context.state.get("norm", ArrayRecord())
    model.load_state_dict(tensors(message.content["arrays"]) | tensors(kept), strict=False)
    rows, _, loss = train(model, context)
    shared = dict(model.state_dict())
    own = {name: shared.pop(name) for name in list(shared) if name.startswith(_NORM)}
    context.state["norm"] = ArrayRecord(own)
    metrics = MetricRecord({"num-examples": rows, "loss": loss})
    return RecordDict({"arrays": ArrayRecord(shared), "metrics": metrics})

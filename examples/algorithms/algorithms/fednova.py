"""FedNova: a site that takes more steps does not get more say."""

from collections.abc import Iterable
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from algorithms.task import make_model, tensors, train


def reply(message: Message, context: Context) -> RecordDict:
    """Send the model after one mean step, since the coordinator cannot divide one site's change."""
    (model := make_model()).load_state_dict(start := tensors(message.content["arrays"]))
    rows, steps, loss = train(model, context)
    stepped = {
        name: start[name] + (end - start[name]) / steps for name, end in model.state_dict().items()
    }
    metrics = MetricRecord({"num-examples": rows, "steps": steps, "loss": loss})
    return RecordDict({"arrays": ArrayRecord(stepped), "metrics": metrics})


class FedNova(FedAvg):
    """Takes the mean step as often as the sites did on average."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.start_of_round = tensors(arrays)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        stepped, metrics = super().aggregate_train(server_round, replies)
        if stepped is None or metrics is None:
            return None, None
        start, steps = self.start_of_round, cast(float, metrics["steps"])
        moved = {
            name: start[name] + steps * (end - start[name])
            for name, end in tensors(stepped).items()
        }
        return ArrayRecord(moved), metrics

"""SCAFFOLD: each step is corrected by how far the site's gradients lie from everyone's."""

from collections.abc import Iterable
from typing import cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from algorithms.task import RATE, Tensors, make_model, tensors, train


def reply(message: Message, context: Context) -> RecordDict:
    start, shared = tensors(message.content["arrays"]), tensors(message.content["variate"])
    own = tensors(context.state["variate"]) if "variate" in context.state else _zeros(start)
    (model := make_model()).load_state_dict(start)
    _, steps, loss = train(model, context, {name: shared[name] - own[name] for name in start})
    end = model.state_dict()
    change = {name: (start[name] - end[name]) / (steps * RATE) - shared[name] for name in start}
    context.state["variate"] = ArrayRecord({name: own[name] + change[name] for name in start})
    metrics = MetricRecord({"num-examples": 1, "loss": loss})
    return RecordDict(
        {"arrays": ArrayRecord(end), "variate": ArrayRecord(change), "metrics": metrics}
    )


class Scaffold(FedAvg):
    """Keeps the shared control variate."""

    variate: Tensors | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.variate = self.variate or _zeros(tensors(arrays))
        self.sites = len(list(grid.get_node_ids()))
        messages = list(super().configure_train(server_round, arrays, config, grid))
        for message in messages:
            message.content["variate"] = ArrayRecord(self.variate)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        changes = [
            RecordDict({"variate": each.content.pop("variate"), "metrics": each.content["metrics"]})
            for each in replies
            if each.has_content()
        ]
        if changes and self.variate:
            # The weights add up to the number of sites in the round. A count of replies gives 1.
            counted = sum(cast(int, each["metrics"]["num-examples"]) for each in changes)
            for name, mean in tensors(aggregate_arrayrecords(changes, "num-examples")).items():
                self.variate[name] += counted / self.sites * mean
        return super().aggregate_train(server_round, replies)


def _zeros(like: Tensors) -> Tensors:
    return {name: torch.zeros_like(values) for name, values in like.items()}

"""Who takes part in a round: the coordinator's sample, and the sites that are made to drop out."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from flower_secure.flower import envelope
from flower_secure.flower.records import to_model, to_record
from flower_secure.protocol.sizing import Risks
from flower_secure.simulations.models.table_recipe import Memory, Steering
from flower_secure.sums.round import RoundReport


class FedAvgInTurns(FedAvg):
    """FedAvg that samples at random among the sites that have had the fewest turns.

    A site's noise must cover the most turns that it can get. Sampled independently, that would
    be every round. With a `steering`, that decides what is sent, and what the mean comes to.
    """

    def __init__(self, cohort_size: int, steering: Steering | None = None) -> None:
        # The coordinator scores the model on its test rows, so the sites evaluate nothing.
        super().__init__(fraction_evaluate=0.0)
        self.cohort_size = cohort_size
        self._turns: Counter[int] = Counter()
        self._steering, self._memory = steering, Memory()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = list(grid.get_node_ids())
        random.shuffle(nodes)
        cohort = sorted(nodes, key=self._turns.__getitem__)[: self.cohort_size]
        self._turns.update(cohort)
        config["server-round"] = server_round
        if self._steering is not None:
            weights, keys = self._steering.ask(self._memory, server_round, to_model(arrays))
            arrays, config = to_record(weights), ConfigRecord({**config, **keys})
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, node, MessageType.TRAIN) for node in cohort]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        mean, metrics = super().aggregate_train(server_round, replies)
        if mean is None or self._steering is None:
            return mean, metrics
        # A secure sum comes as one reply, beside an error for each site that is not in it.
        contents = [reply.content for reply in replies if reply.has_content()]
        weight = sum(cast(float, each["metrics"][self.weighted_by_key]) for each in contents)
        sites = self.cohort_size - len(replies) + len(contents)
        weights, found = self._steering.conclude(
            self._memory, server_round, to_model(mean), weight, sites
        )
        return to_record(weights), MetricRecord({**(metrics or {}), **found})


class DroppingGrid:
    """As much of a grid as a strategy uses, which cuts off a share of each round's cohort.

    They fall silent when the model is sent. The others have then begun to mask for them, which
    is the case that costs a protocol most.
    """

    def __init__(self, grid: Grid, share: float, reports: Sequence[RoundReport]) -> None:
        self.run, self.get_node_ids = grid.run, grid.get_node_ids
        self._grid, self._risks, self._reports = grid, Risks(dropout=share), reports
        self._gone: dict[int, set[int]] = {}

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages, report = list(messages), self._reports[-1]
        if report.round not in self._gone and any(map(_carries_model, messages)):
            count, _ = self._risks.counts(len(report.cohort))
            self._gone[report.round] = set(random.sample(report.cohort, count))
        gone = self._gone.get(report.round, ())
        arriving = [message for message in messages if message.metadata.dst_node_id not in gone]
        return self._grid.send_and_receive(arriving, timeout=timeout)


def _carries_model(message: Message) -> bool:
    request = envelope.read_request(message.content)
    return request is None or bool(request.task.array_records)

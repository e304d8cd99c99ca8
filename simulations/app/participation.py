"""Who takes part in a round: the coordinator's sample, and the sites that are made to drop out."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from flower_secure.flower import envelope
from flower_secure.protocol.sizing import Risks
from flower_secure.sums.report import RoundReport


class FedAvgInTurns(FedAvg):
    """FedAvg that samples at random among the sites that have had the fewest turns.

    A site's noise must cover the most turns that it can get. Sampled independently, that would
    be every round.
    """

    def __init__(self, cohort_size: int) -> None:
        # The coordinator scores the model on its test rows, so the sites evaluate nothing.
        super().__init__(fraction_evaluate=0.0)
        self.cohort_size = cohort_size
        self._turns: Counter[int] = Counter()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = list(grid.get_node_ids())
        random.shuffle(nodes)
        cohort = sorted(nodes, key=self._turns.__getitem__)[: self.cohort_size]
        self._turns.update(cohort)
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, node, MessageType.TRAIN) for node in cohort]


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

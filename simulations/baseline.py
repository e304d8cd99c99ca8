"""Plain FedAvg, for comparison: the coordinator sees every update."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from flower_secure.errors import RoundError
from flower_secure.rounds.report import RoundReport


class PlainFedAvg(FedAvg):
    """FedAvg that keeps a report of each round, and stops when no site replies."""

    def __init__(self) -> None:
        super().__init__(fraction_evaluate=0.0)
        self.reports: list[RoundReport] = []

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        requests = list(super().configure_train(server_round, arrays, config, grid))
        cohort = tuple(request.metadata.dst_node_id for request in requests)
        self.reports.append(RoundReport(server_round, "train", cohort, exchanges=1))
        return requests

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is None:
            raise RoundError("too-few-sites", f"no site sent an update in round {server_round}")
        report = self.reports[-1]
        updates = {r.metadata.src_node_id: r.content for r in replies if r.has_content()}
        report.counted = tuple(updates)
        report.bytes_up = {
            node: sum(record.count_bytes() for record in update.values())
            for node, update in updates.items()
        }
        report.public = {node: _dp_settings(update) for node, update in updates.items()}
        return arrays, metrics


def _dp_settings(update: RecordDict) -> dict[str, float]:
    return {
        key: value
        for key, value in update.metric_records["metrics"].items()
        if key.startswith("dp-") and not isinstance(value, list)
    }

"""Plain FedAvg, for comparison: the coordinator sees every update."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from flower_secure.errors import RoundError
from flower_secure.flower.records import to_model
from flower_secure.strategies.membership import Auditing
from flower_secure.sums.round import RoundReport
from flower_secure.training.strategy import FedAvgInTurns
from flower_secure.training.table_recipe import Steering

TRAIN_SECONDS = "train-seconds"


class PlainFedAvg(FedAvgInTurns):
    """FedAvg that keeps a report of each round, and stops when no site replies."""

    def __init__(
        self, cohort_size: int, audit_log: Path | None = None, steering: Steering | None = None
    ) -> None:
        super().__init__(cohort_size, steering)
        self.reports: list[RoundReport] = []
        self._started = 0.0
        self._auditing = Auditing(audit_log)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._started = time.perf_counter()
        self._audit, self._sent = self._auditing.log(grid.run.run_id, None), to_model(arrays)
        requests = list(super().configure_train(server_round, arrays, config, grid))
        sent = {each.metadata.dst_node_id: _count_bytes(each.content) for each in requests}
        size = 4 * sum(array.numpy().size for array in arrays.values())
        self.reports.append(
            RoundReport(server_round, "train", tuple(sent), size, exchanges=1, bytes_down=sent)
        )
        return requests

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        received = time.perf_counter()
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is None:
            self._audit.outcome(self.reports[-1], [], {}, (self._sent, None), "too-few-sites")
            raise RoundError("too-few-sites", f"no site sent an update in round {server_round}")
        report, done = self.reports[-1], time.perf_counter()
        updates = {r.metadata.src_node_id: r.content for r in replies if r.has_content()}
        report.counted = tuple(updates)
        report.bytes_up = {node: _count_bytes(update) for node, update in updates.items()}
        up, down = sum(report.bytes_up.values()), sum(report.bytes_down.values())
        report.traffic = {"train": {"up": up, "down": down}}
        report.public = {node: _dp_settings(update) for node, update in updates.items()}
        training = (cast(float, update["metrics"][TRAIN_SECONDS]) for update in updates.values())
        report.seconds = {
            "train": max(training),
            "sum": done - received,
            "total": done - self._started,
        }
        self._audit.outcome(report, [], {}, (self._sent, to_model(arrays)), None)
        return arrays, metrics


def _count_bytes(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())


def _dp_settings(update: RecordDict) -> dict[str, float]:
    return {
        key: value
        for key, value in update.metric_records["metrics"].items()
        if key.startswith("dp-") and not isinstance(value, list)
    }

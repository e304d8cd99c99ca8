"""Rounds of averaging in one process with no Flower, for measuring."""

from collections.abc import Mapping, Sequence
from typing import Any

from flower_secure.averaging.coordinator import AveragingCoordinator
from flower_secure.averaging.layout import AveragingOptions
from flower_secure.averaging.mean import Mean
from flower_secure.averaging.site import SUM_KINDS
from flower_secure.encoding.model import Model
from flower_secure.protocol.base import CoordinatorProtocol
from flower_secure.sums.in_process import InProcess
from flower_secure.sums.messages import TRAIN
from flower_secure.sums.site import Result


class InMemory(InProcess):
    """Runs rounds in which each site's result is given."""

    kinds = SUM_KINDS
    coordinator: AveragingCoordinator

    def __init__(self, protocol: CoordinatorProtocol[Any], options: AveragingOptions) -> None:
        super().__init__(AveragingCoordinator(protocol, options))

    def average(
        self, model: Model, results: Sequence[Result] | Mapping[int, Result], purpose: str = TRAIN
    ) -> Mean:
        """Run a round. The sites of a list of results count from 1."""
        self._given = results if isinstance(results, Mapping) else dict(enumerate(results, 1))
        return self._carry(self.coordinator.average(self._call(model, purpose), model))

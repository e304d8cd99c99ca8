"""The real coordinator and real sites, joined in one process with no Flower, for measuring."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from flower_secure.averaging.coordinator import Coordinator
from flower_secure.averaging.mean import Mean
from flower_secure.averaging.options import AveragingOptions
from flower_secure.averaging.site import Site
from flower_secure.averaging.update import Result, Task
from flower_secure.encoding.model import Model
from flower_secure.protocol.base import CoordinatorProtocol, Memory
from flower_secure.protocol.wire import Frame
from flower_secure.sums.messages import TRAIN
from flower_secure.sums.report import RoundReport
from flower_secure.sums.rules import SiteRules

RUN = 1


class InMemory:
    """Runs rounds in which each site's result is given.

    After a round, `site_seconds` has one entry for each exchange, with each site's CPU time, and
    `coordinator_seconds` is the coordinator's.
    """

    def __init__(self, protocol: CoordinatorProtocol[Any], settings: AveragingOptions) -> None:
        self.coordinator = Coordinator(protocol, settings)
        self.memories: defaultdict[int, Memory] = defaultdict(dict)
        self.round = 0
        self.site_seconds: list[dict[int, float]] = []
        self.coordinator_seconds = 0.0
        self.bytes_up: list[Counter[int]] = []
        """One entry for each exchange."""

    @property
    def report(self) -> RoundReport:
        """The last round's report."""
        return self.coordinator.reports[-1]

    def average(
        self, model: Model, results: Sequence[Result] | Mapping[int, Result], purpose: str = TRAIN
    ) -> Mean:
        """Run a round. The sites of a list of results count from 1."""
        self._results = results if isinstance(results, Mapping) else dict(enumerate(results, 1))
        self.model, self._purpose = model, purpose
        self.round += 1
        self.site_seconds, self.bytes_up = [], []
        cohort = list(self._results)
        steps = self.coordinator.average(
            RUN, self.round, purpose, cohort, model, {*cohort, *self.memories}
        )
        started = time.process_time()
        try:
            exchange = next(steps)
            while True:
                exchange = steps.send(self._exchange(exchange.frames))
        except StopIteration as done:
            at_sites = sum(sum(seconds.values()) for seconds in self.site_seconds)
            self.coordinator_seconds = time.process_time() - started - at_sites
            mean: Mean = done.value
            return mean

    def site(self, site: int) -> Site:
        """Make a site anew around its memory, as the mod does for each message."""
        return Site(RUN, site, self.memories[site], SiteRules())

    def work(self, site: int) -> Result:
        """Stand in for a site's training."""
        return self._results[site]

    def deliver(self, site: int, frame: Frame) -> bytes:
        """Hand a request to a site."""
        task = Task(self._purpose, self.model, lambda: self.work(site))
        return self.site(site).handle(frame, task)

    def transmit(self, site: int, frame: bytes) -> Sequence[Frame]:
        """Stand in for the network: return the replies that arrive."""
        return [self.deliver(site, frame)]

    def _exchange(self, frames: Mapping[int, bytes]) -> list[tuple[int, Frame]]:
        replies = []
        self.site_seconds.append({})
        self.bytes_up.append(Counter())
        for site, frame in frames.items():
            started = time.process_time()
            arrived = self.transmit(site, frame)
            self.site_seconds[-1][site] = time.process_time() - started
            self.bytes_up[-1][site] = sum(map(len, arrived))
            replies += [(site, reply) for reply in arrived]
        return replies

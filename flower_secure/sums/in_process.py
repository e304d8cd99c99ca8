"""The real coordinator and real sites, joined in one process with no Flower."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from flower_secure.encoding.model import Model
from flower_secure.protocol.base import Memory
from flower_secure.protocol.link import Outcome, Steps
from flower_secure.protocol.wire import Frame
from flower_secure.sums import handoff
from flower_secure.sums.bounded.coordinator import add_up
from flower_secure.sums.bounded.inquiry import Ask, Execution, Inquiry, Respondent, Sum
from flower_secure.sums.bounded.site import BoundedWork
from flower_secure.sums.coordinator import Call, Coordinator
from flower_secure.sums.messages import QUERY
from flower_secure.sums.round import RoundReport
from flower_secure.sums.rules import SiteRules
from flower_secure.sums.site import Result, Site, Task, Work

RUN = 1


class InProcess:
    """Runs rounds in which each site's result, or its rows, are given.

    After a round, `site_seconds` has one entry for each exchange, with each site's CPU time, and
    `coordinator_seconds` is the coordinator's.
    """

    kinds: ClassVar[Sequence[type[Work[Any]]]] = (BoundedWork,)

    def __init__(self, coordinator: Coordinator, run: int = RUN) -> None:
        self.coordinator, self.run = coordinator, run
        self.rules: dict[int, SiteRules] = {}
        """Those of the sites that have any."""
        self.memories: defaultdict[int, Memory] = defaultdict(dict)
        self.round = 0
        self._given: Mapping[int, Result | Respondent] = {}
        self.site_seconds: list[dict[int, float]] = []
        self.coordinator_seconds = 0.0
        self.bytes_up: list[Counter[int]] = []
        """One entry for each exchange."""

    @property
    def report(self) -> RoundReport:
        """The last round's report."""
        return self.coordinator.reports[-1]

    def add_up(
        self,
        respondents: Sequence[Respondent],
        inquiry: Inquiry,
        execution: Execution,
        asks: Sequence[Ask],
    ) -> list[Sum]:
        """Run a bounded sum of sites that count from 1."""
        self._given = dict(enumerate(respondents, 1))
        call = self._call({}, QUERY)
        return self._carry(add_up(self.coordinator, call, inquiry, execution, asks))

    def site(self, site: int) -> Site:
        """Make a site anew around its memory, as the mod does for each message."""
        rules = self.rules.get(site, SiteRules())
        return Site(self.run, site, self.memories[site], rules, self.kinds)

    def work(self, site: int) -> Result:
        """Stand in for a site's training."""
        if isinstance(given := self._given[site], Result):
            return given
        if (offer := handoff.current()) is not None:
            offer.respondent = given
        return Result(1)

    def deliver(self, site: int, frame: Frame) -> bytes:
        """Hand a request to a site."""
        task = Task(self._purpose, self.model, lambda: self.work(site))
        return self.site(site).handle(frame, task)

    def transmit(self, site: int, frame: bytes) -> Sequence[Frame]:
        """Stand in for the network: return the replies that arrive."""
        return [self.deliver(site, frame)]

    def _call(self, model: Model, purpose: str) -> Call:
        self.model, self._purpose = model, purpose
        self.round += 1
        cohort = list(self._given)
        return Call(self.run, self.round, purpose, cohort, {*cohort, *self.memories})

    def _carry(self, steps: Steps[Outcome]) -> Outcome:
        self.site_seconds, self.bytes_up = [], []
        started = time.process_time()
        try:
            exchange = next(steps)
            while True:
                exchange = steps.send(self._exchange(exchange.frames))
        except StopIteration as done:
            at_sites = sum(sum(seconds.values()) for seconds in self.site_seconds)
            self.coordinator_seconds = time.process_time() - started - at_sites
            outcome: Outcome = done.value
            return outcome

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

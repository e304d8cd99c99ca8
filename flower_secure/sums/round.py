"""The steps that every sum takes at the coordinator: plan, collect, open."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flower_secure.protocol import wire
from flower_secure.protocol.base import CoordinatorProtocol, Directory
from flower_secure.protocol.link import Link, Steps
from flower_secure.protocol.messages import Plan, SumId
from flower_secure.protocol.summing import open_sum, require_sites
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Message
from flower_secure.sums.messages import (
    DP_SETTINGS,
    Contribute,
    Contribution,
    HandedOver,
    HandOver,
    Parcel,
)
from flower_secure.sums.report import RoundReport


@dataclass
class Round:
    """One round, after its keys are set up.

    `cohort` has the full members that are present, of the `sampled` that were asked.
    """

    protocol: CoordinatorProtocol[Any]
    link: Link
    directory: Directory
    report: RoundReport
    sum_id: SumId
    min_sites: int
    cohort: Sequence[int]
    light: Sequence[int]
    sampled: int

    def __post_init__(self) -> None:
        self._parcels: defaultdict[int, list[Parcel]] = defaultdict(list)
        self._routes: dict[int, int] = {}

    def gather_parcels(self, layout: Message) -> Steps[None]:
        """Have the light sites do their work, which the next `collect` takes to their relays."""
        by_name = {self.directory[site].name: self.directory[site] for site in self.cohort}
        requests, written = {}, wire.encode(layout)
        for site in self.light:
            signed = self.directory[site].credentials
            if signed is not None and signed.relay in by_name:
                relay = by_name[signed.relay]
                requests[site] = HandOver(sum_id=self.sum_id, layout=written, relay=relay)
            else:
                self.link.failures[site] = "no-relay"
        if requests:
            replies = yield from self.link.ask(requests, HandedOver, with_task=True)
            for site, reply in replies.items():
                self._routes[site] = requests[site].relay.site
                self._parcels[self._routes[site]].append(reply.parcel)
                self._note_settings(site, reply.dp_settings)

    def least_of(self, cohort: Sequence[int]) -> int:
        """Return the fewest of these sites whose sum may be opened, if there are so many."""
        min_sites = max(self.min_sites, self.protocol.least_sites(len(cohort), self.sampled))
        require_sites(self.link, len(cohort), min_sites)
        return min_sites

    def plan(
        self,
        sum_id: SumId,
        cohort: Sequence[int],
        length: int,
        bits: int,
        layout: Message,
        wide: int = 0,
    ) -> Plan:
        """Write down all that is public about a sum."""
        sites, pinned = tuple(sorted(cohort)), self.protocol.consortium is not None
        return Plan(
            sum_id=sum_id,
            cohort=sites,
            min_sites=self.least_of(cohort),
            length=length,
            bits=bits,
            wide=wide,
            protocol=self.protocol.name,
            terms=wire.encode(self.protocol.terms(len(cohort), self.sampled)),
            layout=wire.encode(layout),
            identities=tuple(self.directory[site] for site in sites if pinned),
        )

    def collect(self, plan: Plan) -> Steps[dict[int, Contribution]]:
        """Ask the plan's sites for their shares, and take in what the replies say in clear."""
        briefs = self.protocol.briefs(plan, self.directory)
        requests = {
            site: Contribute(
                plan=plan, brief=briefs[site], parcels=tuple(self._parcels.pop(site, ()))
            )
            for site in plan.cohort
        }
        replies = yield from self.link.ask(requests, Contribution, with_task=True)
        if replies:
            self.link.seconds["train"] += max(each.train_seconds for each in replies.values())
            self.link.seconds["protect"] += max(each.protect_seconds for each in replies.values())
        for site, reply in replies.items():
            self._note_settings(site, reply.dp_settings)
            self.report.relays |= {
                light: site for light in reply.relayed if self._routes.get(light) == site
            }
        for light, relay in self._routes.items():
            if relay in replies and light not in self.report.relays:
                self.link.failures[light] = "not-relayed"
        return replies

    def open(
        self, plan: Plan, replies: Mapping[int, Contribution]
    ) -> Steps[tuple[Values, tuple[int, ...]]]:
        """Return the checked sum, and the sites that are in it."""
        shares = {}
        for site, reply in replies.items():
            if reply.share is None:
                self.link.failures[site] = "does-not-fit"
            else:
                shares[site] = reply.share
        return (yield from open_sum(self.protocol, self.link, plan, shares))

    def count(self, summed: Sequence[int]) -> None:
        """Report these sites, and those that they relayed, as in the round's result."""
        relayed = (light for light, relay in self.report.relays.items() if relay in summed)
        self.report.counted = tuple(dict.fromkeys([*summed, *relayed]))

    def _note_settings(self, site: int, values: Sequence[float | None]) -> None:
        settings = zip(DP_SETTINGS, values, strict=True)
        if public := {name: value for name, value in settings if value is not None}:
            self.report.public[site] = public

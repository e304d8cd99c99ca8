"""One round at the coordinator: the steps of every sum (plan, collect, open), and its report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flower_secure.protocol import wire
from flower_secure.protocol.base import CoordinatorProtocol, Directory, open_sum, require_sites
from flower_secure.protocol.link import SLOW, Link, Steps
from flower_secure.protocol.messages import MAX_BITS, EarlierSpend, Plan, SumId
from flower_secure.protocol.values import Values
from flower_secure.protocol.wire import Message
from flower_secure.sums.messages import (
    DP_SETTINGS,
    OUTLIER,
    Contribute,
    Contribution,
    HandedOver,
    HandOver,
    Parcel,
)


@dataclass
class RoundReport:
    """Who took part in one round's training or evaluation, and what it cost.

    Attributes
    ----------
    round, purpose
        The round's number, and "train" or "evaluate".
    cohort, counted
        The node ids that were sampled, and those whose work is in the mean.
    left_out
        A code for each of the others.
    faults
        The latest code of every node that failed at some point, counted or not. A key holder
        whose part was wrong has "wrong-share".
    names
        At the pinned level, each node's name in the roster.
    relays
        For each light site whose work a relay took in, that relay's node id.
    error
        Why nothing was opened, or None.
    exchanges
        How many times the coordinator waited for sites.
    bytes_up, bytes_down
        By node id. Down includes the global model.
    model_bytes
        The model's size as float32.
    seconds
        By phase. "train" and "protect" are the slowest site's. "setup", "sum", "open" and
        "total" are measured at the coordinator.
    public
        Each site's DP settings, by node id.
    shared
        What each site chose to send in clear, by node id.
    traffic
        All sites' bytes "up" and "down", by phase. "train" has the exchanges that carry the model
        and the contributions, "setup" those before them, and "open" those after.
    most_spent
        The highest `epsilon`, with its `delta`, that any site has reported in the run.
    weight, is_dominated
        The mean's total weight, and whether a training's counts show that one site weighs over
        ten times all the others together.
    """

    round: int
    purpose: str
    cohort: tuple[int, ...]
    model_bytes: int = 0
    counted: tuple[int, ...] = ()
    left_out: Mapping[int, str] = field(default_factory=dict)
    faults: Mapping[int, str] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)
    relays: dict[int, int] = field(default_factory=dict)
    error: str | None = None
    exchanges: int = 0
    bytes_up: Mapping[int, int] = field(default_factory=dict)
    bytes_down: Mapping[int, int] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict)
    public: dict[int, dict[str, float]] = field(default_factory=dict)
    shared: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    traffic: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    most_spent: EarlierSpend = field(default_factory=EarlierSpend)
    weight: float = 0
    is_dominated: bool = False

    def metrics(self) -> dict[str, float]:
        """Return the figures that a strategy adds to the round's metrics."""
        up = sum(self.bytes_up.values())
        figures: dict[str, float] = {
            "secure-sites": len(self.counted),
            "secure-weight": float(self.weight),
            "secure-exchanges": self.exchanges,
            "secure-bytes-up": up,
            "secure-bytes-down": sum(self.bytes_down.values()),
            **{f"secure-seconds-{phase}": seconds for phase, seconds in self.seconds.items()},
        }
        if self.purpose == "train" and self.model_bytes and self.counted:
            figures["secure-expansion"] = up / len(self.counted) / self.model_bytes
        # The site that has spent the most may have missed this round.
        most = self.most_spent
        earlier = {"dp-epsilon": most.epsilon, "dp-delta": most.delta if most.epsilon else 0.0}
        for name, least in earlier.items():
            if values := [site[name] for site in self.public.values() if name in site]:
                figures[name] = max(*values, least)
        return figures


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
        if not self.light:
            return
        # Relays may be lost in pairing, which must show before a light site is charged.
        ready = yield from self._briefs(self.plan(self.sum_id, self.cohort, 0, MAX_BITS, layout))
        by_name = {self.directory[site].name: self.directory[site] for site in ready}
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
        briefs = yield from self._briefs(plan)
        requests = {
            site: Contribute(plan=plan, brief=brief, parcels=tuple(self._parcels.pop(site, ())))
            for site, brief in briefs.items()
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
                self.link.failures[site] = OUTLIER if reply.is_outlier else "does-not-fit"
            else:
                shares[site] = reply.share
        failures = self.link.failures
        left_out = {site: code for site, code in failures.items() if site not in shares}
        try:
            return (yield from open_sum(self.protocol, self.link, plan, shares))
        finally:
            # A key holder is asked though it is left out. Its being late must not hide why it is.
            failures |= {site: code for site, code in left_out.items() if failures[site] == SLOW}

    def count(self, summed: Sequence[int]) -> None:
        """Report these sites, and those that they relayed, as in the round's result."""
        relayed = (light for light, relay in self.report.relays.items() if relay in summed)
        self.report.counted = tuple(dict.fromkeys([*summed, *relayed]))

    def _briefs(self, plan: Plan) -> Steps[Mapping[int, bytes]]:
        with self.link.timing("setup"):
            briefs = yield from self.protocol.briefs(self.link, plan, self.directory)
        require_sites(self.link, len(briefs), plan.min_sites)
        return briefs

    def _note_settings(self, site: int, values: Sequence[float | None]) -> None:
        settings = zip(DP_SETTINGS, values, strict=True)
        if public := {name: value for name, value in settings if value is not None}:
            self.report.public[site] = public

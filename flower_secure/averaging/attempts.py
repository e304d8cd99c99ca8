"""The sums of one round: usually one, and a second attempt when a site does not fit."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flower_secure.averaging.mean import EarlierRounds, Mean, read_mean
from flower_secure.averaging.noise_grid import public_grid
from flower_secure.averaging.options import AveragingOptions
from flower_secure.averaging.vector import Vector
from flower_secure.crypto.ring import Integers
from flower_secure.encoding.model import Model, model_digest
from flower_secure.encoding.ranges import Magnitudes, Scaling, coarse_grid, precise_grid
from flower_secure.errors import SettingError
from flower_secure.protocol import wire
from flower_secure.protocol.base import CoordinatorProtocol, Directory
from flower_secure.protocol.link import NO_REPLY, Link, Steps
from flower_secure.protocol.messages import Plan, SumId, site_limit
from flower_secure.protocol.summing import open_sum, require_sites
from flower_secure.sums.messages import (
    DP_SETTINGS,
    RANGES,
    TRAIN,
    Contribute,
    Contribution,
    HandedOver,
    HandOver,
    Layout,
    Parcel,
)
from flower_secure.sums.report import RoundReport

_log = logging.getLogger("flwr.secure")


@dataclass(frozen=True)
class _Attempt:
    plan: Plan
    vector: Vector
    replies: Mapping[int, Contribution]


@dataclass
class Averaging:
    """One round, after its keys are set up."""

    protocol: CoordinatorProtocol[Any]
    settings: AveragingOptions
    earlier: EarlierRounds
    link: Link
    directory: Directory
    report: RoundReport
    sum_id: SumId
    min_sites: int
    model: Model
    instructions: bytes

    def __post_init__(self) -> None:
        noise = self.settings.noise if self.sum_id.purpose == TRAIN else None
        self._noise = None if noise is None else noise.terms(self.sum_id.round)
        self._layout = Layout(
            model=model_digest(self.model),
            instructions=self.instructions,
            totals=tuple(self.settings.total_metrics),
            keep=self.settings.keep,
            noise=self._noise,
        )
        self._parcels: defaultdict[int, list[Parcel]] = defaultdict(list)
        self._routes: dict[int, int] = {}

    def run(self, cohort: Sequence[int], light: Sequence[int]) -> Steps[Mean]:
        """Collect the work of the cohort and of its light sites, and open the sum."""
        sum_id, known = self.sum_id, self.earlier.magnitudes
        yield from self._gather_parcels(cohort, light)
        if self._layout.has_public_ranges:
            return (yield from self._open_mean((yield from self._collect(sum_id, cohort))))
        purpose = sum_id.purpose
        unsettled = purpose == TRAIN and (known is None or len(known.bounds) != len(self.model))
        if not unsettled:
            attempt = yield from self._collect(sum_id, cohort)
            unsettled = not all(reply.in_range for reply in attempt.replies.values())
            if not unsettled and attempt.vector.layout.metrics == self.earlier.metrics[purpose]:
                return (yield from self._open_mean(attempt))
            cohort = list(attempt.replies)
            sum_id = sum_id.model_copy(update={"attempt": 1})
            del attempt
        if unsettled:
            cohort = yield from self._settle_ranges(sum_id, cohort)
        return (yield from self._open_mean((yield from self._collect(sum_id, cohort))))

    def _settle_ranges(self, sum_id: SumId, cohort: Sequence[int]) -> Steps[Sequence[int]]:
        """Open the counts of magnitudes, and return the sites to go on with."""
        attempt = yield from self._collect(sum_id.model_copy(update={"purpose": RANGES}), cohort)
        counts, counted = yield from self._open(attempt)
        self.earlier.magnitudes = Magnitudes.read(counts)
        # Waiting again for a site that has just gone silent would cost another timeout.
        answering = [site for site in counted if self.link.failures.get(site) != NO_REPLY]
        return answering if len(answering) >= attempt.plan.min_sites else counted

    def _gather_parcels(self, cohort: Sequence[int], light: Sequence[int]) -> Steps[None]:
        by_name = {self.directory[site].name: self.directory[site] for site in cohort}
        requests = {}
        for site in light:
            signed = self.directory[site].credentials
            if signed is not None and signed.relay in by_name:
                relay = by_name[signed.relay]
                requests[site] = HandOver(sum_id=self.sum_id, layout=self._layout, relay=relay)
            else:
                self.link.failures[site] = "no-relay"
        if requests:
            replies = yield from self.link.ask(requests, HandedOver, with_task=True)
            for site, reply in replies.items():
                self._routes[site] = requests[site].relay.site
                self._parcels[self._routes[site]].append(reply.parcel)
                self._note_settings(site, reply.dp_settings)

    def _collect(self, sum_id: SumId, cohort: Sequence[int]) -> Steps[_Attempt]:
        purpose = sum_id.purpose
        min_sites = max(self.min_sites, self.protocol.least_sites(len(cohort)))
        require_sites(self.link, len(cohort), min_sites)
        grid = self._grid(purpose, len(cohort), min_sites)
        metrics = () if purpose == RANGES else self.earlier.metrics.get(purpose, ())
        varying = {
            "ranges": grid.ranges,
            "least_weight": grid.least_weight,
            "unbiased": self.settings.bits is not None,
            "metrics": metrics,
        }
        layout, sites = self._layout.model_copy(update=varying), tuple(sorted(cohort))
        pinned = self.protocol.consortium is not None
        vector = Vector(sum_id, self.model, layout, site_limit(grid.bits, len(cohort)))
        plan = Plan(
            sum_id=sum_id,
            cohort=sites,
            min_sites=min_sites,
            length=vector.length,
            bits=grid.bits,
            protocol=self.protocol.name,
            terms=wire.encode(self.protocol.terms(len(cohort))),
            layout=wire.encode(layout),
            identities=tuple(self.directory[site] for site in sites if pinned),
        )
        briefs = self.protocol.briefs(plan, self.directory)
        requests = {
            site: Contribute(
                plan=plan, brief=briefs[site], parcels=tuple(self._parcels.pop(site, ()))
            )
            for site in cohort
        }
        replies = yield from self.link.ask(requests, Contribution, with_task=True)
        self._note(TRAIN if purpose == RANGES else purpose, replies)
        require_sites(self.link, len(replies), self.min_sites)
        return _Attempt(plan, vector, replies)

    def _grid(self, purpose: str, sites: int, min_sites: int) -> Scaling:
        usual_bits, most_bits = self.protocol.bit_range(sites)
        seen, noise = self.earlier.magnitudes, self.settings.noise
        if noise is not None and self._noise is not None and noise.mode != "local":
            return public_grid(
                self._noise,
                [tensor.size for tensor in self.model.values()],
                units=noise.most_units,
                sites=sites,
                min_sites=min_sites,
                bit_range=(usual_bits, most_bits),
                site_bits=self.settings.bits,
            )
        if purpose != TRAIN or seen is None:
            return Scaling(usual_bits, ())
        if self.settings.bits is None:
            scales = [self.earlier.scales.get(name, 1.0) for name in self.model]
            errors = [self.protocol.tolerance * scale for scale in scales]
            return precise_grid(seen, errors, sites, usual_bits, most_bits)
        grid = coarse_grid(seen, self.settings.bits, sites)
        if grid.bits > most_bits:
            allowed = f"at most {self.settings.bits - grid.bits + most_bits} for {sites} sites"
            raise SettingError("bits", self.settings.bits, allowed)
        return grid

    def _note(self, purpose: str, replies: Mapping[int, Contribution]) -> None:
        """Take in what the replies say in clear."""
        if not replies:
            return
        self.link.seconds["train"] += max(reply.train_seconds for reply in replies.values())
        self.link.seconds["protect"] += max(reply.protect_seconds for reply in replies.values())
        for site, reply in replies.items():
            self._note_settings(site, reply.dp_settings)
            self.report.relays |= {
                light: site for light in reply.relayed if self._routes.get(light) == site
            }
        # The sum of a metric that one site alone reports would be that site's value.
        offered = [set(reply.metrics) for reply in replies.values()]
        common = set.intersection(*offered)
        self.earlier.metrics[purpose] = tuple(sorted(common, key=lambda shape: shape.name))
        odd = {shape.name for shape in set.union(*offered) - common} - self.earlier.left_behind
        if odd:
            self.earlier.left_behind |= odd
            _log.warning("Metrics that not every site reports are left out: %s.", sorted(odd))

    def _note_settings(self, site: int, values: Sequence[float | None]) -> None:
        settings = zip(DP_SETTINGS, values, strict=True)
        if public := {name: value for name, value in settings if value is not None}:
            self.report.public[site] = public

    def _open(self, attempt: _Attempt) -> Steps[tuple[Integers, tuple[int, ...]]]:
        shares = {}
        for site, reply in attempt.replies.items():
            if reply.share is None:
                self.link.failures[site] = "does-not-fit"
            else:
                shares[site] = reply.share
        return (yield from open_sum(self.protocol, self.link, attempt.plan, shares))

    def _open_mean(self, attempt: _Attempt) -> Steps[Mean]:
        total, counted = yield from self._open(attempt)
        with self.link.timing("open"):
            mean = read_mean(
                attempt.vector,
                total,
                len(counted),
                self.settings,
                self.earlier,
                self.protocol.tolerance,
            )
        relayed = (light for light, relay in self.report.relays.items() if relay in counted)
        self.report.counted = tuple(dict.fromkeys([*counted, *relayed]))
        return mean

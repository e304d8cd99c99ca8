"""The sums of one round: usually one, and a second attempt when a site does not fit."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flower_secure.crypto.ring import Integers
from flower_secure.encoding import fixed_point
from flower_secure.encoding.model import Model, Tensor, model_digest
from flower_secure.encoding.ranges import Grid, Magnitudes, coarse_grid, precise_grid
from flower_secure.errors import RoundError, SettingError
from flower_secure.privacy.handoff import NoiseTerms
from flower_secure.privacy.noise import add_noise
from flower_secure.protocol import wire
from flower_secure.protocol.base import CoordinatorProtocol, Directory
from flower_secure.protocol.link import Link, Steps
from flower_secure.protocol.messages import Plan, SumId, site_limit
from flower_secure.protocol.summing import open_sum, require_sites
from flower_secure.rounds.messages import (
    DP_SETTINGS,
    RANGES,
    TRAIN,
    Contribute,
    Contribution,
    Layout,
    Metrics,
    MetricShape,
)
from flower_secure.rounds.noise_grid import central_deviation, public_grid
from flower_secure.rounds.report import RoundReport
from flower_secure.rounds.settings import Settings
from flower_secure.rounds.vector import Vector

_log = logging.getLogger("flwr.secure")


@dataclass(frozen=True)
class Mean:
    """A round's result. `tensors` is empty unless the round trained."""

    tensors: dict[str, Tensor]
    weight: float
    metrics: Metrics


@dataclass
class Lessons:
    """What earlier rounds opened, from which the next one is planned."""

    magnitudes: Magnitudes | None = None
    scales: dict[str, float] = field(default_factory=dict)
    """For each tensor, max(1, the largest magnitude in the last mean)."""
    metrics: dict[str, tuple[MetricShape, ...]] = field(default_factory=dict)
    left_behind: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Attempt:
    plan: Plan
    vector: Vector
    replies: Mapping[int, Contribution]


@dataclass
class Averaging:
    """One round, after its keys are set up."""

    protocol: CoordinatorProtocol[Any]
    settings: Settings
    lessons: Lessons
    link: Link
    directory: Directory
    report: RoundReport

    def run(
        self, sum_id: SumId, cohort: Sequence[int], min_sites: int, model: Model
    ) -> Steps[Mean]:
        """Collect the cohort's work, and open its sum."""
        self._min_sites, self._model, self._digest = min_sites, model, model_digest(model)
        purpose, known = sum_id.purpose, self.lessons.magnitudes
        noise = self.settings.noise if purpose == TRAIN else None
        self._noise: NoiseTerms | None = None if noise is None else noise.terms(sum_id.round)
        if noise is not None and noise.mode != "local":
            return (yield from self._open_mean((yield from self._collect(sum_id, cohort))))
        unsettled = purpose == TRAIN and (known is None or len(known.bounds) != len(model))
        if not unsettled:
            attempt = yield from self._collect(sum_id, cohort)
            unsettled = not all(reply.in_range for reply in attempt.replies.values())
            if not unsettled and attempt.vector.layout.metrics == self.lessons.metrics[purpose]:
                return (yield from self._open_mean(attempt))
            cohort = list(attempt.replies)
            sum_id = sum_id.model_copy(update={"attempt": 1})
            del attempt
        if unsettled:
            attempt = yield from self._collect(
                sum_id.model_copy(update={"purpose": RANGES}), cohort
            )
            counts, cohort = yield from self._open(attempt)
            self.lessons.magnitudes = Magnitudes.read(counts)
            # Waiting again for a site that has just gone silent would cost another timeout.
            answering = [site for site in cohort if site not in self.link.failures]
            cohort = answering if len(answering) >= min_sites else cohort
        return (yield from self._open_mean((yield from self._collect(sum_id, cohort))))

    def _collect(self, sum_id: SumId, cohort: Sequence[int]) -> Steps[_Attempt]:
        purpose = sum_id.purpose
        min_sites = max(self._min_sites, self.protocol.least_sites(len(cohort)))
        grid = self._grid(purpose, len(cohort), min_sites)
        metrics = () if purpose == RANGES else self.lessons.metrics.get(purpose, ())
        layout = Layout(
            model=self._digest,
            ranges=grid.ranges,
            least_weight=grid.least_weight,
            unbiased=self.settings.bits is not None,
            metrics=metrics,
            totals=tuple(self.settings.total_metrics),
            keep=self.settings.keep,
            noise=self._noise,
        )
        vector = Vector(sum_id, self._model, layout, site_limit(grid.bits, len(cohort)))
        plan = Plan(
            sum_id=sum_id,
            cohort=tuple(sorted(cohort)),
            min_sites=min_sites,
            length=vector.length,
            bits=grid.bits,
            protocol=self.protocol.name,
            terms=wire.encode(self.protocol.terms(len(cohort))),
            layout=wire.encode(layout),
        )
        briefs = self.protocol.briefs(plan, self.directory)
        requests = {site: Contribute(plan=plan, brief=briefs[site]) for site in cohort}
        replies = yield from self.link.ask(requests, Contribution, with_task=True)
        self._note(TRAIN if purpose == RANGES else purpose, replies)
        require_sites(self.link, len(replies), self._min_sites)
        return _Attempt(plan, vector, replies)

    def _grid(self, purpose: str, sites: int, min_sites: int) -> Grid:
        usual_bits, most_bits = self.protocol.bit_range(sites)
        seen, noise = self.lessons.magnitudes, self.settings.noise
        if noise is not None and self._noise is not None and noise.mode != "local":
            return public_grid(
                self._noise,
                [tensor.size for tensor in self._model.values()],
                units=noise.most_units,
                sites=sites,
                min_sites=min_sites,
                bit_range=(usual_bits, most_bits),
                site_bits=self.settings.bits,
            )
        if purpose != TRAIN or seen is None:
            return Grid(usual_bits, ())
        if self.settings.bits is None:
            scales = [self.lessons.scales.get(name, 1.0) for name in self._model]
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
            settings = zip(DP_SETTINGS, reply.dp_settings, strict=True)
            if public := {name: value for name, value in settings if value is not None}:
                self.report.public[site] = public
        # The sum of a metric that one site alone reports would be that site's value.
        offered = [set(reply.metrics) for reply in replies.values()]
        common = set.intersection(*offered)
        self.lessons.metrics[purpose] = tuple(sorted(common, key=lambda shape: shape.name))
        odd = {shape.name for shape in set.union(*offered) - common} - self.lessons.left_behind
        if odd:
            self.lessons.left_behind |= odd
            _log.warning("Metrics that not every site reports are left out: %s.", sorted(odd))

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
            vector = attempt.vector
            weight, metrics = vector.read_scalars(total)
            tensors = {}
            if vector.layout.has_public_ranges:
                tensors = self._read_noised(vector, total, len(counted))
            elif vector.sum_id.purpose == TRAIN:
                tensors = self._read_weighted(vector, total, weight, len(counted))
        self.report.counted = counted
        return Mean(tensors, weight, metrics)

    def _read_weighted(
        self, vector: Vector, total: Integers, weight: float, sites: int
    ) -> dict[str, Tensor]:
        self.lessons.magnitudes = Magnitudes.read(total[vector.counts])
        tensors = {}
        for at, ((name, start), place) in enumerate(
            zip(self._model.items(), vector.tensors, strict=True)
        ):
            tensors[name] = vector.read_tensor(at, start, total[place], weight)
            step = vector.layout.ranges[at] / vector.limit
            self._check_precision(name, tensors[name], sites * step / 2 / weight)
        return tensors

    def _read_noised(self, vector: Vector, total: Integers, sites: int) -> dict[str, Tensor]:
        terms, noise = self._noise, self.settings.noise
        assert terms is not None
        assert noise is not None
        divisor = noise.divisor(vector.sum_id.round, sites)
        tensors = dict(self._model)
        for at, ((name, start), place) in enumerate(
            zip(self._model.items(), vector.tensors, strict=True)
        ):
            if not total[vector.counts][at]:
                continue
            steps: Tensor = total[place]
            if terms.mode == "central":
                step = vector.layout.ranges[at] / vector.limit
                deviation = central_deviation(terms, vector.counts.start, step)
                steps = add_noise(steps.astype(float), deviation / step)
            tensors[name] = vector.read_tensor(at, start, steps, divisor)
        return tensors

    def _check_precision(self, name: str, mean: Tensor, worst_error: float) -> None:
        last = self.lessons.scales.get(name, 1.0)
        now = self.lessons.scales[name] = max(1.0, fixed_point.largest_change(mean))
        if self.settings.bits is None and worst_error > self.protocol.tolerance * max(last, now):
            raise RoundError(
                "imprecise",
                f"the sites' weights or updates span too many orders of magnitude for tensor "
                f"{name!r}: its mean could be off by {worst_error:.1e}",
            )

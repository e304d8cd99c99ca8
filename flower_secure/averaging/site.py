"""A site's part in a weighted mean. A relay's update takes in those of its light sites."""

import logging
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from flower_secure.averaging.compression import NO_COMPRESSION, HeldBack
from flower_secure.averaging.layout import RANGES, Layout
from flower_secure.averaging.noise_grid import check_grid
from flower_secure.averaging.releasing import released_update
from flower_secure.averaging.update import (
    PendingUpdate,
    Update,
    form_of,
    pack_update,
    starts_of,
    unpack_update,
)
from flower_secure.averaging.vector import Vector, dp_settings, summable_metrics
from flower_secure.encoding.model import model_digest
from flower_secure.encoding.ranges import band_top
from flower_secure.errors import Refusal, WireError
from flower_secure.protocol.messages import Plan, SumId
from flower_secure.sums import relay
from flower_secure.sums.bounded.site import BoundedWork
from flower_secure.sums.handoff import Handoff
from flower_secure.sums.messages import (
    DP_SETTINGS,
    QUERY,
    TOO_HEAVY,
    TRAIN,
    Contribute,
    Contribution,
    HandedOver,
    HandOver,
    Metrics,
    is_total,
    parts_of,
    shown,
)
from flower_secure.sums.site import Result, Task, Work

_log = logging.getLogger("flwr.secure")


class AveragingWork(Work[Layout]):
    """Adds an update, an evaluation or a query's metrics, each times its weight."""

    layout_type = Layout
    _train_seconds = 0.0

    def contribute(self, request: Contribute) -> Contribution:
        """Run the task once a round, and add its result to each attempt that it fits."""
        started = time.perf_counter()
        plan, member, task, layout = request.plan, self.member, self.task, self.layout
        work_id, label = self._check_task(plan.sum_id)
        vector = Vector(plan.sum_id, starts_of(task.model, layout.form), layout, plan.limit)
        _check_vector(plan, vector, bool(request.parcels))
        member.admit(plan)
        self._check_query(plan)

        pending, relayed = PendingUpdate(member.memory, task.purpose), dict[int, Update]()
        held_back, owed = HeldBack(member, work_id, layout), relay.Owed(member, task.purpose)
        own_label = label + (b"" if member.pin is None else member.pin.bundle)
        update = pending.get(own_label, task.model)
        if update is not None or layout.carries:
            owed.require(plan)
        if update is None:
            held_back.require()
            update = self._work(work_id, plan.min_sites, alone=not request.parcels)
            read = partial(_read_relayed, task)
            relayed, demands = relay.unwrap(member, request, label, read)
            if relayed:
                update = merge_updates(update, list(relayed.values()), layout.totals)
            # Earlier work must not outlast the demands on it.
            pending.drop()
            owed.note(demands, besides_earlier=bool(layout.carries))
            if task.purpose == TRAIN:
                update = held_back.thin(update, vector.selection)
            # A share of noise is sized for its own plan, so it gets no second attempt.
            if not layout.has_public_ranges:
                pending.put(own_label, update)

        metrics, share, fitted = summable_metrics(update), None, self._fitted(update)
        is_outlier = fitted is not None and vector.is_outlier(fitted)
        if plan.sum_id.purpose == TRAIN:
            held_back.set_carriable(not is_outlier)
        in_range = fitted is None or (vector.in_range(fitted) and not is_outlier)
        if (
            fitted is not None
            and in_range
            and set(layout.metrics) <= set(metrics)
            and (layout.lists_metrics or not metrics)
        ):
            values = member.blank(plan)
            vector.write(fitted, values)
            share = member.protect(plan, request.brief, values, vector.scalars(update))
        seconds = (self._train_seconds, time.perf_counter() - started - self._train_seconds)
        if self.gate.rules.hides_time:
            seconds = (0.0, 0.0)
        # A finer time would follow the size of a sampled batch.
        digits = 1 if any(dp_settings(update)) else 6
        return Contribution(
            share=share,
            in_range=in_range,
            is_outlier=is_outlier,
            metrics=metrics,
            form=None if update.form == layout.form else update.form or form_of(task.model),
            dp_settings=dp_settings(update),
            relayed=tuple(relayed),
            train_seconds=round(seconds[0], digits),
            protect_seconds=round(seconds[1], digits),
        )

    def hand_over(self, request: HandOver) -> HandedOver:
        """Run the task, and seal its result to the relay."""
        _refuse_relaying(self.layout)
        work_id, label = self._check_task(request.sum_id)
        self._check_query(None)
        update = self._work(work_id, self.gate.rules.min_sites, alone=False)
        parcel = relay.wrap(self.member, self.gate.rules, request.relay, label, pack_update(update))
        return HandedOver(parcel=parcel, dp_settings=dp_settings(update))

    def _fitted(self, update: Update) -> Update | None:
        model, wanted = self.task.model, self.layout.form
        if (fitted := update.as_form(model, wanted)) is None:
            odd = set(update.form or form_of(model)) ^ set(wanted or form_of(model))
            _log.warning(
                "Unless every site replies alike, this one is left out (wrong-shape): tensor %r is "
                "not as in the sum.",
                min(shown(each.name) for each in odd),
            )
        return fitted

    def _with_steps(self, update: Update) -> Update:
        """Counts by step show the sites' values, if not whose. So the site must allow it."""
        metrics = dict(update.metrics)
        for scale in self.layout.scales:
            if not isinstance(value := metrics.get(scale.name), int | float) or math.isnan(value):
                continue
            if scale.name in self.gate.rules.allow:
                self.gate.let_out("clear", [scale.name])
                metrics[scale.metric] = scale.count(value)
            else:
                _log.warning("For the extremes of %r, the site must allow that name.", scale.name)
        return replace(update, metrics=metrics) if self.layout.scales else update

    def _check_query(self, plan: Plan | None) -> None:
        if self.task.purpose == QUERY:
            self.gate.require_allowed("answer")
            self.require_everyone(plan)

    def _check_task(self, sum_id: SumId) -> tuple[SumId, bytes]:
        """Return the id of the round's work, and a label of all that it depends on."""
        task, layout = self.task, self.layout
        if task.purpose != (TRAIN if sum_id.purpose == RANGES else sum_id.purpose):
            raise WireError(f"a sum for {sum_id.purpose!r} came in a message for {task.purpose!r}")
        if layout.model != model_digest(task.model):
            raise Refusal("wrong-model", "the model that came is not the one that the plan names")
        if task.purpose == TRAIN and layout.keep < 1 and not self.gate.rules.compression:
            raise Refusal(
                NO_COMPRESSION, "the site sends whole updates only, and `keep` is under 1"
            )
        if layout.max_weight is not None:
            self._require_fixed(layout.max_weight)
        work_id = sum_id.model_copy(update={"purpose": task.purpose, "attempt": 0})
        return work_id, self.label(work_id, layout.of_work(), layout.instructions)

    def _require_fixed(self, max_weight: float) -> None:
        """A limit that varied would find the site's weight, by bisection."""
        approved, written = self.gate.rules.max_weights, max_weight.hex().encode()
        if approved is not None and max_weight not in approved:
            raise Refusal("wrong-max-weight", "the approval did not show this max_weight")
        if self.member.memory.setdefault("max-weight", written) != written:
            raise Refusal("wrong-max-weight", "the run has had another max_weight")

    def _work(self, work_id: SumId, min_sites: int, alone: bool) -> Update:
        """Run the task, once a round. It is not `alone` if it is to be merged with another's."""
        self.member.claims.once_a_round("work", work_id)

        def timed_run() -> Result:
            started = time.perf_counter()
            try:
                result = self.task.run()
            finally:
                self._train_seconds = time.perf_counter() - started
            if self.layout.further:
                # At a site with a ledger, not even that there are such arrays may show.
                if result.further and not (task.takes_any_form or self.gate.rules.needs_noise):
                    detail = "a second ArrayRecord cannot be summed under noise, `keep` or a relay"
                    raise Refusal("wrong-shape", detail)
                return result
            metrics = {name: x for name, x in result.metrics.items() if not parts_of(name)}
            return Result(result.weight, result.tensors, metrics)

        terms, resumes = self.layout.noise, self.layout.resumes
        is_plain = terms is None and self.layout.keep == 1 and not self.gate.rules.needs_noise
        task = replace(self.task, run=timed_run, takes_any_form=alone and is_plain)
        # A ledger books all parts of a resumed run as one, so that they share its budget. In
        # memory there is no earlier part, and no cap: each id would be a fresh budget.
        if (gate := self.gate).rules.ledger is not None and resumes is not None:
            gate = replace(gate, run=resumes, is_resumed=True)
        terms = terms if task.purpose == TRAIN else None
        offer = Handoff(gate, task, terms, min_sites, work_id.round)
        update = released_update(offer)
        if update.weight > (most := self.layout.max_weight or math.inf):
            raise Refusal(TOO_HEAVY, f"the weight is above the strategy's max_weight, {most:g}")
        return self._with_steps(update)


SUM_KINDS = (AveragingWork, BoundedWork)
"""Every kind of sum that a site takes part in."""


def _check_vector(plan: Plan, vector: Vector, relaying: bool) -> None:
    layout = vector.layout
    if (vector.length, vector.wide, len(vector.tensors)) != (
        plan.length,
        plan.wide,
        len(layout.ranges),
    ):
        raise WireError("the plan's length or ranges do not fit the model")
    if layout.least_weight and (
        plan.sum_id.purpose != TRAIN or layout.least_weight != band_top(layout.least_weight)
    ):
        raise Refusal("unsafe-range", "whether the site fits would tell its weight too exactly")
    if layout.norm_bound is not None and plan.sum_id.purpose != TRAIN:
        raise Refusal("unsafe-range", "only the sum of an update may ask about its norm")
    if layout.from_zero and (
        max(layout.from_zero) >= len(vector.model) or layout.keep < 1 or layout.noise is not None
    ):
        raise WireError("the plan asks for values where the site has only a change")
    if layout.form is not None and (layout.keep < 1 or layout.noise is not None):
        raise WireError("noise and compression are for the model's own tensors")
    if relaying:
        _refuse_relaying(layout)
    if layout.noise is not None and layout.has_public_ranges:
        if plan.sum_id.purpose != TRAIN or layout.keep < 1 or layout.carries:
            raise Refusal("unsafe-noise", "this noise covers one whole update, and nothing else")
        if layout.counts_norms or layout.norm_bound is not None:
            raise Refusal("unsafe-noise", "the update's norm does not have all of its noise yet")
        check_grid(layout.noise, plan, layout.ranges)


def _refuse_relaying(layout: Layout) -> None:
    if layout.has_public_ranges:
        raise Refusal("unsafe-noise", "a relay works under local noise only")


def _read_relayed(task: Task, content: bytes) -> Update:
    """Read a light site's update, unless it would make the relay's own one decline."""
    try:
        update, model = unpack_update(content, task.model), starts_of(task.model)
        if update.form is not None:
            raise ValueError("a light site's update has the model's form")
        tensors = {
            name: start + change.reshape(start.shape)
            for (name, start), change in zip(model.items(), update.changes(), strict=False)
        }
    except (ValueError, TypeError):
        raise WireError("it does not fit the model") from None
    wide = {name: start.astype(np.float64) for name, start in model.items()}
    Update.check(Task(task.purpose, wide, task.run), Result(update.weight, tensors))
    return update


def merge_updates(own: Update, others: Sequence[Update], totals: Collection[str]) -> Update:
    """Return the one update that adds to a sum what all of these would."""
    updates = [own, *others]
    weight = sum(update.weight for update in updates)
    shares = [update.weight / weight for update in updates]
    metrics: Metrics = {name: own.metrics[name] for name in DP_SETTINGS if name in own.metrics}
    for name, value in own.metrics.items():
        values = [update.metrics[name] for update in updates if name in update.metrics]
        alike = len(values) == len(updates) and all(np.shape(x) == np.shape(value) for x in values)
        if alike and name not in DP_SETTINGS:
            factors = [1.0] * len(updates) if is_total(name, totals) else shares
            metrics[name] = np.dot(factors, np.array(values)).tolist()
    if own.starts is None or any(update.starts is None for update in others):
        changes = [
            sum(share * change for share, change in zip(shares, tensors, strict=True))
            for tensors in zip(*(update.changes() for update in updates), strict=True)
        ]
        return Update(weight, metrics, [np.asarray(change) for change in changes])
    # Values are kept, since a change from a far larger start has lost their last digits.
    starts, means = [start.ravel() for start in own.starts], []
    for at, start in enumerate(starts):
        parts = zip(shares, updates, strict=True)
        mean = sum(share * each.tensors[at].ravel().astype(np.float64) for share, each in parts)
        untouched = np.all([each.tensors[at].ravel() == start for each in updates], axis=0)
        means.append(np.where(untouched, start, mean))
    return Update(weight, metrics, means, starts)

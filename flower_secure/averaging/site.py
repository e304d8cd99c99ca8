"""A site: a request's frame in, a reply's frame out."""

import logging
import time
from dataclasses import dataclass, replace

from flower_secure.averaging import noising, relay
from flower_secure.averaging.noise_grid import check_grid
from flower_secure.averaging.pending import PendingUpdate
from flower_secure.averaging.update import Result, Task, Update
from flower_secure.averaging.vector import Vector, dp_settings, summable_metrics
from flower_secure.encoding.model import model_digest
from flower_secure.encoding.ranges import band_top
from flower_secure.errors import FileError, MismatchError, Refusal, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import Memory
from flower_secure.protocol.link import WRONG_VERSION
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import Declined, Hello, Opening, Plan, SumId
from flower_secure.protocol.registry import site_protocols
from flower_secure.protocol.wire import Frame, Message
from flower_secure.sums.messages import (
    DP_SETTINGS,
    QUERY,
    RANGES,
    TRAIN,
    Contribute,
    Contribution,
    HandedOver,
    HandOver,
    Layout,
)
from flower_secure.sums.rules import SiteRules

_log = logging.getLogger("flwr.secure")


def read_request(frame: Frame) -> Message:
    """Decode any request that a site takes."""
    of_protocols = [request for half in site_protocols() for request in half.requests]
    return wire.decode(frame, Hello, Contribute, HandOver, *of_protocols)


@dataclass(frozen=True, repr=False)
class Response:
    """An answer and its frame. `request` is None if it could not be read."""

    request: Message | None
    answer: Message
    frame: bytes

    @classmethod
    def to(cls, frame: Frame, request: Message | None, answer: Message) -> "Response":
        """Answer the request that came in this frame."""
        return cls(request, answer, wire.encode(answer, wire.digest_of(frame)))


class Site:
    """Answers one request. All its state is in `memory`, so it is made anew for each."""

    def __init__(self, run: int, site: int, memory: Memory, rules: SiteRules) -> None:
        self._member, self._rules = Member(run, site, memory, rules.min_sites, rules.pin), rules
        self._train_seconds = 0.0

    def handle(self, frame: Frame, task: Task) -> bytes:
        """Reply to a request. Whatever goes wrong, only a code leaves the site."""
        return self.respond(frame, task).frame

    def respond(self, frame: Frame, task: Task) -> Response:
        """Do as `handle`, and tell what was asked and answered."""
        request = None
        try:
            request = read_request(frame)
            return Response.to(frame, request, self._answer(request, task))
        except Refusal as refusal:
            code, detail = refusal.code, refusal.detail
        except WireError as error:
            code, detail = "damaged-request", str(error)
        except MismatchError as error:
            code, detail = WRONG_VERSION, str(error)
        except FileError as error:
            code, detail = "site-files", str(error)
        except Exception:
            _log.exception("The site's work raised an exception.")
            code, detail = "site-error", "see the exception above"
        _log.warning("This site declines (%s): %s.", code, detail)
        return Response.to(frame, request, Declined(code=code))

    def _answer(self, request: Message, task: Task) -> Message:
        if isinstance(request, Hello):
            return self._member.greet(request)
        if isinstance(request, Contribute):
            return self._contribute(request, task)
        if isinstance(request, HandOver):
            return self._hand_over(request, task)
        answer = self._member.answer(request)
        if isinstance(request, Opening):
            # The work may now be in an opened sum, so it must never enter another.
            PendingUpdate(self._member.memory, request.plan.sum_id.purpose).clear()
        return answer

    def _contribute(self, request: Contribute, task: Task) -> Contribution:
        started = time.perf_counter()
        plan, member = request.plan, self._member
        layout = wire.decode(plan.layout, Layout)
        work_id, label = self._check_task(plan.sum_id, layout, task)
        vector = Vector(plan.sum_id, task.model, layout, plan.limit)
        _check_vector(plan, vector, bool(request.parcels))
        member.admit(plan)

        pending, relayed = PendingUpdate(member.memory, task.purpose), {}
        if (update := pending.get(label, task.model)) is None:
            update = self._work(work_id, layout, task, plan.min_sites)
            if relayed := relay.unwrap(member, request.parcels, label, task):
                update = relay.merge(update, list(relayed.values()), layout.totals)
            if task.purpose == TRAIN:
                update = update.thin(
                    vector.selection, member.memory, _held_back_for(work_id, layout)
                )
            # A share of noise is sized for its own plan, so it gets no second attempt.
            if not layout.has_public_ranges:
                pending.put(label, update)

        self._check_query(task, update, plan)
        in_range, metrics, share = vector.in_range(update), summable_metrics(update), None
        if in_range and set(layout.metrics) <= set(metrics):
            values = member.blank(plan)
            vector.write(update, values)
            share = member.protect(plan, request.brief, values)
        # A finer time would follow the size of a sampled batch.
        digits = 1 if any(dp_settings(update)) else 6
        return Contribution(
            share=share,
            in_range=in_range,
            metrics=metrics,
            dp_settings=dp_settings(update),
            relayed=tuple(relayed),
            train_seconds=round(self._train_seconds, digits),
            protect_seconds=round(time.perf_counter() - started - self._train_seconds, digits),
        )

    def _hand_over(self, request: HandOver, task: Task) -> HandedOver:
        member = self._member
        member.require_run(request.sum_id)
        relay.check_relay(member, request.relay)
        _refuse_relaying(request.layout)
        work_id, label = self._check_task(request.sum_id, request.layout, task)
        sender = member.identity
        update = self._work(work_id, request.layout, task, self._rules.min_sites)
        self._check_query(task, update, None)
        parcel = relay.wrap(member, sender, request.relay, label, update)
        return HandedOver(parcel=parcel, dp_settings=dp_settings(update))

    def _check_query(self, task: Task, update: Update, plan: Plan | None) -> None:
        """Exact answers enter only a sum of everyone: two cohorts' would differ by a site."""
        if task.purpose != QUERY:
            return
        # Only a ledger's cap keeps the coordinator from asking for noise that hides nothing.
        if self._rules.ledger is not None:
            if "dp-epsilon" in update.metrics:
                return
            raise Refusal("noise-required", "this site has a ledger, and the answer has no noise")
        pin = self._rules.pin
        if plan is None or plan.min_sites < (
            len(plan.cohort) if pin is None else pin.consortium.full
        ):
            raise Refusal("too-few-sites", "without a ledger, an answer needs every full member's")

    def _check_task(self, sum_id: SumId, layout: Layout, task: Task) -> tuple[SumId, bytes]:
        """Return the id of the round's work, and a label of all that it depends on."""
        pin = self._rules.pin
        if task.purpose != (TRAIN if sum_id.purpose == RANGES else sum_id.purpose):
            raise WireError(f"a sum for {sum_id.purpose!r} came in a message for {task.purpose!r}")
        if layout.model != model_digest(task.model):
            raise Refusal("wrong-model", "the model that came is not the one that the plan names")
        if pin is not None and layout.instructions != task.instructions:
            raise Refusal("wrong-config", "the config that came is not the one that the plan names")
        work_id = sum_id.model_copy(update={"purpose": task.purpose, "attempt": 0})
        view = b"" if pin is None else pin.view
        return work_id, wire.encode(work_id) + wire.encode(layout.of_work()) + view

    def _work(self, work_id: SumId, layout: Layout, task: Task, min_sites: int) -> Update:
        """Run the task, once a round."""
        self._member.claims.once_a_round("work", work_id)

        def timed_run() -> Result:
            started = time.perf_counter()
            try:
                return task.run()
            finally:
                self._train_seconds = time.perf_counter() - started

        if task.purpose == TRAIN:
            timed, memory = replace(task, run=timed_run), self._member.memory
            update = noising.train(timed, layout.noise, work_id, min_sites, self._rules, memory)
        else:
            update = Update.check(task, timed_run())
        if self._rules.metrics is None:
            return update
        allowed = {*self._rules.metrics, *DP_SETTINGS}
        return replace(update, metrics={k: v for k, v in update.metrics.items() if k in allowed})


def _check_vector(plan: Plan, vector: Vector, relaying: bool) -> None:
    layout = vector.layout
    if (vector.length, len(vector.tensors)) != (plan.length, len(layout.ranges)):
        raise WireError("the plan's length or ranges do not fit the model")
    if layout.least_weight and (
        plan.sum_id.purpose != TRAIN or layout.least_weight != band_top(layout.least_weight)
    ):
        raise Refusal("unsafe-range", "whether the site fits would tell its weight too exactly")
    if relaying:
        _refuse_relaying(layout)
    if layout.noise is not None and layout.has_public_ranges:
        if plan.sum_id.purpose != TRAIN or layout.keep < 1:
            raise Refusal("unsafe-noise", "this noise covers one whole update, and nothing else")
        check_grid(layout.noise, plan, layout.ranges)


def _held_back_for(work_id: SumId, layout: Layout) -> bytes:
    """Name the sequence of rounds, and the kind of noise, that held-back values belong to."""
    return f"{work_id.series}/{layout.noise is not None}".encode()


def _refuse_relaying(layout: Layout) -> None:
    if layout.has_public_ranges:
        raise Refusal("unsafe-noise", "a relay works under local noise only")

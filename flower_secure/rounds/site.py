"""A site: a request's frame in, a reply's frame out."""

import logging
import time
from fractions import Fraction

from flower_secure.crypto.ring import Integers
from flower_secure.crypto.stream import Stream
from flower_secure.encoding import fixed_point, ranges, scalars
from flower_secure.encoding.model import model_digest
from flower_secure.errors import MismatchError, Refusal, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import Memory
from flower_secure.protocol.link import WRONG_VERSION
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import Declined, Hello, Opening, Plan
from flower_secure.protocol.wire import Frame, Message
from flower_secure.rounds.messages import RANGES, TRAIN, Contribute, Contribution, Layout, Segments
from flower_secure.rounds.work import Shelf, Task, Work

_log = logging.getLogger("flwr.secure")

# Keeps a value at the very end of its range from rounding past the limit.
_RANGE_MARGIN = 1 - 2.0**-40


class Site:
    """Answers the coordinator. All its state is in `memory`, so it can be made anew each time."""

    def __init__(self, run: int, site: int, memory: Memory, min_sites: int = 2) -> None:
        self._member = Member(run, site, memory, min_sites)

    def handle(self, frame: Frame, task: Task) -> bytes:
        """Reply to a request. Whatever goes wrong, only a code leaves the site."""
        try:
            request = wire.decode(frame, Hello, Contribute, *Member.requests)
            return wire.encode(self._answer(request, task), wire.digest_of(frame))
        except Refusal as refusal:
            code, detail = refusal.code, refusal.detail
        except WireError as error:
            code, detail = "damaged-request", str(error)
        except MismatchError as error:
            code, detail = WRONG_VERSION, str(error)
        except Exception:
            _log.exception("The site's work raised an exception.")
            code, detail = "site-error", "see the exception above"
        _log.warning("This site declines (%s): %s.", code, detail)
        return wire.encode(Declined(code=code), wire.digest_of(frame))

    def _answer(self, request: Message, task: Task) -> Message:
        if isinstance(request, Hello):
            return self._member.identify()
        if isinstance(request, Contribute):
            return self._contribute(request, task)
        answer = self._member.answer(request)
        if isinstance(request, Opening):
            # The work may now be in an opened sum, so it must never enter another.
            Shelf(self._member.memory, request.plan.sum_id.purpose).clear()
        return answer

    def _contribute(self, request: Contribute, task: Task) -> Contribution:
        started = time.perf_counter()
        plan = request.plan
        purpose = plan.sum_id.purpose
        layout = wire.decode(plan.layout, Layout)
        if task.purpose != (TRAIN if purpose == RANGES else purpose):
            raise WireError(f"a sum for {purpose!r} came in a message for {task.purpose!r}")
        if layout.model != model_digest(task.model):
            raise Refusal("wrong-model", "the model that came is not the one that the plan names")
        segments = Segments.of(purpose, task.model, layout, plan.limit)
        if (segments.length, len(segments.tensors)) != (plan.length, len(layout.ranges)):
            raise WireError("the plan's length or ranges do not fit the model")
        self._member.admit(plan)
        work, train_seconds = self._work(plan, layout, task)

        facts, share = work.facts, None
        in_range = facts.weight >= layout.least_weight and all(
            magnitude <= span * _RANGE_MARGIN
            for magnitude, span in zip(facts.magnitudes, layout.ranges, strict=False)
        )
        if in_range and set(layout.metrics) <= set(facts.shapes):
            vector = self._member.blank(plan)
            _fill(vector, segments, plan, layout, task, work)
            share = self._member.protect(plan, request.brief, vector)
        return Contribution(
            share=share,
            in_range=in_range,
            metrics=facts.shapes,
            dp_settings=facts.dp_settings,
            train_seconds=train_seconds,
            protect_seconds=time.perf_counter() - started - train_seconds,
        )

    def _work(self, plan: Plan, layout: Layout, task: Task) -> tuple[Work, float]:
        """Run the task, unless an earlier sum of this round already has."""
        shelf = Shelf(self._member.memory, task.purpose)
        if work := shelf.get(plan.sum_id, task.model, layout.model):
            return work, 0.0
        self._member.claims.once_a_round(
            "work", plan.sum_id.model_copy(update={"purpose": task.purpose})
        )
        started = time.perf_counter()
        result = task.run()
        seconds = time.perf_counter() - started
        work = Work.check(task, result, plan.sum_id, layout.model)
        shelf.put(work)
        return work, seconds


def _fill(
    vector: Integers, segments: Segments, plan: Plan, layout: Layout, task: Task, work: Work
) -> None:
    facts = work.facts
    dither = Stream() if layout.unbiased else None
    tensors = zip(segments.tensors, layout.ranges, work.tensors, task.model.values(), strict=False)
    for place, span, tensor, start in tensors:
        fixed_point.quantize(tensor, start, facts.weight * plan.limit / span, vector[place], dither)
    if task.purpose == TRAIN:
        ranges.count_magnitudes([*facts.magnitudes, facts.weight], vector[segments.counts])
    if plan.sum_id.purpose != RANGES:
        weight = Fraction(facts.weight)
        metrics = dict(zip(facts.shapes, facts.metrics, strict=True))
        numbers = [weight]
        for shape in layout.metrics:
            factor = 1 if shape.name in layout.totals else weight
            numbers += [factor * Fraction(number) for number in metrics[shape]]
        vector[segments.scalars] = scalars.encode(numbers, plan.limit)

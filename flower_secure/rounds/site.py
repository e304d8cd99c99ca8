"""A site: a request's frame in, a reply's frame out."""

import logging
import time
from dataclasses import replace

from flower_secure.encoding.model import model_digest
from flower_secure.errors import MismatchError, Refusal, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import Memory
from flower_secure.protocol.link import WRONG_VERSION
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import Declined, Hello, Opening, Plan
from flower_secure.protocol.wire import Frame, Message
from flower_secure.rounds import noising
from flower_secure.rounds.messages import RANGES, TRAIN, Contribute, Contribution, Layout
from flower_secure.rounds.noise_grid import check_grid
from flower_secure.rounds.shelf import Shelf
from flower_secure.rounds.site_rules import SiteRules
from flower_secure.rounds.vector import Vector, dp_settings, summable_metrics
from flower_secure.rounds.work import Result, Task, Update

_log = logging.getLogger("flwr.secure")


class Site:
    """Answers the coordinator. All its state is in `memory`, so it can be made anew each time."""

    def __init__(self, run: int, site: int, memory: Memory, rules: SiteRules) -> None:
        self._member, self._rules = Member(run, site, memory, rules.min_sites), rules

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
        vector = Vector(plan.sum_id, task.model, wire.decode(plan.layout, Layout), plan.limit)
        _check_layout(plan, vector, task)
        self._member.admit(plan)
        update, train_seconds = self._update(plan, vector, task)
        in_range, metrics, share = vector.in_range(update), summable_metrics(update), None
        if in_range and set(vector.layout.metrics) <= set(metrics):
            values = self._member.blank(plan)
            vector.write(update, values)
            share = self._member.protect(plan, request.brief, values)
        return Contribution(
            share=share,
            in_range=in_range,
            metrics=metrics,
            dp_settings=dp_settings(update),
            train_seconds=train_seconds,
            protect_seconds=time.perf_counter() - started - train_seconds,
        )

    def _update(self, plan: Plan, vector: Vector, task: Task) -> tuple[Update, float]:
        """Run the task, unless an earlier sum of this round already has. Time the run."""
        layout, memory = vector.layout, self._member.memory
        work_id = plan.sum_id.model_copy(update={"purpose": task.purpose, "attempt": 0})
        made_for = Layout(model=layout.model, keep=layout.keep, noise=layout.noise)
        shelf, label = Shelf(memory, task.purpose), wire.encode(work_id) + wire.encode(made_for)
        if update := shelf.get(label, task.model):
            return update, 0.0
        self._member.claims.once_a_round("work", work_id)
        times = []

        def timed_run() -> Result:
            times.append(time.perf_counter())
            result = task.run()
            times.append(time.perf_counter())
            return result

        if task.purpose == TRAIN:
            timed = replace(task, run=timed_run)
            update = noising.train(timed, layout.noise, plan, self._rules, memory)
            update = update.thin(vector.selection, memory)
        else:
            update = Update.check(task, timed_run())
        # A share of noise is sized for its own plan, so it gets no second attempt.
        if not layout.has_public_ranges:
            shelf.put(label, update)
        return update, times[1] - times[0]


def _check_layout(plan: Plan, vector: Vector, task: Task) -> None:
    purpose, layout = plan.sum_id.purpose, vector.layout
    if task.purpose != (TRAIN if purpose == RANGES else purpose):
        raise WireError(f"a sum for {purpose!r} came in a message for {task.purpose!r}")
    if layout.model != model_digest(task.model):
        raise Refusal("wrong-model", "the model that came is not the one that the plan names")
    if (vector.length, len(vector.tensors)) != (plan.length, len(layout.ranges)):
        raise WireError("the plan's length or ranges do not fit the model")
    if layout.noise is not None and layout.has_public_ranges:
        if purpose != TRAIN or layout.keep < 1:
            raise Refusal("unsafe-noise", "this noise covers one whole update, and nothing else")
        check_grid(layout.noise, plan, layout.ranges)

"""A site's half of a sum: a request's frame in, the site's own work, and a reply's frame out."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from flower_secure.encoding.model import Model
from flower_secure.errors import FileError, MismatchError, Refusal, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import Memory
from flower_secure.protocol.link import WRONG_VERSION
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import Declined, Hello, Opening, Plan, SumId
from flower_secure.protocol.registry import site_protocols
from flower_secure.protocol.wire import Frame, Message
from flower_secure.sums import relay
from flower_secure.sums.gate import Gate
from flower_secure.sums.messages import Contribute, Contribution, HandedOver, HandOver, Metrics
from flower_secure.sums.rules import SiteRules

_log = logging.getLogger("flwr.secure")

AnyLayout = TypeVar("AnyLayout", bound=Message)


@dataclass(frozen=True, repr=False)
class Result:
    """What the site's own code returns."""

    weight: float
    tensors: Model = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    further: Model = field(default_factory=dict)
    """The arrays of a reply's other records."""


@dataclass(frozen=True)
class Task:
    """The global model, and the site's own code to run on it."""

    purpose: str
    model: Model
    run: Callable[[], Result]
    instructions: bytes = b""
    """A hash of all that came with the model."""
    loss_name: str = "loss"
    """The metric in which the coordinator expects an evaluation's loss."""
    takes_any_form: bool = False
    """Whether the result may have other tensors than the model."""


class Work(ABC, Generic[AnyLayout]):
    """Answers one request whose layout is of `layout_type`. All that it adds passes the gate."""

    layout_type: ClassVar[type[Message]]

    def __init__(self, member: Member, gate: Gate, task: Task, layout: AnyLayout) -> None:
        self.member, self.gate, self.task, self.layout = member, gate, task, layout

    @abstractmethod
    def contribute(self, request: Contribute) -> Contribution:
        """Do the work, unless it is done, and protect it for the sum."""

    @abstractmethod
    def hand_over(self, request: HandOver) -> HandedOver:
        """Do the work as a light site, and seal it to the relay."""

    def label(self, work_id: SumId, settings: Message, instructions: bytes) -> bytes:
        """Name all that the work depends on, or refuse if the site was sent another config."""
        pin = self.member.pin
        if pin is not None and instructions != self.task.instructions:
            raise Refusal("wrong-config", "the config that came is not the one that the plan names")
        return wire.encode(work_id) + wire.encode(settings) + (b"" if pin is None else pin.view)

    def has_everyone(self, plan: Plan | None) -> bool:
        """Tell whether a sum opens only with every full member. A hand-over has no plan."""
        pin = self.member.pin
        return plan is not None and plan.min_sites >= (
            len(plan.cohort) if pin is None else pin.consortium.full
        )

    def require_everyone(self, plan: Plan | None) -> None:
        """Refuse a smaller sum of an answer: two cohorts' sums would differ by a site."""
        if not self.has_everyone(plan):
            detail = "an answer needs every full member's, unless a ledger caps its local noise"
            raise Refusal("too-few-sites", detail)


def pending_names(purpose: str) -> tuple[str, str]:
    """Name where a site remembers its latest work of a purpose, and what that was made for."""
    return f"work/{purpose}", f"work/{purpose}/for"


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
    """Answers one request. All its state is in `memory`, so it is made anew for each.

    `kinds` are the kinds of sum that it takes part in.
    """

    def __init__(
        self,
        run: int,
        site: int,
        memory: Memory,
        rules: SiteRules,
        kinds: Sequence[type[Work[Any]]],
    ) -> None:
        self._member = Member(run, site, memory, rules.min_sites, rules.pin)
        self._gate = Gate(rules, run, memory)
        self._kinds = {kind.layout_type: kind for kind in kinds}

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
        member = self._member
        if isinstance(request, Hello):
            identity = member.greet(request)
            self._gate.begin(request)
            return identity
        if isinstance(request, Contribute):
            return self._work(request.plan.layout, task).contribute(request)
        if isinstance(request, HandOver):
            member.require_run(request.sum_id)
            relay.check_relay(member, request.relay)
            # A site that has lost its key says so before it spends anything.
            member.require_key()
            return self._work(request.layout, task).hand_over(request)
        answer = member.answer(request)
        if isinstance(request, Opening):
            # The work may now be in an opened sum, so it must never enter another.
            for name in pending_names(request.plan.sum_id.purpose):
                member.memory.pop(name, None)
        return answer

    def _work(self, written: Frame, task: Task) -> Work[Any]:
        layout = wire.decode(written, *self._kinds)
        return self._kinds[type(layout)](self._member, self._gate, task, layout)

"""What a kind of sum does at a site."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

from flower_secure.errors import Refusal
from flower_secure.protocol import wire
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import Plan, SumId
from flower_secure.protocol.wire import Message
from flower_secure.sums.gate import Gate
from flower_secure.sums.messages import Contribute, Contribution, HandedOver, HandOver
from flower_secure.sums.task import Task

AnyLayout = TypeVar("AnyLayout", bound=Message)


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

"""A site: a request's frame in, a reply's frame out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flower_secure.errors import FileError, MismatchError, Refusal, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.base import Memory
from flower_secure.protocol.link import WRONG_VERSION
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import Declined, Hello, Opening
from flower_secure.protocol.registry import site_protocols
from flower_secure.protocol.wire import Frame, Message
from flower_secure.sums import relay
from flower_secure.sums.gate import Gate
from flower_secure.sums.messages import Contribute, HandOver
from flower_secure.sums.rules import SiteRules
from flower_secure.sums.task import Task
from flower_secure.sums.work import Work, pending_names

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

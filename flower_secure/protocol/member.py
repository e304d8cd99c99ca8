"""A site's part in a secure sum, whatever the protocol."""

import secrets
from functools import cached_property

from flower_secure.crypto import channel, checksum, ring
from flower_secure.crypto.channel import ChannelKey
from flower_secure.crypto.ring import Integers
from flower_secure.errors import Refusal
from flower_secure.protocol import limbs
from flower_secure.protocol.base import Memory, Seat, SiteProtocol
from flower_secure.protocol.claims import Claims
from flower_secure.protocol.link import KEY_LOST
from flower_secure.protocol.messages import Identity, Opening, Plan, Share
from flower_secure.protocol.registry import SITE_PROTOCOLS
from flower_secure.protocol.wire import Frame, Message

_KEY = "channel-key"


def check_value(plan: Plan, vector: Integers) -> int:
    """Evaluate the plan's linear form on a site's vector, or on the sum."""
    seed = channel.derive(plan.digest, channel.label("check"))
    return checksum.linear_form(vector[: plan.length], seed)


class Member:
    """Contributes once to an id, and helps open once a round."""

    requests = tuple(request for protocol in SITE_PROTOCOLS for request in protocol.requests)

    def __init__(self, run: int, site: int, memory: Memory, min_sites: int) -> None:
        self.run, self.site, self.memory = run, site, memory
        self.claims = Claims(memory)
        self._min_sites = min_sites

    def identify(self) -> Identity:
        """Return the site's key for this run, making it the first time."""
        if _KEY not in self.memory:
            self.memory[_KEY] = secrets.token_bytes(32)
        return Identity(site=self.site, key=self._seat.key.public)

    def admit(self, plan: Plan) -> None:
        """Refuse a plan that this site will not contribute to, and claim one that it will."""
        self._check(plan)
        if self.site not in plan.cohort:
            raise Refusal("not-in-cohort", "the plan does not list this site")
        self.claims.once_an_attempt("contribute", plan.sum_id)

    def blank(self, plan: Plan) -> Integers:
        """Allocate the vector to fill for `protect`, with room for the check value."""
        return ring.zeros(plan.width, plan.bits)

    def protect(self, plan: Plan, brief: Frame, vector: Integers) -> Share:
        """Append the check value, and hide the vector."""
        vector[plan.length :] = limbs.split(check_value(plan, vector), checksum.BITS, plan.limit)
        return self._protocol(plan).protect(plan, brief, vector)

    def answer(self, request: Message) -> Message:
        """Hand one of `requests` to its protocol."""
        if isinstance(request, Opening):
            self._check(request.plan)
            self.claims.once_a_round("open", request.plan.sum_id)
        protocol = next(kind for kind in SITE_PROTOCOLS if isinstance(request, kind.requests))
        return protocol(self._seat).answer(request)

    @cached_property
    def _seat(self) -> Seat:
        if _KEY not in self.memory:
            raise Refusal(KEY_LOST, "the site has no key for this run, as after a restart")
        return Seat(self.site, ChannelKey(self.memory[_KEY]), self.memory)

    def _protocol(self, plan: Plan) -> SiteProtocol:
        for protocol in SITE_PROTOCOLS:
            if protocol.name == plan.protocol:
                return protocol(self._seat)
        raise Refusal("unknown-protocol", f"this release has no protocol {plan.protocol!r}")

    def _check(self, plan: Plan) -> None:
        self._protocol(plan)
        if plan.sum_id.run != self.run:
            raise Refusal("wrong-run", f"the plan is for run {plan.sum_id.run}, not {self.run}")
        if plan.min_sites < self._min_sites:
            detail = f"the plan opens {plan.min_sites} sites, and this site needs {self._min_sites}"
            raise Refusal("too-few-sites", detail)

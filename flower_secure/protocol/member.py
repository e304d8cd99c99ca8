"""A site's part in a secure sum, whatever the protocol."""

import secrets
from collections.abc import Callable, Sequence
from functools import cached_property

from flower_secure.crypto import ring
from flower_secure.crypto.channel import RunKey
from flower_secure.crypto.ring import Integers
from flower_secure.errors import Refusal, WireError
from flower_secure.protocol.base import Memory, SiteProtocol, SiteState
from flower_secure.protocol.link import KEY_LOST, WRONG_ROSTER
from flower_secure.protocol.messages import (
    MAX_ATTEMPTS,
    Hello,
    Identity,
    Opening,
    Plan,
    Share,
    SumId,
)
from flower_secure.protocol.pinning import Pin, contribution_parts, vector_digest
from flower_secure.protocol.registry import site_protocols
from flower_secure.protocol.sizing import fewest_sites
from flower_secure.protocol.values import Values, with_check
from flower_secure.protocol.wire import Frame, Message

_KEY = "channel-key"


class Member:
    """Contributes once to an id, and helps open once a round.

    A site with a pin speaks the pinned protocols and no others.
    """

    def __init__(
        self, run: int, site: int, memory: Memory, min_sites: int, pin: Pin | None
    ) -> None:
        self.run, self.site, self.memory, self.pin = run, site, memory, pin
        self.claims = Claims(memory, None if pin is None else pin.advance)
        self._min_sites = max(min_sites, 2 if pin is None else pin.consortium.least_sites)

    def greet(self, hello: Hello) -> Identity:
        """Return the site's key for this run, making it the first time."""
        if hello.roster != (b"" if self.pin is None else self.pin.consortium.fingerprint):
            own = "has no policy" if self.pin is None else "has a policy, with another roster"
            raise Refusal(WRONG_ROSTER, f"the coordinator's roster is not this site's: it {own}")
        if _KEY not in self.memory:
            self.memory[_KEY] = secrets.token_bytes(32)
        return self.identity

    @cached_property
    def identity(self) -> Identity:
        """The site's key for this run, signed if it has a pin."""
        identity = Identity(site=self.site, key=self.state.key.public)
        return identity if self.pin is None else self.pin.vouch(identity, self.run)

    @cached_property
    def state(self) -> SiteState:
        """What the protocols work with."""
        self.require_key()
        return SiteState(self.site, RunKey(self.site, self.memory[_KEY]), self.memory, self.pin)

    def admit(self, plan: Plan) -> None:
        """Refuse a plan that this site will not contribute to, and claim one that it will."""
        self._check(plan)
        if self.site not in plan.cohort:
            raise Refusal("not-in-cohort", "the plan does not list this site")
        if self.pin is not None and self.identity not in plan.identities:
            raise Refusal(KEY_LOST, "the plan has another key or run config for this site")
        self.claims.once_an_attempt("contribute", plan.sum_id)

    def check_for(self, plan: Plan, min_sites: int, pin: Pin) -> None:
        """Refuse a plan that this site would refuse if these were its rules."""
        Member(self.run, self.site, self.memory, min_sites, pin)._check(plan)

    def blank(self, plan: Plan) -> Integers:
        """Allocate the vector to fill for `protect`."""
        return ring.zeros(plan.length, plan.bits)

    def protect(
        self, plan: Plan, brief: Frame, vector: Integers, wide: Sequence[int] = ()
    ) -> Share:
        """Append the check value, hide the vector, and sign it if the site has a pin."""
        values = with_check(plan, Values(vector, wide))
        share = self._protocol(plan.protocol).protect(plan, brief, values)
        if self.pin is None:
            return share
        parts = contribution_parts(plan, self.site, vector_digest(share), share)
        return share.model_copy(update={"signature": self.pin.signature("contribution", *parts)})

    def answer(self, request: Message) -> Message:
        """Hand a request to the protocol that takes it, at the site's own level if both do."""
        takers = {kind.pinned: kind for kind in site_protocols() if type(request) in kind.requests}
        name = takers.get(self.pin is not None, next(iter(takers.values()))).name
        protocol = self._protocol(name)
        if isinstance(request, Opening):
            if request.plan.protocol != name:
                raise WireError("the request is not of its plan's protocol")
            self._check(request.plan)
            for act in request.acts:
                self.claims.once_a_round(act, request.plan.sum_id)
        return protocol.answer(request)

    def require_key(self) -> None:
        """Refuse unless the site still has its key for this run."""
        if _KEY not in self.memory:
            raise Refusal(KEY_LOST, "the site has no key for this run, as after a restart")

    def require_run(self, sum_id: SumId) -> None:
        """Refuse a sum of another run."""
        if sum_id.run != self.run:
            raise Refusal("wrong-run", f"the sum is of run {sum_id.run}, not {self.run}")

    def _protocol(self, name: str) -> SiteProtocol:
        pinned = self.pin is not None
        for protocol in site_protocols():
            if (protocol.name, protocol.pinned) == (name, pinned):
                return protocol(self.state)
        level = "pinned" if pinned else "open"
        raise Refusal("wrong-protocol", f"{name!r} is no protocol of this site's {level} level")

    def _check(self, plan: Plan) -> None:
        protocol = self._protocol(plan.protocol)
        self.require_run(plan.sum_id)
        if plan.min_sites < (needed := max(self._min_sites, fewest_sites(self._cohort(plan)))):
            detail = f"the plan opens {plan.min_sites} sites, and this site needs {needed}"
            raise Refusal("too-few-sites", detail)
        if self.pin is not None:
            try:
                self.pin.consortium.check_cohort(plan)
            except WireError as error:
                raise Refusal("forged-cohort", str(error)) from None
        protocol.check(plan)

    def _cohort(self, plan: Plan) -> int:
        """Return the cohort's size before any dropouts, as far as a site can know it.

        A plan lists only those who are left. So this is the roster's size, or else the largest
        that the run has shown for the purpose, whose sums of counts ("train-ranges") belong to it.
        """
        if self.pin is not None:
            return self.pin.consortium.full
        name = f"cohort/{plan.sum_id.purpose.partition('-')[0]}"
        largest = max(len(plan.cohort), int.from_bytes(self.memory.get(name, b"")))
        self.memory[name] = largest.to_bytes(4)
        return largest


class Claims:
    """Each kind of act moves forward only, so one number for each is all there is to keep."""

    def __init__(self, memory: Memory, journal: Callable[[str, int], bool] | None) -> None:
        self._memory, self._journal = memory, journal or self._remember

    def once_a_round(self, act: str, sum_id: SumId) -> None:
        """Claim an act for all attempts of this round and purpose, or refuse."""
        self._advance(act, sum_id, sum_id.round)

    def once_an_attempt(self, act: str, sum_id: SumId) -> None:
        """Claim an act for this very id, or refuse."""
        self._advance(act, sum_id, sum_id.round * MAX_ATTEMPTS + sum_id.attempt)

    def _advance(self, act: str, sum_id: SumId, position: int) -> None:
        if not self._journal(f"claim/{act}/{sum_id.line}", position):
            raise Refusal(
                "repeated",
                f"the site was asked to {act} again, for {sum_id.purpose} in round {sum_id.round}",
            )

    def _remember(self, name: str, position: int) -> bool:
        """Stand in for a journal at the open level, where a restart also loses every key."""
        if name in self._memory and int.from_bytes(self._memory[name]) >= position:
            return False
        self._memory[name] = position.to_bytes(8)
        return True

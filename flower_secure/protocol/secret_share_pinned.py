"""Secret sharing against a coordinator that lies: all agree on one list of dropouts first."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from flower_secure.errors import Refusal, RoundError, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.link import SLOW, Link, Steps
from flower_secure.protocol.messages import Identity, Opening, Plan, Share, SiteId
from flower_secure.protocol.pinning import Consortium
from flower_secure.protocol.secret_share import (
    Graph,
    Neighbours,
    Pair,
    SecretShareCoordinator,
    SecretShareSite,
    Terms,
    Unmask,
)
from flower_secure.protocol.sizing import Risks
from flower_secure.protocol.wire import Message

NAME = "pinned-secret-share"


class Endorse(Opening):
    """Asks a site to sign the list of dropouts. It signs one for each round and purpose."""

    dropped: tuple[SiteId, ...]

    @property
    def acts(self) -> tuple[str, ...]:
        """Signing opens nothing yet."""
        return ("endorse",)


class Endorsement(Message):
    """A site's signature on a plan and its dropouts."""

    site: SiteId
    signature: bytes


class UnmaskAgreed(Unmask):
    """`Unmask`, with a quorum's signatures on its list."""

    endorsements: tuple[Endorsement, ...]


def _terms(consortium: Consortium, sites: int) -> Terms:
    return Terms(neighbours=sites - 1, threshold=consortium.quorum)


def _story(plan: Plan, dropped: Iterable[int]) -> list[bytes]:
    return [plan.digest, b"".join(site.to_bytes(8) for site in sorted(set(dropped)))]


def _endorsers(
    consortium: Consortium, plan: Plan, dropped: Iterable[int], offered: Iterable[Endorsement]
) -> dict[int, Endorsement]:
    names, story, sound = plan.names, _story(plan, dropped), {}
    for endorsement in offered:
        with suppress(WireError):
            name = names.get(endorsement.site, "")
            consortium.verify(name, endorsement.signature, "dropout list", *story)
            sound[endorsement.site] = endorsement
    return sound


class PinnedSecretShareSite(SecretShareSite):
    """Masks against every other member, and reveals seeds only for the agreed list."""

    name, pinned = NAME, True
    requests = (Pair, Endorse, UnmaskAgreed)

    def check(self, plan: Plan) -> None:
        """Insist on the complete graph, and on the quorum as the threshold."""
        pin = self.state.pinned
        pin.require_scheme("secret-share")
        if wire.decode(plan.terms, Terms) != _terms(pin.consortium, len(plan.cohort)):
            detail = f"the graph must be complete, with a threshold of {pin.consortium.quorum}"
            raise Refusal("weak-threshold", detail)

    def peers(self, plan: Plan, neighbours: Sequence[int], told: Neighbours) -> Sequence[Identity]:
        """Take the neighbours' keys from the plan's signed identities."""
        known = {identity.site: identity for identity in plan.identities}
        return [known[site] for site in neighbours]

    def answer(self, request: Message) -> Message:
        """Seal halves, sign a list, or reveal the seeds that a signed list calls for."""
        if isinstance(request, Pair):
            return super().answer(request)
        assert isinstance(request, Endorse | UnmaskAgreed)
        pin, plan = self.state.pinned, request.plan
        if isinstance(request, Endorse):
            self.recall(plan, Graph(plan), frozenset(request.dropped))
            signature = pin.signature("dropout list", *_story(plan, request.dropped))
            return Endorsement(site=self.state.site, signature=signature)
        signed = len(_endorsers(pin.consortium, plan, request.dropped, request.endorsements))
        if signed < pin.consortium.quorum:
            detail = f"{signed} sites signed the dropouts, and {pin.consortium.quorum} must"
            raise Refusal("no-agreement", detail)
        return super().answer(request)


class PinnedSecretShareCoordinator(SecretShareCoordinator):
    """Spends one more exchange on the sites' agreement."""

    name = NAME
    consortium: Consortium

    def __init__(self, consortium: Consortium) -> None:
        super().__init__(Risks())
        self.consortium = consortium

    def least_sites(self, sites: int, sampled: int) -> int:
        """The survivors must be a quorum."""
        return self.consortium.quorum

    def terms(self, sites: int, sampled: int) -> Terms:
        """Use the complete graph."""
        return _terms(self.consortium, sites)

    def unmask_requests(
        self, link: Link, plan: Plan, shares: Mapping[int, Share]
    ) -> Steps[Mapping[int, Unmask]]:
        """Have the survivors sign the list first."""
        requests = yield from super().unmask_requests(link, plan, shares)
        dropped = next(iter(requests.values())).dropped
        ask = Endorse(plan=plan, dropped=dropped)

        def enough(answers: Mapping[int, Endorsement]) -> bool:
            quorum, offered = self.consortium.quorum, answers.values()
            return (
                len(offered) >= quorum <= len(_endorsers(self.consortium, plan, dropped, offered))
            )

        answers = yield from link.ask(dict.fromkeys(shares, ask), Endorsement, enough=enough)
        signed = _endorsers(self.consortium, plan, dropped, answers.values())
        if len(signed) < self.consortium.quorum:
            raise RoundError(
                "too-few-holders",
                f"{len(signed)} sites signed the list of dropouts, and the quorum is "
                f"{self.consortium.quorum} ({link.explain(shares)})",
            )
        endorsements = tuple(signed.values())
        return {
            site: UnmaskAgreed(**dict(request), endorsements=endorsements)
            for site, request in requests.items()
            if site in signed or link.failures.get(site) == SLOW
        }

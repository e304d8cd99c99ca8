"""Key holders agree on who is in a sum before any of them decrypts.

Parts for different lists would combine into a weighted sum of the coordinator's choosing. So a
list that leaves out any full member needs the signatures of a threshold of holders first.
"""

from collections.abc import Collection, Iterable, Mapping

from flower_secure.errors import Refusal, RoundError, WireError
from flower_secure.protocol.link import Link, Steps
from flower_secure.protocol.messages import Name, Opening, Plan, SiteId
from flower_secure.protocol.pinning import CeremonyKey, Consortium, Pin
from flower_secure.protocol.wire import Message

_PURPOSE = "contributor list"


class EndorseList(Opening):
    """Asks a holder to sign the list of contributors. It signs one for each round and purpose."""

    sites: tuple[SiteId, ...]

    @property
    def acts(self) -> tuple[str, ...]:
        """Signing opens nothing yet."""
        return ("endorse",)


class ListEndorsement(Message):
    """A holder's signature on a plan and its contributors."""

    holder: Name
    signature: bytes


def endorse(pin: Pin, request: EndorseList) -> ListEndorsement:
    """Sign a list."""
    signature = pin.signature(_PURPOSE, *_story(request.plan, request.sites))
    return ListEndorsement(holder=pin.name, signature=signature)


def require(
    consortium: Consortium,
    pinned: CeremonyKey,
    plan: Plan,
    sites: Collection[int],
    offered: Collection[ListEndorsement],
) -> None:
    """Refuse these distinct contributors unless they are everyone, or enough holders signed."""
    if not offered and len(sites) == consortium.full:
        return
    signed = {each.holder for each in offered if _is_sound(consortium, pinned, plan, sites, each)}
    if len(signed) < pinned.key.threshold:
        detail = f"{len(signed)} key holders signed the list, and {pinned.key.threshold} must"
        raise Refusal("no-agreement", detail)


def gather(
    link: Link,
    consortium: Consortium,
    pinned: CeremonyKey,
    plan: Plan,
    sites: Collection[int],
    holders: Collection[int],
) -> Steps[dict[int, ListEndorsement]]:
    """Return the holders' signatures by node. A sum of everyone needs none, and no exchange."""
    if len(sites) == consortium.full:
        return {}
    request = EndorseList(plan=plan, sites=tuple(sites))

    def enough(answers: Mapping[int, ListEndorsement]) -> bool:
        offered = answers.values()
        signers = {
            each.holder for each in offered if _is_sound(consortium, pinned, plan, sites, each)
        }
        return len(signers) >= pinned.key.threshold

    answers = yield from link.ask(dict.fromkeys(holders, request), ListEndorsement, enough=enough)
    sound = {
        node: answer
        for node, answer in answers.items()
        if _is_sound(consortium, pinned, plan, sites, answer)
    }
    if (signed := len({answer.holder for answer in sound.values()})) < pinned.key.threshold:
        raise RoundError(
            "too-few-holders",
            f"{signed} of {pinned.key.holders} key holders answered, and the threshold is "
            f"{pinned.key.threshold} ({link.explain(holders)})",
        )
    return sound


def _is_sound(
    consortium: Consortium,
    pinned: CeremonyKey,
    plan: Plan,
    sites: Iterable[int],
    endorsement: ListEndorsement,
) -> bool:
    try:
        consortium.verify(endorsement.holder, endorsement.signature, _PURPOSE, *_story(plan, sites))
    except WireError:
        return False
    return endorsement.holder in pinned.holders


def _story(plan: Plan, sites: Iterable[int]) -> list[bytes]:
    return [plan.digest, b"".join(site.to_bytes(8) for site in sorted(set(sites)))]

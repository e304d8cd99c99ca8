"""Light mode: a small site hands its work, sealed, to a member that it names and trusts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from flower_secure.crypto import channel
from flower_secure.errors import MismatchError, Refusal, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import Identity, Plan
from flower_secure.protocol.pinning import require_one_bundle
from flower_secure.protocol.wire import Blob, Message
from flower_secure.sums.messages import Contribute, Parcel
from flower_secure.sums.rules import SiteRules

_log = logging.getLogger("flwr.secure")

Content = TypeVar("Content")


class Demands(Message):
    """What a light site's rules ask of a sum. It sees no plan, so its relay checks for it."""

    min_sites: int
    colluders: int
    schemes: tuple[str, ...]
    bundle: bytes

    def require(self, relay: Member, plan: Plan) -> None:
        """Refuse a plan that a full member with these rules would refuse."""
        require_one_bundle(plan, self.bundle)
        pin = relay.state.pinned
        consortium = replace(
            pin.consortium, colluders=max(self.colluders, pin.consortium.colluders)
        )
        relay.check_for(
            plan, self.min_sites, replace(pin, consortium=consortium, schemes=self.schemes)
        )


class _Sealed(Message):
    demands: Demands
    work: Blob


class _Owed(Message):
    demands: tuple[Demands, ...]


def check_relay(member: Member, relay: Identity) -> None:
    """Refuse to hand anything to another than the policy's relay."""
    if member.pin is None or not member.pin.relay:
        raise Refusal("no-relay", "this site's policy names no relay")
    try:
        signed = member.pin.consortium.credentials(relay, member.run)
    except WireError as error:
        raise Refusal("wrong-relay", str(error)) from None
    if (signed.name, signed.view) != (member.pin.relay, member.pin.view):
        raise Refusal("wrong-relay", f"the key is not that of {member.pin.relay!r} in this run")


def wrap(member: Member, rules: SiteRules, relay: Identity, label: bytes, content: bytes) -> Parcel:
    """Seal and sign a site's work and demands. The label says which sum and settings it is for."""
    pin = member.state.pinned
    demands = Demands(
        min_sites=rules.min_sites,
        colluders=pin.consortium.colluders,
        schemes=tuple(pin.schemes),
        bundle=pin.bundle,
    )
    inside = wire.encode(_Sealed(demands=demands, work=content))
    sealed = channel.seal(inside, relay.key, _address(pin.name, label))
    signature = pin.signature("hand-over", label, relay.key, sealed)
    return Parcel(sender=member.identity, sealed=sealed, signature=signature)


def unwrap(
    member: Member, request: Contribute, label: bytes, read: Callable[[bytes], Content]
) -> tuple[dict[int, Content], list[Demands]]:
    """Return by node the sound hand-overs that the plan suits, one a member, and their demands."""
    found: dict[str, tuple[int, Content]] = {}
    demands = []
    for parcel in request.parcels:
        try:
            inside = wire.decode(_open(member, parcel, label), _Sealed)
            inside.demands.require(member, request.plan)
            found[parcel.sender.name] = parcel.sender.site, read(bytes(inside.work))
            demands.append(inside.demands)
        except (WireError, MismatchError, Refusal) as error:
            _log.warning("A hand-over from node %d is left out: %s.", parcel.sender.site, error)
    return dict(found.values()), demands


class Owed:
    """The demands on work that a relay still has: for a second attempt, or held back."""

    def __init__(self, member: Member, purpose: str) -> None:
        self._member, self._name = member, f"owed/{purpose}"

    def note(self, demands: Sequence[Demands], *, besides_earlier: bool) -> None:
        """Remember the demands on new work, which may have some of the earlier work in it."""
        distinct = tuple(dict.fromkeys([*demands, *(self._read() if besides_earlier else ())]))
        self._member.memory.pop(self._name, None)
        if distinct:
            self._member.memory[self._name] = wire.encode(_Owed(demands=distinct))

    def require(self, plan: Plan) -> None:
        """Refuse a plan that breaks any, since merged work cannot be taken apart."""
        for demands in self._read():
            demands.require(self._member, plan)

    def _read(self) -> tuple[Demands, ...]:
        stored = self._member.memory.get(self._name)
        return () if stored is None else wire.decode(stored, _Owed).demands


def _open(member: Member, parcel: Parcel, label: bytes) -> bytes:
    pin, sealed = member.state.pinned, bytes(parcel.sealed)
    sender = pin.consortium.credentials(parcel.sender, member.run)
    if sender.name not in pin.relays_for or sender.relay != pin.name:
        raise WireError("the policies of its sender and of this site do not name each other")
    key = member.state.key
    pin.consortium.verify(sender.name, parcel.signature, "hand-over", label, key.public, sealed)
    return key.unseal(sealed, _address(sender.name, label))


def _address(sender: str, label: bytes) -> bytes:
    return channel.label("hand-over", sender.encode(), label)

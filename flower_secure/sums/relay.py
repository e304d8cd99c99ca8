"""Light mode: a small site hands its work, sealed, to a member that it names and trusts."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from flower_secure.crypto import channel
from flower_secure.errors import Refusal, WireError
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import Identity
from flower_secure.sums.messages import Parcel

_log = logging.getLogger("flwr.secure")

Content = TypeVar("Content")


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


def wrap(member: Member, relay: Identity, label: bytes, content: bytes) -> Parcel:
    """Seal and sign a site's work. The label says which sum and settings it was made for."""
    pin = member.state.pinned
    sealed = channel.seal(content, relay.key, _address(pin.name, label))
    signature = pin.signature("hand-over", label, relay.key, sealed)
    return Parcel(sender=member.identity, sealed=sealed, signature=signature)


def unwrap(
    member: Member, parcels: Sequence[Parcel], label: bytes, read: Callable[[bytes], Content]
) -> dict[int, Content]:
    """Return the sound hand-overs, at most one from each light member, by node."""
    found: dict[str, tuple[int, Content]] = {}
    for parcel in parcels:
        try:
            found[parcel.sender.name] = parcel.sender.site, read(_open(member, parcel, label))
        except (WireError, Refusal) as error:
            _log.warning("A hand-over from node %d is left out: %s.", parcel.sender.site, error)
    return dict(found.values())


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

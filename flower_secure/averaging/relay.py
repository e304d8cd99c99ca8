"""Light mode: a small site hands its update, sealed, to a member that it names and trusts."""

import logging
from collections.abc import Collection, Sequence

import numpy as np

from flower_secure.averaging import pending
from flower_secure.averaging.update import Result, Task, Update
from flower_secure.crypto import channel
from flower_secure.errors import Refusal, WireError
from flower_secure.protocol.member import Member
from flower_secure.protocol.messages import Identity
from flower_secure.sums.messages import DP_SETTINGS, Metrics, Parcel

_log = logging.getLogger("flwr.secure")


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


def wrap(member: Member, sender: Identity, relay: Identity, label: bytes, update: Update) -> Parcel:
    """Seal and sign an update. The label says which sum, model and settings it was made for."""
    pin = member.state.pinned
    sealed = channel.seal(pending.pack(update), relay.key, _address(pin.name, label))
    signature = pin.signature("hand-over", label, relay.key, sealed)
    return Parcel(sender=sender, sealed=sealed, signature=signature)


def unwrap(
    member: Member, parcels: Sequence[Parcel], label: bytes, task: Task
) -> dict[int, Update]:
    """Return the sound hand-overs, at most one from each light member, by node."""
    updates: dict[str, tuple[int, Update]] = {}
    for parcel in parcels:
        try:
            updates[parcel.sender.name] = parcel.sender.site, _open(member, parcel, label, task)
        except (WireError, Refusal) as error:
            _log.warning("A hand-over from node %d is left out: %s.", parcel.sender.site, error)
    return dict(updates.values())


def merge(own: Update, others: Sequence[Update], totals: Collection[str]) -> Update:
    """Return the one update that adds to a sum what all of these would."""
    updates = [own, *others]
    weight = sum(update.weight for update in updates)
    shares = [update.weight / weight for update in updates]
    changes = [
        sum(share * change for share, change in zip(shares, tensors, strict=True))
        for tensors in zip(*(update.changes() for update in updates), strict=True)
    ]
    metrics: Metrics = {name: own.metrics[name] for name in DP_SETTINGS if name in own.metrics}
    for name, value in own.metrics.items():
        values = [update.metrics[name] for update in updates if name in update.metrics]
        alike = len(values) == len(updates) and all(np.shape(x) == np.shape(value) for x in values)
        if alike and name not in DP_SETTINGS:
            factors = [1.0] * len(updates) if name in totals else shares
            metrics[name] = np.dot(factors, np.array(values)).tolist()
    return Update(weight, metrics, [np.asarray(change) for change in changes])


def _open(member: Member, parcel: Parcel, label: bytes, task: Task) -> Update:
    pin, sealed = member.state.pinned, bytes(parcel.sealed)
    sender = pin.consortium.credentials(parcel.sender, member.run)
    if sender.name not in pin.relays_for or sender.relay != pin.name:
        raise WireError("the policies of its sender and of this site do not name each other")
    key = member.state.key
    pin.consortium.verify(sender.name, parcel.signature, "hand-over", label, key.public, sealed)
    try:
        update = pending.unpack(key.unseal(sealed, _address(sender.name, label)), task.model)
        tensors = {
            name: start + change.reshape(start.shape)
            for (name, start), change in zip(task.model.items(), update.changes(), strict=False)
        }
    except (ValueError, TypeError):
        raise WireError("it does not fit the model") from None
    # A bad update from the light site must not make the relay's own one decline.
    wide = {name: start.astype(np.float64) for name, start in task.model.items()}
    Update.check(Task(task.purpose, wide, task.run), Result(update.weight, tensors))
    return update


def _address(sender: str, label: bytes) -> bytes:
    return channel.label("hand-over", sender.encode(), label)

"""What a request says in public, as the fields of a line. Both sides describe it alike."""

import hashlib
from collections.abc import Collection, Mapping
from contextlib import suppress

from flower_secure.averaging.layout import Layout
from flower_secure.errors import MismatchError, WireError
from flower_secure.protocol import wire
from flower_secure.protocol.messages import Hello, Opening, Plan, SumId
from flower_secure.protocol.paillier import Deal, Decrypt
from flower_secure.protocol.paillier_pinned import DecryptSigned, EndorseList
from flower_secure.protocol.pinning import Consortium
from flower_secure.protocol.secret_share import Unmask
from flower_secure.protocol.secret_share_pinned import Endorse, UnmaskAgreed
from flower_secure.protocol.wire import Frame, Message
from flower_secure.sums.bounded.layout import BoundedLayout, WrittenAsk
from flower_secure.sums.messages import Contribute, HandOver
from flower_secure.trust.audit.chain import Fields

# Or the logs of a large open cohort would grow with the square of its size.
MOST_LISTED = 100
_MOST_PARAMETERS = 1000

_STEPS: Mapping[type[Message], str] = {
    Hello: "greet",
    Deal: "deal",
    HandOver: "hand-over",
    Contribute: "contribute",
    Endorse: "endorse",
    EndorseList: "endorse",
    Unmask: "unmask",
    UnmaskAgreed: "unmask",
    Decrypt: "decrypt",
    DecryptSigned: "decrypt",
}


def of_party(role: str, name: str | None, run: int, consortium: Consortium | None) -> Fields:
    """Return what every line begins with. Ids are text, since JSON readers round large numbers."""
    key = None if consortium is None else consortium.key
    return {
        "role": role,
        "party": name,
        "roster": None if consortium is None else consortium.fingerprint.hex(),
        "key_epoch": None if key is None else key.epoch,
        "protocol_version": wire.VERSION,
        "run": str(run),
    }


def of_request(request: Message) -> Fields:
    """Describe a request, which may be one that the site refuses."""
    fields: Fields = {"step": _STEPS.get(type(request), type(request).__name__.lower())}
    if isinstance(request, HandOver):
        fields |= _of_sum(request.sum_id)
        return fields | _of_layout(request.layout) | {"relay": request.relay.name}
    if not isinstance(request, Contribute | Opening):
        return fields
    plan = request.plan
    fields |= _of_sum(plan.sum_id) | {"plan": plan.digest.hex(), "protocol": plan.protocol}
    fields |= _of_layout(plan.layout)
    fields["sites"] = len(plan.cohort)
    if plan.identities or len(plan.cohort) <= MOST_LISTED:
        fields["participants"] = named(plan.cohort, plan.names)
        if (summed := _summed(request, plan)) is not None:
            fields["summed"] = named(summed, plan.names)
    return fields


def name_of(site: int, names: Mapping[int, str]) -> str:
    """Return a site's name in the roster, or else its node id."""
    return names.get(site) or str(site)


def named(sites: Collection[int], names: Mapping[int, str]) -> list[str]:
    """List sites in an order that every party agrees on."""
    return sorted(name_of(site, names) for site in sites)


def _of_layout(written: Frame) -> Fields:
    with suppress(WireError, MismatchError):
        layout = wire.decode(written, Layout, BoundedLayout)
        if isinstance(layout, Layout):
            return {"model": layout.model.hex()}
        if isinstance(layout, BoundedLayout):
            return {"inquiry": layout.inquiry.hex(), "asks": list(map(_of_ask, layout.asks))}
    return {}


def _of_ask(written: WrittenAsk) -> Fields:
    """Coefficients that were chosen to single out a patient would show here."""
    fields: Fields = {"analysis": written.analysis, "step": written.step, "part": written.part}
    if len(parameters := written.read().parameters) <= _MOST_PARAMETERS:
        return fields | {"parameters": parameters.tolist()}
    return fields | {"parameters": hashlib.sha256(written.parameters).hexdigest()}


def _of_sum(sum_id: SumId) -> Fields:
    return sum_id.model_dump(exclude={"run"})


def _summed(request: Message, plan: Plan) -> Collection[int] | None:
    if isinstance(request, Endorse | Unmask):
        return set(plan.cohort) - set(request.dropped)
    if isinstance(request, EndorseList):
        return request.sites
    if isinstance(request, DecryptSigned):
        return [signed.site for signed in request.contributions]
    return None

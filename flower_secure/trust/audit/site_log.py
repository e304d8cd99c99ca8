"""A site's log: one line for each message, written before the reply leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flower_secure.encoding.model import Model
from flower_secure.protocol.messages import Declined
from flower_secure.protocol.paillier import Part
from flower_secure.protocol.paillier_pinned import ProvenPart
from flower_secure.protocol.pinning import Pin
from flower_secure.protocol.secret_share import Seeds
from flower_secure.protocol.wire import Message
from flower_secure.sums.messages import Contribute, Contribution, HandedOver
from flower_secure.trust.audit import dataset, facts
from flower_secure.trust.audit.chain import Chain, Fields, Head
from flower_secure.trust.audit.outline import outline

_LONGEST_TYPE = 64


@dataclass(frozen=True)
class SiteLog:
    """One node's lines in one run. With a pin they are signed."""

    path: Path
    durable: bool
    fingerprint_key: Path
    run: int
    node: int
    pin: Pin | None = None

    def require_ready(self, with_key: bool) -> None:
        """Raise FileError now, so that nothing is spent on an answer that cannot be logged."""
        Chain(self.path, self.durable).require_appendable()
        if with_key:
            dataset.fingerprint(self.fingerprint_key, [])

    def answered(
        self,
        request: Message | None,
        answer: Message,
        seen: Head | None,
        data: Sequence[bytes],
        model: Model,
    ) -> Head:
        """Log a request, None if it was unreadable, with the coordinator's head that came along."""
        fields = {} if request is None else facts.of_request(request)
        if isinstance(request, Contribute) and isinstance(answer, Contribution):
            senders = {parcel.sender.site: parcel.sender.name for parcel in request.parcels}
            fields["contributed"] = answer.share is not None
            if answer.relayed:
                fields["relayed"] = facts.named(answer.relayed, senders)
        if isinstance(answer, Contribution | HandedOver):
            fields["epsilon"], fields["delta"], *_ = answer.dp_settings
            if self.pin is not None:
                fields["outline"] = outline(model)
        if isinstance(answer, Part | ProvenPart | Seeds):
            fields["share_used"] = "seeds" if isinstance(answer, Seeds) else "key"
        if data:
            fields["dataset"] = dataset.fingerprint(self.fingerprint_key, data)
        if seen is not None:
            fields["heads"] = {"coordinator": seen}
        return self._append(fields, answer.code if isinstance(answer, Declined) else None)

    def plain(self, message_type: str, refusal: str | None) -> None:
        """Log a message that was answered in clear, or refused before any sum."""
        self._append({"step": "message", "message_type": message_type[:_LONGEST_TYPE]}, refusal)

    def _append(self, fields: Fields, refusal: str | None) -> Head:
        pin = self.pin
        name, consortium, sign = (pin.name, pin.consortium, pin.sign) if pin else (None, None, None)
        party = facts.of_party("site", name, self.run, consortium)
        party |= {"node": str(self.node), "event": "answer" if refusal is None else "refusal"}
        code = {} if refusal is None else {"code": refusal}
        return Chain(self.path, self.durable, sign).append(party | code | fields)

"""What the sites and the coordinator write in their audit logs.

A site logs each message before its reply leaves. The coordinator logs each exchange before it
begins, and each round's outcome. Both describe a request alike, by what it says in public.
"""

import hashlib
import hmac
import math
import os
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from flower_secure.averaging.layout import Layout
from flower_secure.crypto import channel
from flower_secure.encoding.model import Model, Tensor, model_digest
from flower_secure.errors import FileError, MismatchError, WireError
from flower_secure.files import clear_drafts, create_atomically, make_folder, write_atomically
from flower_secure.protocol import wire
from flower_secure.protocol.link import Exchange, Opened
from flower_secure.protocol.messages import Declined, Hello, Opening, Plan, SumId
from flower_secure.protocol.paillier import Deal, Decrypt, Part
from flower_secure.protocol.paillier_pinned import DecryptSigned, EndorseList, ProvenPart
from flower_secure.protocol.pinning import Consortium, Pin
from flower_secure.protocol.secret_share import Seeds, Unmask
from flower_secure.protocol.secret_share_pinned import Endorse, UnmaskAgreed
from flower_secure.protocol.wire import Frame, Message
from flower_secure.sums.bounded.layout import BoundedLayout, WrittenAsk
from flower_secure.sums.messages import Contribute, Contribution, HandedOver, HandOver
from flower_secure.sums.round import RoundReport
from flower_secure.trust.audit.chain import Chain, ChainEnd, Fields

if TYPE_CHECKING:
    from flower_secure.trust.identity import UnlockedIdentity

_LONGEST_TYPE = 64

Value = TypeVar("Value")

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

OUTLINE_SIZE = 4
_OUTLINE_BLOCK = 1 << 14
# Wide enough for a model that was rounded to float16.
_RELATIVE, _ABSOLUTE = 1e-3, 1e-6

FINGERPRINT_KEY_FILE = "fingerprint.key"
_KEY_BYTES = 32

_noted: ContextVar[list[bytes] | None] = ContextVar("noted data", default=None)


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
            data_fingerprint(self.fingerprint_key, [])

    def answered(
        self,
        request: Message | None,
        answer: Message,
        seen: ChainEnd | None,
        data: Sequence[bytes],
        model: Model,
    ) -> ChainEnd:
        """Log a request, None if it was unreadable, with the coordinator's head that came along."""
        fields = {} if request is None else _request_fields(request)
        if isinstance(request, Contribute) and isinstance(answer, Contribution):
            senders = {parcel.sender.site: parcel.sender.name for parcel in request.parcels}
            fields["contributed"] = answer.share is not None
            if answer.relayed:
                fields["relayed"] = site_names(answer.relayed, senders)
        if isinstance(answer, Contribution | HandedOver):
            fields["epsilon"], fields["delta"], *_ = answer.dp_settings
            if self.pin is not None:
                fields["outline"] = outline(model)
        if isinstance(answer, Part | ProvenPart | Seeds):
            fields["share_used"] = "seeds" if isinstance(answer, Seeds) else "key"
        if data:
            fields["dataset"] = data_fingerprint(self.fingerprint_key, data)
        if seen is not None:
            fields["heads"] = {"coordinator": seen}
        return self._append(fields, answer.code if isinstance(answer, Declined) else None)

    def plain(self, message_type: str, refusal: str | None) -> None:
        """Log a message that was answered in clear, or refused before any sum."""
        self._append({"step": "message", "message_type": message_type[:_LONGEST_TYPE]}, refusal)

    def _append(self, fields: Fields, refusal: str | None) -> ChainEnd:
        pin = self.pin
        name, consortium, sign = (pin.name, pin.consortium, pin.sign) if pin else (None, None, None)
        party = _party_fields("site", name, self.run, consortium)
        party |= {"node": str(self.node), "event": "answer" if refusal is None else "refusal"}
        code = {} if refusal is None else {"code": refusal}
        return Chain(self.path, self.durable, sign).append(party | code | fields)


@dataclass(frozen=True)
class CoordinatorLog:
    """The lines of one run. `transcripts` is a folder for the sums that anyone can check."""

    path: Path
    durable: bool
    run: int
    consortium: Consortium | None = None
    identity: "UnlockedIdentity | None" = None
    transcripts: Path | None = None

    def asking(self, report: RoundReport, exchange: Exchange) -> ChainEnd:
        """Log requests that are about to leave."""
        fields = {} if exchange.example is None else _request_fields(exchange.example)
        # One example cannot speak for light sites with different relays. The outcome does.
        fields.pop("relay", None)
        # The line bears the round's purpose, by which its outcome is found.
        fields.pop("purpose", None)
        return self._append("request", report, fields | {"asked": len(exchange.frames)})

    def outcome(
        self,
        report: RoundReport,
        opened: list[Opened],
        heads: Mapping[int, ChainEnd],
        models: tuple[Model, Model | None],
        error: str | None,
    ) -> None:
        """Log a round, with the model that was sent and the one that came of it."""

        def by_name(values: Mapping[int, Value]) -> dict[str, Value]:
            return {_site_name(site, report.names): value for site, value in values.items()}

        def public(name: str) -> dict[str, float]:
            return by_name({site: own[name] for site, own in report.public.items() if name in own})

        sent, result = models
        relays = {light: _site_name(via, report.names) for light, via in report.relays.items()}
        fields = {
            "code": error,
            "model": model_digest(sent).hex(),
            "outline": outline(sent),
            "new_model": None if result is None else model_digest(result).hex(),
            "participants": site_names(report.cohort, report.names),
            "counted": site_names(report.counted, report.names),
            "left_out": by_name(report.left_out),
            "faults": by_name(report.faults),
            "relays": by_name(relays),
            "epsilons": public("dp-epsilon"),
            "deltas": public("dp-delta"),
            "opened": [self._keep(each) for each in opened],
            "heads": by_name(heads),
        }
        self._append("round" if error is None else "failed-round", report, fields)

    def _keep(self, opened: Opened) -> Fields:
        plan = opened.plan
        fields = {"plan": plan.digest.hex(), "summed": site_names(opened.sites, plan.names)}
        # The hash of a short sum can be searched for, so it is logged only beside a transcript.
        if self.transcripts is not None and opened.transcript is not None:
            name = f"{self.run}-{plan.sum_id.round}-{plan.sum_id.purpose}-{plan.digest.hex()[:16]}"
            frame = wire.encode(opened.transcript)
            write_atomically(self.transcripts / f"{name}.transcript", frame, 0o600)
            fields["sum"] = opened.digest.hex()
        return fields

    def _append(self, event: str, report: RoundReport, fields: Fields) -> ChainEnd:
        name, sign = (self.identity.name, self.identity.sign) if self.identity else (None, None)
        party = _party_fields("coordinator", name, self.run, self.consortium)
        party |= {"event": event, "round": report.round, "purpose": report.purpose}
        return Chain(self.path, self.durable, sign).append(party | fields)


def _party_fields(role: str, name: str | None, run: int, consortium: Consortium | None) -> Fields:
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


def _request_fields(request: Message) -> Fields:
    """Describe a request, which may be one that the site refuses."""
    fields: Fields = {"step": _STEPS.get(type(request), type(request).__name__.lower())}
    if isinstance(request, HandOver):
        fields |= _sum_fields(request.sum_id)
        return fields | _layout_fields(request.layout) | {"relay": request.relay.name}
    if not isinstance(request, Contribute | Opening):
        return fields
    plan = request.plan
    fields |= _sum_fields(plan.sum_id) | {"plan": plan.digest.hex(), "protocol": plan.protocol}
    fields |= _layout_fields(plan.layout)
    fields["sites"] = len(plan.cohort)
    if plan.identities or len(plan.cohort) <= MOST_LISTED:
        fields["participants"] = site_names(plan.cohort, plan.names)
        if (summed := _summed(request, plan)) is not None:
            fields["summed"] = site_names(summed, plan.names)
    return fields


def _site_name(site: int, names: Mapping[int, str]) -> str:
    """Return a site's name in the roster, or else its node id."""
    return names.get(site) or str(site)


def site_names(sites: Collection[int], names: Mapping[int, str]) -> list[str]:
    """List sites in an order that every party agrees on."""
    return sorted(_site_name(site, names) for site in sites)


def _layout_fields(written: Frame) -> Fields:
    with suppress(WireError, MismatchError):
        layout = wire.decode(written, Layout, BoundedLayout)
        if isinstance(layout, Layout):
            return {"model": layout.model.hex()}
        if isinstance(layout, BoundedLayout):
            return {"inquiry": layout.inquiry.hex(), "asks": list(map(_ask_fields, layout.asks))}
    return {}


def _ask_fields(written: WrittenAsk) -> Fields:
    """Coefficients that were chosen to single out a patient would show here."""
    fields: Fields = {"analysis": written.analysis, "step": written.step, "part": written.part}
    if len(parameters := written.read().parameters) <= _MOST_PARAMETERS:
        return fields | {"parameters": parameters.tolist()}
    return fields | {"parameters": hashlib.sha256(written.parameters).hexdigest()}


def _sum_fields(sum_id: SumId) -> Fields:
    return sum_id.model_dump(exclude={"run"})


def _summed(request: Message, plan: Plan) -> Collection[int] | None:
    if isinstance(request, Endorse | Unmask):
        return set(plan.cohort) - set(request.dropped)
    if isinstance(request, EndorseList):
        return request.sites
    if isinstance(request, DecryptSigned):
        return [signed.site for signed in request.contributions]
    return None


def outline(model: Model) -> list[float] | None:
    """Give a few numbers that are close for models whose values are close, as hashes are not.

    They are sums of the floating-point values under fixed signs, whatever the tensors' names,
    widths and order.
    """
    sums, signs = np.zeros(OUTLINE_SIZE), _signs()
    with np.errstate(all="ignore"):
        for values in (tensor.ravel() for tensor in model.values() if tensor.dtype.kind == "f"):
            for number, start in enumerate(range(0, values.size, _OUTLINE_BLOCK)):
                block = values[start : start + _OUTLINE_BLOCK].astype(np.float64)
                block[np.isinf(block)] = 0  # A mask's infinities would drown the rest.
                sums += signs[:, number % _OUTLINE_BLOCK] * (signs[:, : block.size] @ block)
    rounded = [float(f"{value:.4e}") for value in sums]
    return rounded if model and all(map(math.isfinite, rounded)) else None


def are_close(one: Sequence[float], other: Sequence[float]) -> bool:
    """Tell whether two outlines are of nearly the same model."""
    return math.dist(one, other) <= _RELATIVE * math.hypot(*one) + _ABSOLUTE


@cache
def _signs() -> Tensor:
    stream = hashlib.shake_128(b"flower-secure/outline").digest(OUTLINE_SIZE * _OUTLINE_BLOCK // 8)
    return (
        2.0 * np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(OUTLINE_SIZE, _OUTLINE_BLOCK)
        - 1
    )


def note_dataset(*parts: ArrayLike | os.PathLike[str]) -> None:
    """Name the data that this call of the app uses, for the fingerprint in the site's audit log.

    Each part is an array, a table, bytes, or the `Path` of a file. Outside `secure_mod` this does
    nothing. `DPClient` calls it by itself.
    """
    if (noted := _noted.get()) is not None:
        noted.extend(map(_data_digest, parts))


@contextmanager
def watching_data() -> Iterator[list[bytes]]:
    """Collect the digests of the data that is noted in the block."""
    noted: list[bytes] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def data_fingerprint(key_file: Path, digests: Sequence[bytes]) -> str:
    """Return HMAC-SHA256 of the digests. The key, made on first use, stops a reader's guesses."""
    try:
        if not key_file.exists():
            make_folder(key_file.parent)
            create_atomically(key_file, secrets.token_bytes(_KEY_BYTES), 0o600)
        clear_drafts(key_file.parent)
        key = key_file.read_bytes()
    except OSError as error:
        raise FileError(f"the key {key_file} cannot be used: {error.strerror}") from None
    if len(key) != _KEY_BYTES:
        raise FileError(f"the key {key_file} is damaged: restore it, or remove it for a new one")
    return hmac.digest(key, channel.label("dataset", *digests), "sha256").hex()


def _data_digest(part: ArrayLike | os.PathLike[str]) -> bytes:
    if isinstance(part, os.PathLike):
        with open(part, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    array = np.asarray(part)
    # An array of objects holds addresses, which differ from one process to the next.
    return model_digest({"": array.astype(str) if array.dtype.hasobject else array})

"""Transcripts of wire version 1, read and replayed by that version's rules. Never change those.

It repeats parts of `protocol/` on purpose, since those move on and stored files do not. Of the live
protocol it takes only the consortium's public keys. The order of the fields is part of the format:
a plan's digest covers it.
"""

import hashlib
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgpack
import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from gmpy2 import mpz
from pydantic import BaseModel, ConfigDict, Field

from flower_secure.crypto import channel, paillier, proofs, ring, threshold
from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.threshold import ThresholdKey
from flower_secure.errors import WireError
from flower_secure.protocol.pinning import Consortium

VERSION = 1

_START = b"FLSC" + VERSION.to_bytes(2)
_PREFIX_BYTES = 10
_DIGEST_BYTES = 32
_MAX_HEADER_BYTES = 1 << 22
_BLOB = 1
_INLINE_BYTES = 128

_SiteId = Annotated[int, Field(ge=0, lt=1 << 64)]

_CHECK_VALUE_BITS = 61
_LEAST_LIMIT = 127


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)


class _Framed(_Stored):
    tag: ClassVar[str]


class _SumId(_Stored):
    run: _SiteId
    series: str
    round: int
    purpose: str
    attempt: int


class _Credentials(_Stored):
    name: str
    view: bytes
    relay: str
    signature: bytes


class _Identity(_Stored):
    site: _SiteId
    key: bytes
    credentials: _Credentials


class StoredPlan(_Framed):
    """All that was public about one sum."""

    tag = "Plan"
    sum_id: _SumId
    cohort: Annotated[tuple[_SiteId, ...], Field(min_length=2, max_length=50_000)]
    min_sites: Annotated[int, Field(ge=2)]
    length: Annotated[int, Field(ge=0, le=1 << 29)]
    bits: Annotated[int, Field(ge=2, le=60)]
    protocol: str
    terms: bytes
    layout: bytes
    identities: tuple[_Identity, ...]

    @cached_property
    def digest(self) -> bytes:
        """The digest that the plan had as a frame of its own."""
        blobs: list[bytes] = []

        def plain(value: object) -> object:
            if isinstance(value, _Stored):
                return {name: plain(getattr(value, name)) for name in type(value).model_fields}
            if isinstance(value, tuple):
                return [plain(item) for item in value]
            if isinstance(value, bytes) and len(value) > _INLINE_BYTES:
                blobs.append(value)
                return msgpack.ExtType(_BLOB, len(value).to_bytes(8))
            return value

        header = msgpack.packb([self.tag, b"", plain(self)])
        return hashlib.sha256(b"".join([_START, len(header).to_bytes(4), header, *blobs])).digest()

    @property
    def names(self) -> dict[int, str]:
        """The names that the identities claim, by node."""
        return {identity.site: identity.credentials.name for identity in self.identities}


class _Key(_Stored):
    modulus: bytes
    base: bytes
    holders: int
    threshold: int


class StoredTerms(_Framed):
    """The key of a sum. Only packed sums had transcripts."""

    tag = "Terms"
    key: _Key
    scheme: Literal["packed"]


class _Share(_Stored):
    vector: bytes
    attachment: bytes
    signature: bytes


class StoredContribution(_Stored):
    """One site's ciphertexts, with their proof and its signature."""

    site: _SiteId
    vector_digest: bytes
    share: _Share


class StoredTranscript(_Framed):
    """All that it takes to check one packed sum."""

    tag = "Transcript"
    plan: StoredPlan
    contributions: tuple[StoredContribution, ...]
    roots: bytes


_Expected = TypeVar("_Expected", bound=_Framed)


def is_frame(frame: bytes) -> bool:
    """Tell whether these bytes claim to be a frame of version 1."""
    return frame.startswith(_START)


def decode(frame: bytes, expected: type[_Expected]) -> _Expected:
    """Read a frame of this type, or raise WireError."""
    if not is_frame(frame):
        raise WireError("the message is not a flower-secure frame of version 1")
    content = memoryview(frame)[:-_DIGEST_BYTES]
    if hashlib.sha256(content).digest() != frame[-_DIGEST_BYTES:]:
        raise WireError("the message does not match its digest")
    end = _PREFIX_BYTES + int.from_bytes(content[len(_START) : _PREFIX_BYTES])
    try:
        tag, answers, fields = _read_header(content[_PREFIX_BYTES:end], content[end:])
        if (tag, answers) != (expected.tag, b""):
            raise ValueError("another message")
        return expected.model_validate(fields)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise WireError(f"the message is not a well-formed {expected.tag}") from None


def _read_header(header: memoryview, blobs: memoryview) -> Any:
    # Walking the header without building it proves that its counts are real.
    walker = msgpack.Unpacker(max_buffer_size=_MAX_HEADER_BYTES)
    walker.feed(header)
    walker.skip()

    def take(code: int, length: bytes) -> bytes:
        nonlocal blobs
        size = int.from_bytes(length)
        if code != _BLOB or size > len(blobs):
            raise ValueError("a blob runs past the end")
        blob, blobs = blobs[:size], blobs[size:]
        return bytes(blob)

    content = msgpack.unpackb(header, ext_hook=take, use_list=False)
    if len(blobs):
        raise ValueError("bytes are left over")
    return content


def proven_digest(consortium: Consortium, transcript: StoredTranscript) -> bytes:
    """Return the hash of the sum that a transcript proves, as a log has it."""
    plan, offered = transcript.plan, transcript.contributions
    _check_cohort(consortium, plan)
    key = _pinned_key(consortium, plan)
    if len({each.site for each in offered}) < len(offered):
        raise WireError("a site's contribution is there twice")
    if len(offered) < plan.min_sites:
        raise WireError(f"the sum has {len(offered)} contributions and needs {plan.min_sites}")

    # Each site shifted its values up by the limit. The check value's limbs follow the values.
    limit = ((1 << (plan.bits - 1)) - 1) // len(plan.cohort)
    if limit < _LEAST_LIMIT:
        raise WireError("the plan's bits are too few for its cohort")
    width = plan.length + -(-_CHECK_VALUE_BITS // ((limit + 1).bit_length() - 1))
    slots = key.public.slots(plan.bits)
    count = -(-width // slots)

    vectors = [_verified(consortium, plan, key.public, count, each) for each in offered]
    roots = paillier.from_bytes(transcript.roots, key.public.size)
    plaintexts = threshold.decrypt(key, paillier.add_twice(key.public, vectors), roots)
    shifted = np.array(paillier.unpack_slots(plaintexts, plan.bits, slots), np.int64)
    total = ring.zeros(width, plan.bits)
    total[:] = shifted[:width] - len(offered) * limit
    return hashlib.sha256(total.astype("<i8").tobytes()).digest()


def _check_cohort(consortium: Consortium, plan: StoredPlan) -> None:
    if tuple(identity.site for identity in plan.identities) != plan.cohort:
        raise WireError("the plan does not have an identity for each site")
    for identity in plan.identities:
        claimed = identity.credentials
        parts = [plan.sum_id.run.to_bytes(8), identity.site.to_bytes(8), identity.key]
        parts += [claimed.view, claimed.relay.encode()]
        _check_signature(consortium, claimed.name, claimed.signature, "identity", parts)
    names = set(plan.names.values())
    if len(names) < len(plan.cohort) or not names.isdisjoint(consortium.light):
        raise WireError("the cohort has a member twice, or one that may only use a relay")
    if len({identity.credentials.view for identity in plan.identities}) > 1:
        raise WireError("the cohort's sites were given different run configs")


def _pinned_key(consortium: Consortium, plan: StoredPlan) -> ThresholdKey:
    stated = decode(plan.terms, StoredTerms).key
    public = PublicKey(int.from_bytes(stated.modulus), int.from_bytes(stated.base))
    key = ThresholdKey(public, stated.holders, stated.threshold)
    if consortium.key is None or key != consortium.key.key:
        raise WireError("the plan's key is not the consortium's")
    return key


def _verified(
    consortium: Consortium, plan: StoredPlan, key: PublicKey, count: int, signed: StoredContribution
) -> list[mpz]:
    site, attachment = signed.site.to_bytes(8), signed.share.attachment
    parts = [plan.digest, site, signed.vector_digest, hashlib.sha256(attachment).digest()]
    name = plan.names.get(signed.site, "")
    _check_signature(consortium, name, signed.share.signature, "contribution", parts)
    size = count * 2 * key.size
    ciphertexts = paillier.from_bytes(attachment[:size], 2 * key.size)
    context = channel.label("contribution", plan.digest, site)
    proofs.check_plaintexts(key, ciphertexts, attachment[size:], context)
    return ciphertexts


def _check_signature(
    consortium: Consortium, name: str, signature: bytes, purpose: str, parts: list[bytes]
) -> None:
    statement = channel.label(f"signed/{purpose}", consortium.fingerprint, *parts)
    try:
        Ed25519PublicKey.from_public_bytes(consortium.members[name]).verify(signature, statement)
    except (KeyError, InvalidSignature):
        raise WireError(f"a signed {purpose} is not from the member that it names") from None

"""Version 1 of the wire, as far as stored transcripts need it. Never change what it reads.

It repeats parts of `protocol/` on purpose, since those move on and stored files do not. The order
of the fields is part of the format: a plan's digest covers it.
"""

import hashlib
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgpack
from pydantic import BaseModel, ConfigDict, Field

from flower_secure.errors import WireError

VERSION = 1

_START = b"FLSC" + VERSION.to_bytes(2)
_PREFIX_BYTES = 10
_DIGEST_BYTES = 32
_MAX_HEADER_BYTES = 1 << 22
_BLOB = 1
_INLINE_BYTES = 128

_SiteId = Annotated[int, Field(ge=0, lt=1 << 64)]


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

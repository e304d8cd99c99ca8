"""Typed messages as bytes.

A frame is, in order: "FLSC"; the version (2 bytes); the header's length (4 bytes); the header;
the blobs; and the SHA-256 of all that. The header is MessagePack for [type, the digest of the
request that this answers, fields]. Bulk data stands in it only as a length, so it is never
copied when read, and no length or count can claim more memory than the frame really holds.
"""

import hashlib
from typing import Annotated, Any, TypeVar

import msgpack
from pydantic import BaseModel, ConfigDict, PlainValidator

from flower_secure.errors import MismatchError, WireError

VERSION = 3
MAX_FRAME_BYTES = 1 << 32
MAX_HEADER_BYTES = 1 << 22
DIGEST_BYTES = 32

_MAGIC = b"FLSC"
_PREFIX_BYTES = 10
_BLOB = 1
_INLINE_BYTES = 128


def _blob(value: object) -> bytes | memoryview:
    if not isinstance(value, bytes | memoryview):
        raise ValueError("not bytes")
    return value


Frame = bytes | memoryview
Blob = Annotated[Frame, PlainValidator(_blob)]


class Message(BaseModel):
    """Base of everything on the wire: frozen, and checked once, on arrival."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
    )

    def __repr_args__(self) -> list[tuple[str, object]]:
        # Some messages carry secrets.
        return []


Expected = TypeVar("Expected", bound=Message)


def encode(message: Message, reply_to: bytes = b"", *, version: int | None = None) -> bytes:
    """Write a frame. An earlier `version` is only for a hash that stored files hold."""
    blobs: list[Frame] = []

    def plain(value: Any) -> Any:
        if isinstance(value, Message):
            names = type(value).model_fields
            return {name: plain(getattr(value, name)) for name in names}
        if isinstance(value, tuple) and value and not isinstance(value[0], int | float):
            return [plain(item) for item in value]
        if isinstance(value, bytes | memoryview) and len(value) > _INLINE_BYTES:
            blobs.append(value)
            return msgpack.ExtType(_BLOB, len(value).to_bytes(8))
        return value

    header = msgpack.packb([type(message).__name__, reply_to, plain(message)])
    parts = [_MAGIC + (version or VERSION).to_bytes(2) + len(header).to_bytes(4), header, *blobs]
    _check_sizes(sum(map(len, parts)) + DIGEST_BYTES, len(header))
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return b"".join([*parts, hasher.digest()])


def digest_of(frame: Frame) -> bytes:
    """Return the digest that a frame ends with."""
    return bytes(frame[-DIGEST_BYTES:])


def version_of(frame: Frame) -> int:
    """Return the version that a frame states."""
    return int.from_bytes(frame[4:6])


def decode(
    frame: Frame, *expected: type[Expected], reply_to: bytes = b"", stored: bool = False
) -> Expected:
    """Read a frame that must be of one of these types, and must answer this request.

    Only a `stored` one may be of version 2. Validators get the frame's version as their context.
    """
    view = memoryview(frame)
    if len(view) < _PREFIX_BYTES + DIGEST_BYTES or view[:4] != _MAGIC:
        raise WireError("the message is not a flower-secure frame")
    header_bytes = int.from_bytes(view[6:_PREFIX_BYTES])
    _check_sizes(len(view), header_bytes)
    if hashlib.sha256(view[:-DIGEST_BYTES]).digest() != digest_of(view):
        raise WireError("the message does not match its digest")
    if (version := version_of(view)) != VERSION and not (stored and version == 2):
        raise MismatchError(
            f"the other side speaks protocol version {version} and this side {VERSION}: "
            "install the same release of flower-secure at the coordinator and at every site"
        )
    body = view[_PREFIX_BYTES:-DIGEST_BYTES]
    try:
        name, answers, fields = _read_header(body[:header_bytes], body[header_bytes:])
        kind = {kind.__name__: kind for kind in expected}[name]
        message = kind.model_validate(fields, context=version)
    except (ValueError, TypeError, KeyError, msgpack.UnpackException):
        names = " or ".join(kind.__name__ for kind in expected)
        raise WireError(f"the message is not a well-formed {names}") from None
    if answers != reply_to:
        raise WireError("the message answers another request")
    return message


def _check_sizes(frame_bytes: int, header_bytes: int) -> None:
    if frame_bytes > MAX_FRAME_BYTES or header_bytes > MAX_HEADER_BYTES:
        raise WireError(
            f"a message of {frame_bytes} bytes with a header of {header_bytes} is too large: "
            f"the limits are {MAX_FRAME_BYTES} and {MAX_HEADER_BYTES}"
        )


def _read_header(header: memoryview, blobs: memoryview) -> Any:
    # Walking the header without building it proves that its counts are real.
    walker = msgpack.Unpacker(max_buffer_size=MAX_HEADER_BYTES, read_size=max(1, len(header)))
    walker.feed(header)
    walker.skip()

    def take(code: int, length: bytes) -> memoryview:
        nonlocal blobs
        size = int.from_bytes(length)
        if code != _BLOB or size > len(blobs):
            raise ValueError("a blob runs past the end")
        blob, blobs = blobs[:size], blobs[size:]
        return blob

    content = msgpack.unpackb(header, ext_hook=take, use_list=False)
    if len(blobs):
        raise ValueError("bytes are left over")
    return content

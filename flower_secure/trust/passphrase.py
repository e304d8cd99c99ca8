"""Where a passphrase or PIN comes from, and a secret locked under a passphrase."""

import hashlib
import os
import secrets
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Literal, Self

from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from pydantic import Field

from flower_secure.crypto import channel
from flower_secure.errors import FileError, WireError
from flower_secure.trust.documents import Fields, Hex, read_bytes

VARIABLE = "FLOWER_SECURE_PASSPHRASE"
SHORTEST = 12
# RFC 9106's choice for little memory.
MEMORY_KIB, _PASSES, _LANES = 64 * 1024, 3, 4

Ask = Callable[[], str]


def find_passphrase(file: Path | None, ask: Ask | None = None) -> str:
    """Take the passphrase or PIN from the file, else from the environment, else by asking."""
    if file is not None:
        try:
            return read_bytes(file).decode().rstrip("\r\n")
        except UnicodeDecodeError:
            raise FileError(f"the passphrase file {file} is not UTF-8 text") from None
    if VARIABLE in os.environ:
        return os.environ[VARIABLE]
    if ask is None:
        raise FileError(f"there is no passphrase or PIN: name a passphrase-file or set {VARIABLE}")
    return ask()


class Stretched(Fields):
    """A lock's key, and a hash of what it was derived from. It is as secret as the passphrase."""

    inputs: Annotated[Hex, Field(repr=False)]
    key: Annotated[Hex, Field(repr=False)]


STRETCHED: ContextVar[Stretched | None] = ContextVar("stretched", default=None)
"""What the site's own node derived as it started. Argon2id would be most of each task's time."""


class PassphraseLock(Fields):
    """AES-256-GCM, under a key that Argon2id derives."""

    method: Literal["passphrase"] = "passphrase"
    memory_kib: Annotated[int, Field(ge=8 * _LANES, le=1 << 21)]
    salt: Annotated[Hex, Field(min_length=32)]
    ciphertext: Hex

    @classmethod
    def around(cls, secret: bytes, context: bytes, passphrase: str, memory_kib: int) -> Self:
        """Lock a secret, which opens only in the same context."""
        if len(passphrase) < SHORTEST:
            raise FileError(f"the passphrase is too short: it needs {SHORTEST} characters or more")
        salt = secrets.token_bytes(16)
        locked = channel.close_envelope(_stretch(passphrase, salt, memory_kib), secret, context)
        return cls(memory_kib=memory_kib, salt=salt.hex(), ciphertext=locked.hex())

    def open(self, context: bytes, passphrase: str) -> bytes:
        """Return the secret."""
        key = bytes.fromhex(self.stretched(passphrase).key)
        try:
            return channel.open_envelope(key, bytes.fromhex(self.ciphertext), context)
        except WireError:
            raise FileError("the passphrase is wrong") from None

    def stretched(self, passphrase: str) -> Stretched:
        """Derive the key that this passphrase gives, unless that has been done."""
        inputs = hashlib.sha256(
            ascii((self.salt, self.memory_kib, passphrase)).encode()
        ).hexdigest()
        if (known := STRETCHED.get()) is not None and known.inputs == inputs:
            return known
        key = _stretch(passphrase, bytes.fromhex(self.salt), self.memory_kib)
        return Stretched(inputs=inputs, key=key.hex())


def _stretch(passphrase: str, salt: bytes, memory_kib: int) -> bytes:
    argon = Argon2id(salt=salt, length=32, iterations=_PASSES, lanes=_LANES, memory_cost=memory_kib)
    return argon.derive(passphrase.encode(errors="surrogateescape"))

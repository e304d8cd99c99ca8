"""A party's long-term secret keys, and their locks: a passphrase, or a key inside a PKCS#11 token.

One key signs, and the other opens the party's key shares.
"""

import hashlib
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from pydantic import Field

from flower_secure.crypto import channel
from flower_secure.errors import FileError, WireError
from flower_secure.trust.documents import Document, Fields, Hex, read, read_bytes
from flower_secure.trust.roster import (
    Card,
    require_name,
)

if TYPE_CHECKING:
    from pkcs11 import Session

PASSPHRASE_VARIABLE = "FLOWER_SECURE_PASSPHRASE"
SHORTEST_PASSPHRASE = 12
# RFC 9106's choice for little memory.
MEMORY_KIB, _PASSES, _LANES = 64 * 1024, 3, 4

AskPassphrase = Callable[[], str]

_TOKEN_FAULTS = {
    "PinIncorrect": "the PIN is wrong",
    "PinLenRange": "the PIN is wrong",
    "PinLocked": "the PIN is locked",
    "NoSuchToken": "it is not there",
    "NoSuchKey": "it does not hold this identity's key",
}
# A login belongs to the whole process, so two threads would end each other's.
_one_login = threading.Lock()


def find_passphrase(file: Path | None, ask: AskPassphrase | None = None) -> str:
    """Take the passphrase or PIN from the file, else from the environment, else by asking."""
    if file is not None:
        try:
            return read_bytes(file).decode().rstrip("\r\n")
        except UnicodeDecodeError:
            raise FileError(f"the passphrase file {file} is not UTF-8 text") from None
    if PASSPHRASE_VARIABLE in os.environ:
        return os.environ[PASSPHRASE_VARIABLE]
    if ask is None:
        raise FileError(
            f"there is no passphrase or PIN: name a passphrase-file or set {PASSPHRASE_VARIABLE}"
        )
    return ask()


class Stretched(Fields):
    """A lock's key, and a hash of what it was derived from. It is as secret as the passphrase."""

    inputs: Annotated[Hex, Field(repr=False)]
    key: Annotated[Hex, Field(repr=False)]


STRETCHED: ContextVar[Stretched | None] = ContextVar("stretched", default=None)
"""What the site's own node derived as it started. Argon2id would be most of each task's time."""


class PassphraseLock(Fields):
    """A secret under AES-256-GCM, with a key that Argon2id derives from a passphrase."""

    method: Literal["passphrase"] = "passphrase"
    memory_kib: Annotated[int, Field(ge=8 * _LANES, le=1 << 21)]
    salt: Annotated[Hex, Field(min_length=32)]
    ciphertext: Hex

    @classmethod
    def around(cls, secret: bytes, context: bytes, passphrase: str, memory_kib: int) -> Self:
        """Lock a secret, which opens only in the same context."""
        if len(passphrase) < SHORTEST_PASSPHRASE:
            raise FileError(
                f"the passphrase is too short: it needs {SHORTEST_PASSPHRASE} characters or more"
            )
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


class TokenLock(Fields):
    """A secret under AES-256-GCM, with a key that stays inside a PKCS#11 token."""

    method: Literal["pkcs11"] = "pkcs11"
    module: str
    token: str
    key_id: Hex
    nonce: Hex
    ciphertext: Hex

    @classmethod
    def around(cls, secret: bytes, context: bytes, pin: str, module: str, token: str) -> Self:
        """Have the token make a new key, lock a secret under it, and show that it opens."""
        key_id, nonce = secrets.token_bytes(16), secrets.token_bytes(12)
        with _token_session(module, token, pin, writable=True) as session:
            from pkcs11 import Attribute, KeyType, MechanismFlag

            key: Any = session.generate_key(
                KeyType.AES,
                256,
                id=key_id,
                label="flower-secure",
                store=True,
                capabilities=MechanismFlag.ENCRYPT | MechanismFlag.DECRYPT,
                template={
                    Attribute.PRIVATE: True,
                    Attribute.SENSITIVE: True,
                    Attribute.EXTRACTABLE: False,
                },
            )
            locked = key.encrypt(secret, **_gcm(nonce, context))
        lock = cls(
            module=module,
            token=token,
            key_id=key_id.hex(),
            nonce=nonce.hex(),
            ciphertext=locked.hex(),
        )
        # Some tokens choose their own nonce, or do not keep the key. The secret has no other copy.
        try:
            if not secrets.compare_digest(lock.open(context, pin), secret):
                raise FileError("it gives back something else")
        except FileError as error:
            detail = f"the token {token!r} cannot open what it has just locked, so nothing is saved"
            raise FileError(f"{detail}: {error}") from None
        return lock

    def open(self, context: bytes, pin: str) -> bytes:
        """Return the secret."""
        with _token_session(self.module, self.token, pin, writable=False) as session:
            key: Any = session.get_key(id=bytes.fromhex(self.key_id))
            mechanism = _gcm(bytes.fromhex(self.nonce), context)
            return bytes(key.decrypt(bytes.fromhex(self.ciphertext), **mechanism))


def _gcm(nonce: bytes, context: bytes) -> dict[str, object]:
    from pkcs11 import GCMParams, Mechanism

    return {"mechanism": Mechanism.AES_GCM, "mechanism_param": GCMParams(nonce, context)}


@contextmanager
def _token_session(module: str, token: str, pin: str, *, writable: bool) -> Iterator["Session"]:
    try:
        import pkcs11
    except ImportError:
        raise FileError("a PKCS#11 token needs: pip install python-pkcs11") from None
    try:
        with _one_login:
            found = pkcs11.lib(module).get_token(token_label=token)
            with found.open(rw=writable, user_pin=pin) as session:
                yield session
    except pkcs11.PKCS11Error as error:
        name = type(error).__name__
        cause = _TOKEN_FAULTS.get(name, " ".join(str(error).split()) or name)
        raise FileError(f"the token {token!r} cannot be used: {cause}") from None


class AuthorityKey(Document):
    """The CA's private key, locked as an identity is."""

    kind, mode = "authority-key", 0o600

    lock: Annotated[PassphraseLock | TokenLock, Field(discriminator="method")]


Locker = Callable[[bytes, bytes], PassphraseLock | TokenLock]
"""Locks a secret in a context."""


class IdentityFile(Document):
    """A card, and the locked seed of its keys."""

    kind, mode = "identity", 0o600

    card: Card
    lock: Annotated[PassphraseLock | TokenLock, Field(discriminator="method")]


class UnlockedIdentity:
    """The secret keys, in memory."""

    def __init__(self, name: str, seed: bytes) -> None:
        self.name = name
        signing = channel.derive(seed, channel.label("identity/signing"))
        self._signing = Ed25519PrivateKey.from_private_bytes(signing)
        self._sealing = channel.CardKey(channel.derive(seed, channel.label("identity/sealing")))

    @property
    def card(self) -> Card:
        """The public side."""
        return Card(
            name=self.name,
            signing_key=self._signing.public_key().public_bytes_raw().hex(),
            sealing_key=self._sealing.public.hex(),
        )

    def sign(self, statement: bytes) -> bytes:
        """Sign with Ed25519."""
        return self._signing.sign(statement)

    def unseal(self, sealed: bytes, info: bytes) -> bytes:
        """Open what was sealed to the card, or raise WireError."""
        return self._sealing.unseal(sealed, info)


def new_identity(name: str, locker: Locker) -> IdentityFile:
    """Draw new keys and lock them."""
    require_name(name)
    seed = secrets.token_bytes(32)
    card = UnlockedIdentity(name, seed).card
    return IdentityFile(card=card, lock=locker(seed, _context(card)))


def unlock_identity(
    path: Path, passphrase_file: Path | None = None, ask: AskPassphrase | None = None
) -> UnlockedIdentity:
    """Unlock with the passphrase or PIN in the file, else in the environment, else from `ask`."""
    stored = read(path, IdentityFile)
    try:
        seed = stored.lock.open(_context(stored.card), find_passphrase(passphrase_file, ask))
    except FileError as error:
        raise FileError(f"{path} cannot be unlocked: {error}") from None
    return UnlockedIdentity(stored.card.name, seed)


def _context(card: Card) -> bytes:
    return channel.label("identity/lock", bytes.fromhex(card.fingerprint))

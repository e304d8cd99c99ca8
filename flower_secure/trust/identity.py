"""A party's long-term secret keys: one signs, and the other opens its key shares."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field

from flower_secure.crypto import channel
from flower_secure.errors import FileError
from flower_secure.trust.documents import Document, read
from flower_secure.trust.passphrase import Ask, PassphraseLock, find_passphrase
from flower_secure.trust.roster import Card, require_name
from flower_secure.trust.token import TokenLock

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
        self._sealing = channel.ChannelKey(channel.derive(seed, channel.label("identity/sealing")))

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
    path: Path, passphrase_file: Path | None = None, ask: Ask | None = None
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

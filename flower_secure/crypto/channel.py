"""Keys between sites, whose messages all pass through the coordinator."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flower_secure.errors import WireError

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_NONCE_BYTES = 12
ENVELOPE_OVERHEAD = _NONCE_BYTES + 16


def label(purpose: str, *parts: bytes) -> bytes:
    """Join a purpose and its inputs so that no two lists of them give the same bytes."""
    fields = (f"flower-secure/1/{purpose}".encode(), *parts)
    return b"".join(len(field).to_bytes(4) + field for field in fields)


def derive(secret: bytes, info: bytes, length: int = 32) -> bytes:
    """Derive key material with HKDF-SHA256."""
    return HKDF(SHA256(), length, salt=None, info=info).derive(secret)


class ChannelKey:
    """A site's X25519 key."""

    def __init__(self, secret: bytes) -> None:
        self._key = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw()

    def agree(self, peer: bytes, purpose: str, context: bytes, length: int) -> bytes:
        """Derive bytes that only this site and the peer can, the same at both ends."""
        try:
            shared = self._key.exchange(X25519PublicKey.from_public_bytes(peer))
        except ValueError:
            raise WireError("a peer's public key is not valid") from None
        return derive(shared, label(purpose, context, *sorted((self.public, peer))), length)

    def unseal(self, sealed: bytes, info: bytes) -> bytes:
        """Open what `seal` addressed to this key."""
        try:
            return _SUITE.decrypt(sealed, self._key, info=info)
        except InvalidTag:
            raise WireError("a sealed secret is damaged or meant for another key") from None


def seal(secret: bytes, recipient: bytes, info: bytes) -> bytes:
    """Encrypt to a public key with HPKE."""
    return _SUITE.encrypt(secret, X25519PublicKey.from_public_bytes(recipient), info=info)


def close_envelope(key: bytes, content: bytes, address: bytes) -> bytes:
    """Encrypt with AES-GCM under a key that both ends hold."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, content, address)


def open_envelope(key: bytes, envelope: bytes | memoryview, address: bytes) -> bytes:
    """Undo `close_envelope`."""
    try:
        return AESGCM(key).decrypt(envelope[:_NONCE_BYTES], envelope[_NONCE_BYTES:], address)
    except (InvalidTag, ValueError):
        raise WireError("an envelope is damaged or wrongly addressed") from None

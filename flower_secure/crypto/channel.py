"""Keys between sites, whose messages all pass through the coordinator."""

import hashlib
import secrets
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flower_secure.errors import WireError

_RUN_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_CARD_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_KEM_KEY_BYTES, _HALF_BYTES, _NONCE_BYTES, _TAG_BYTES = 1184, 32, 12, 16
RUN_KEY_BYTES = _KEM_KEY_BYTES + 32
SEALED_HALF_BYTES = hpke.KEM.MLKEM768_X25519.enc_length() + _HALF_BYTES + _TAG_BYTES
ENVELOPE_OVERHEAD = _NONCE_BYTES + _TAG_BYTES


def label(purpose: str, *parts: bytes) -> bytes:
    """Join a purpose and its inputs so that no two lists of them give the same bytes."""
    fields = (f"flower-secure/1/{purpose}".encode(), *parts)
    return b"".join(len(field).to_bytes(4) + field for field in fields)


def derive(secret: bytes, info: bytes, length: int = 32) -> bytes:
    """Derive key material with HKDF-SHA256."""
    return HKDF(SHA256(), length, salt=None, info=info).derive(secret)


class RunKey:
    """A site's key for one run: ML-KEM-768 with X25519, both from one secret.

    The two ends of a pair each seal half a key to the other, and hash the halves together, as in
    the SHARE phase of SKEME (Krawczyk 1996). A sealed half is not signed: whoever replaces or
    withholds it still lacks the recipient's own half.
    """

    def __init__(self, site: int, secret: bytes) -> None:
        self._site, self._secret = site, secret

    @cached_property
    def public(self) -> bytes:
        """Both public keys."""
        return b"".join(key.public_key().public_bytes_raw() for key in self._keys)

    @cached_property
    def _keys(self) -> tuple[MLKEM768PrivateKey, X25519PrivateKey]:
        # A site is made anew for each message, and most need neither key.
        kem = MLKEM768PrivateKey.from_seed_bytes(derive(self._secret, label("run/kem"), 64))
        return kem, X25519PrivateKey.from_private_bytes(derive(self._secret, label("run/dh")))

    @cached_property
    def _key(self) -> hpke.MLKEM768X25519PrivateKey:
        return hpke.MLKEM768X25519PrivateKey(*self._keys)

    def seal_half(self, peer: int, peer_key: bytes) -> bytes:
        """Seal this site's half for a peer. A half for another id or key is unrelated to it."""
        address = _half_address(self._site, self.public, peer, peer_key)
        return seal(derive(self._secret, address, _HALF_BYTES), peer_key, address)

    def agree(self, peer: int, peer_key: bytes, sealed: bytes, context: bytes, size: int) -> bytes:
        """Derive a pair's bytes from this site's half and the peer's, which may be empty."""
        me = self._site
        mine = derive(self._secret, _half_address(me, self.public, peer, peer_key), _HALF_BYTES)
        theirs = sealed and self.unseal(sealed, _half_address(peer, peer_key, me, self.public))
        halves = (mine, theirs) if me < peer else (theirs, mine)
        ids = (site.to_bytes(8) for site in sorted((me, peer)))
        return derive(label("halves", *halves), label("pair", context, *ids), size)

    def unseal(self, sealed: bytes, info: bytes) -> bytes:
        """Open what `seal` addressed to this key."""
        return _unseal(_RUN_SUITE, self._key, sealed, info)


def _half_address(sender: int, sender_key: bytes, recipient: int, recipient_key: bytes) -> bytes:
    # The ids matter: a site that claims another's key must not get that one's halves.
    ends = sender.to_bytes(8), sender_key, recipient.to_bytes(8), recipient_key
    return hashlib.sha256(label("half", *ends)).digest()


def seal(secret: bytes, run_key: bytes, info: bytes) -> bytes:
    """Encrypt with HPKE to the public side of a `RunKey`."""
    try:
        kem = MLKEM768PublicKey.from_public_bytes(run_key[:_KEM_KEY_BYTES])
        curve = X25519PublicKey.from_public_bytes(run_key[_KEM_KEY_BYTES:])
        return _RUN_SUITE.encrypt(secret, hpke.MLKEM768X25519PublicKey(kem, curve), info=info)
    except ValueError:
        raise WireError("a peer's public key is not valid") from None


class CardKey:
    """The X25519 key on a member's card. Only its share of a Paillier key is sealed to it."""

    def __init__(self, secret: bytes) -> None:
        self._key = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw()

    def unseal(self, sealed: bytes, info: bytes) -> bytes:
        """Open what `seal_to_card` addressed to this key."""
        return _unseal(_CARD_SUITE, self._key, sealed, info)


def seal_to_card(secret: bytes, card_key: bytes, info: bytes) -> bytes:
    """Encrypt with HPKE to the public side of a `CardKey`."""
    return _CARD_SUITE.encrypt(secret, X25519PublicKey.from_public_bytes(card_key), info=info)


def _unseal(
    suite: hpke.Suite,
    key: X25519PrivateKey | hpke.MLKEM768X25519PrivateKey,
    sealed: bytes,
    info: bytes,
) -> bytes:
    try:
        return suite.decrypt(sealed, key, info=info)
    except (InvalidTag, ValueError):
        raise WireError("a sealed secret is damaged or meant for another key") from None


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

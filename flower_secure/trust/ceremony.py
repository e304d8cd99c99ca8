"""Dealing the consortium's Paillier key offline, and opening one's share of it."""

from pathlib import Path

import gmpy2

from flower_secure.crypto import channel
from flower_secure.crypto.proofs import Verifiers
from flower_secure.crypto.threshold import KeyShare, deal
from flower_secure.errors import FileError, SettingError, WireError
from flower_secure.files import require_writable
from flower_secure.protocol.paillier import KEY_SIZES, MAX_HOLDERS
from flower_secure.trust import documents
from flower_secure.trust.documents import Document, Hex, Hex32
from flower_secure.trust.identity import UnlockedIdentity
from flower_secure.trust.roster import KeyFile, Name, Roster

ROSTER_FILE, KEY_FILE = "roster.json", "key.json"


class ShareFile(Document):
    """One holder's share, sealed to its card. It is never on a disk in any other form."""

    kind, mode = "share", 0o600

    holder: Name
    key: Hex32
    epoch: int
    sealed: Hex


def delivered_share(folder: Path, holder: str) -> Path:
    """Return where a ceremony's folder has this holder's share."""
    return folder / f"{holder}.share.json"


def hold_ceremony(
    roster: Roster, out: Path, *, epoch: int = 1, threshold: int | None = None, key_bits: int = 2048
) -> KeyFile:
    """Deal a key to the roster's full members, and write the roster, the key and the shares."""
    holders, least = roster.full, roster.least_threshold
    threshold = least if threshold is None else threshold
    if not least <= threshold <= len(holders):
        raise SettingError(
            "threshold",
            threshold,
            f"{least} to {len(holders)}, so that 2t > n + c "
            f"for n = {len(holders)} holders and c = {roster.colluders} colluders",
        )
    if len(holders) > MAX_HOLDERS:
        raise SettingError("full members", len(holders), f"at most {MAX_HOLDERS} to hold a key")
    if key_bits not in KEY_SIZES:
        raise SettingError("key-bits", key_bits, "2048, 3072 or 4096")
    # The search for primes can take minutes.
    delivered = [delivered_share(out, card.name) for card in holders]
    documents.require_absent(out / ROSTER_FILE, out / KEY_FILE, *delivered)
    require_writable(out / KEY_FILE)
    dealt, shares = deal(key_bits, len(holders), threshold)
    verifiers = Verifiers.of(dealt, shares)
    key = KeyFile(
        roster=roster.fingerprint,
        epoch=epoch,
        threshold=threshold,
        holders=tuple(card.name for card in holders),
        modulus=f"{dealt.public.modulus:x}",
        base=f"{dealt.public.base:x}",
        verifier_base=f"{verifiers.base:x}",
        verifiers=tuple(f"{power:x}" for power in verifiers.powers),
    )
    written: dict[Path, Document] = {out / ROSTER_FILE: roster}
    for card, share in zip(holders, shares, strict=True):
        secret = share.value.to_bytes(dealt.public.size)
        sealed = channel.seal(secret, bytes.fromhex(card.sealing_key), _address(key, card.name))
        written[delivered_share(out, card.name)] = ShareFile(
            holder=card.name, key=key.fingerprint, epoch=epoch, sealed=sealed.hex()
        )
    documents.create(written | {out / KEY_FILE: key})
    return key


def open_share(path: Path, key: KeyFile, identity: UnlockedIdentity) -> KeyShare:
    """Unseal a holder's share, and check it against the key's public verifiers."""
    stored = documents.read(path, ShareFile)
    if stored.holder != identity.name:
        raise FileError(f"the share {path} is for {stored.holder!r}, not for {identity.name!r}")
    if stored.key != key.fingerprint:
        raise FileError(
            f"the share {path} is of the key {stored.key[:16]} (epoch {stored.epoch}), "
            f"not of {key.fingerprint[:16]} (epoch {key.epoch})"
        )
    try:
        secret = identity.unseal(bytes.fromhex(stored.sealed), _address(key, identity.name))
    except WireError:
        raise FileError(f"the share {path} is damaged: this identity cannot unseal it") from None
    share, pinned = KeyShare(key.holders.index(identity.name), int.from_bytes(secret)), key.pinned
    verifiers, modulus = pinned.verifiers, pinned.key.public.modulus
    # powmod_sec takes no exponent of 0.
    power = share.value and gmpy2.powmod_sec(verifiers.base, share.value, modulus)
    if power != verifiers.powers[share.holder]:
        raise FileError(f"the share {path} is damaged: it does not match the key's verifier")
    return share


def _address(key: KeyFile, holder: str) -> bytes:
    return channel.label("ceremony/share", bytes.fromhex(key.fingerprint), holder.encode())

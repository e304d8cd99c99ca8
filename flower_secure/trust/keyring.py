"""A party's folder of keys, and the ceremony that deals the consortium's Paillier key offline.

Each ceremony begins an epoch, to which a folder moves by installing its share.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import gmpy2

from flower_secure.crypto import channel
from flower_secure.crypto.proofs import Verifiers
from flower_secure.crypto.threshold import KeyShare, deal
from flower_secure.errors import FileError, SettingError, WireError
from flower_secure.files import require_writable, sync_folder
from flower_secure.protocol.paillier import KEY_SIZES, MAX_HOLDERS
from flower_secure.trust import documents
from flower_secure.trust.documents import Document, Hex, Hex32, read
from flower_secure.trust.identity import IdentityFile, Locker, UnlockedIdentity, new_identity
from flower_secure.trust.journal import start_journal
from flower_secure.trust.roster import Card, KeyFile, Name, Roster, read_key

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
        recipient = bytes.fromhex(card.sealing_key)
        sealed = channel.seal_to_card(secret, recipient, _address(key, card.name))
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


@dataclass(frozen=True)
class Keyring:
    """The folder that holds an identity."""

    folder: Path

    @property
    def identity(self) -> Path:
        """The locked secret keys."""
        return self.folder / "identity.json"

    @property
    def card(self) -> Path:
        """Their public side, for the roster."""
        return self.folder / "card.json"

    @property
    def roster(self) -> Path:
        """The present roster."""
        return self.folder / ROSTER_FILE

    @property
    def key(self) -> Path:
        """The present public key."""
        return self.folder / KEY_FILE

    @property
    def share(self) -> Path:
        """The sealed share of the present key."""
        return self.folder / "share.json"

    @property
    def journal(self) -> Path:
        """What the site has done already."""
        return self.folder / "journal.db"

    @property
    def retired(self) -> Path:
        """The folder of earlier rosters and public keys, which old audit records need."""
        return self.folder / "retired"

    def create(self, name: str, locker: Locker) -> Card:
        """Make a new identity."""
        documents.require_absent(self.identity, self.card)
        identity = new_identity(name, locker)
        documents.create({self.identity: identity, self.card: identity.card})
        start_journal(self.journal)
        return identity.card

    def require_current(self, key: KeyFile) -> None:
        """Refuse a key that was retired here."""
        if os.path.lexists(self._archived(key)):
            raise FileError(
                f"the key {key.fingerprint[:16]} (epoch {key.epoch}) is retired, "
                f"as {self.retired} shows: use the key of a later epoch"
            )

    def install(
        self, source: Path, fingerprint: str, unlock: Callable[[], UnlockedIdentity]
    ) -> None:
        """Take over a ceremony's folder, or a roster with no key, and retire what was here.

        Anyone can deal a key and seal its shares, so the fingerprint is what makes it genuine.
        """
        roster = read(source / ROSTER_FILE if source.is_dir() else source, Roster)
        key = read_key(source / KEY_FILE, roster) if source.is_dir() else None
        offered = key or roster
        if offered.fingerprint != fingerprint.strip().lower():
            raise FileError(
                f"the {offered.kind} in {source} does not have the fingerprint that was given: "
                "do not use it until the consortium has found out why"
            )
        card = read(self.identity, IdentityFile).card
        if card not in roster.cards:
            raise FileError(f"the roster in {source} does not list the identity {self.identity}")
        installed = self._installed()
        if key is None and self.key in installed and installed.get(self.roster) == roster:
            raise FileError(f"this roster is installed in {self.folder} already, with a key")
        incoming: dict[Path, Document] = {self.roster: roster}
        delivered = delivered_share(source, card.name)
        if key is not None:
            self._require_later(key)
            if card in roster.full:
                open_share(delivered, key, unlock())
                incoming[self.share] = read(delivered, ShareFile)
            incoming[self.key] = key
        # The new share is in place before the copy that brought it goes.
        with _destroying(delivered if self.share in incoming else None):
            self._switch(installed, incoming)
        if offered not in installed.values() and not self._archived(offered).exists():
            # Nothing has been done under a new key or roster, so a lost journal may start again.
            start_journal(self.journal)

    def adopt(self, roster: Roster) -> None:
        """Take over a roster that has been checked, and retire the earlier one with its key."""
        self._switch(self._installed(), {self.roster: roster})

    def has_had(self, roster: Roster) -> bool:
        """Tell whether a roster is the present one, or was retired here."""
        return roster in self._installed().values() or self._archived(roster).exists()

    def retire(self) -> None:
        """Destroy the share and retire the key and the roster, with nothing in their place."""
        if not (installed := self._installed()):
            raise FileError(f"{self.folder} has no roster or key to retire")
        self._switch(installed, {})

    def _installed(self) -> dict[Path, Roster | KeyFile]:
        kinds: dict[Path, type[Roster | KeyFile]] = {self.roster: Roster, self.key: KeyFile}
        return {path: read(path, kind) for path, kind in kinds.items() if path.exists()}

    def _require_later(self, key: KeyFile) -> None:
        self.require_current(key)
        for path in [*self.folder.glob(KEY_FILE), *self.retired.glob("key-*.json")]:
            if (known := read(path, KeyFile)) != key and known.epoch >= key.epoch:
                raise FileError(
                    f"the new key is of epoch {key.epoch}, and {path} of epoch {known.epoch}: "
                    "deal the next key with `flower-secure keys rotate`"
                )

    def _switch(
        self, installed: dict[Path, Roster | KeyFile], incoming: dict[Path, Document]
    ) -> None:
        outgoing = [old for old in installed.values() if old not in incoming.values()]
        with _destroying(self.share, unlink=self.share not in incoming):
            documents.replace({self._archived(old): old for old in outgoing} | incoming)
        for path in installed.keys() - incoming.keys():
            path.unlink()
        sync_folder(self.folder)

    def _archived(self, document: Roster | KeyFile) -> Path:
        epoch = f"{document.epoch}-" if isinstance(document, KeyFile) else ""
        return self.retired / f"{document.kind}-{epoch}{document.fingerprint[:16]}.json"


@contextmanager
def _destroying(path: Path | None, *, unlink: bool = True) -> Iterator[None]:
    """Overwrite a file's present content if the block succeeds, even if that replaced the file."""
    if path is None or not path.exists():
        yield
        return
    try:
        with path.open("r+b") as file:
            yield
            file.write(bytes(os.fstat(file.fileno()).st_size))
            file.flush()
            os.fsync(file.fileno())
        if unlink:
            path.unlink()
    except OSError as error:
        raise FileError(f"the share {path} cannot be destroyed: {error.strerror}") from None

"""The coordinator's part in forming a consortium: its invitation, roster and certificate."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from flower_secure.consortium.folders import CoordinatorFolder
from flower_secure.consortium.records import CoordinatorWitness
from flower_secure.crypto import channel
from flower_secure.errors import FileError, SettingError
from flower_secure.files import write_atomically
from flower_secure.trust import certificates, documents
from flower_secure.trust.documents import read
from flower_secure.trust.identity import AuthorityKey, Locker
from flower_secure.trust.roster import (
    Access,
    Card,
    Invitation,
    Roster,
    SiteCard,
    require_reachable,
    split_address,
)

COORDINATOR = "coordinator"
AUTHORITY_CONTEXT = channel.label("authority/lock")


def create(
    path: Path,
    address: str,
    locker: Locker,
    passphrase_file: Path | None,
    witnesses: Path | None = None,
) -> Path:
    """Make a consortium with no members yet, and return its invitation's file."""
    require_reachable(address)
    folder, key = CoordinatorFolder(path), certificates.new_key()
    if witnesses is not None:
        folder.require_outside(witnesses)
    locked = AuthorityKey(lock=locker(certificates.private_pem(key), AUTHORITY_CONTEXT))
    folder.make(folder.invitation, folder.authority_key, folder.certificate, folder.roster)
    invitation = Invitation(
        address=address,
        authority=certificates.new_authority(key),
        coordinator=folder.create(COORDINATOR, locker),
    )
    _issue(folder, key, address)
    if passphrase_file is not None:
        write_atomically(folder.passphrase_path, os.fsencode(passphrase_file.absolute()))
    documents.create({folder.invitation: invitation, folder.authority_key: locked})
    CoordinatorWitness(folder, witnesses)
    return folder.invitation


def renew(folder: CoordinatorFolder, passphrase: str) -> datetime:
    """Give the SuperLink a new key and certificate under the same CA, and tell when that ends."""
    try:
        secret = read(folder.authority_key, AuthorityKey).lock.open(AUTHORITY_CONTEXT, passphrase)
    except FileError as error:
        raise FileError(f"{folder.authority_key} cannot be unlocked: {error}") from None
    return _issue(folder, certificates.read_private_pem(secret), folder.read_invitation().address)


def admit(folder: CoordinatorFolder, files: Sequence[Path], colluders: int | None) -> Roster:
    """Add these sites to the members, and install the roster."""
    members, answered = _members(folder), folder.read_invitation().fingerprint
    for path in files:
        offered = read(path, SiteCard)
        if offered.invitation != answered:
            raise FileError(f"{path} answers another invitation than {folder.invitation}")
        entry = offered.card, offered.node_key
        if members.setdefault(name := offered.card.name, entry) != entry:
            raise FileError(
                f"{path} has other keys than the {name} who is a member or was given before it: "
                "if that site has lost its keys, run `consortium remove` first"
            )
    return _install(folder, members, colluders)


def remove(folder: CoordinatorFolder, name: str, colluders: int | None) -> Roster:
    """Take a site out of the members, and install the roster."""
    if (members := _members(folder)).pop(name, None) is None:
        raise SettingError("name", name, f"a member: {', '.join(members) or 'there is none'}")
    return _install(folder, members, colluders)


def _members(folder: CoordinatorFolder) -> dict[str, tuple[Card, str]]:
    if not folder.roster.exists() or (roster := folder.read_roster()).access is None:
        return {}
    return {card.name: (card, roster.access.node_keys[card.name]) for card in roster.full}


def _install(
    folder: CoordinatorFolder, members: dict[str, tuple[Card, str]], colluders: int | None
) -> Roster:
    invitation = folder.read_invitation()
    if colluders is None:
        before = folder.read_roster().colluders if folder.roster.exists() else 0
        colluders = max(0, min(max(before, 1), len(members) - 2))
    keys = {name: key for name, (_, key) in sorted(members.items())}
    access = Access(address=invitation.address, authority=invitation.authority, node_keys=keys)
    cards = [card for card, _ in members.values()]
    roster = Roster.of(cards, colluders, (), invitation.coordinator, access)
    if not folder.roster.exists() or folder.read_roster() != roster:
        folder.adopt(roster)
    CoordinatorWitness(folder).keep_up()
    return roster


def _issue(folder: CoordinatorFolder, authority: certificates.PrivateKey, address: str) -> datetime:
    key = certificates.new_key()
    certificate = certificates.issue(authority, key, split_address(address)[0]).encode()
    write_atomically(folder.certificate, certificate + certificates.private_pem(key), 0o600)
    return certificates.expiry(certificate)

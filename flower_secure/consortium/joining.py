"""A site's part in forming a consortium: its card, and its check of the roster."""

import re
from pathlib import Path

from flower_secure.consortium.folders import SiteFolder, access_of
from flower_secure.consortium.site_policy import open_policy, pin_roster, strict_policy
from flower_secure.errors import FileError, SettingError
from flower_secure.files import refuse_url, write_atomically
from flower_secure.privacy.ledger import Ledger
from flower_secure.protocol.link import WRONG_ROSTER
from flower_secure.setting_checks import require_delta, require_positive
from flower_secure.trust import certificates, documents
from flower_secure.trust.approval import changing_approvals
from flower_secure.trust.audit.writing import SiteLog
from flower_secure.trust.documents import read
from flower_secure.trust.identity import Locker, new_identity
from flower_secure.trust.journal import start_journal
from flower_secure.trust.roster import Invitation, Roster, SiteCard, require_name


def join(
    invitation_file: Path,
    path: Path,
    name: str,
    data: Path,
    budget: tuple[float, float],
    locker: Locker,
    passphrase_file: Path | None,
) -> SiteCard:
    """Make a site's keys, policy and ledger. `budget` is the ledger's cap and its δ."""
    invitation, folder = read(invitation_file, Invitation), SiteFolder(path.absolute())
    require_name(name)
    if name.lower() == invitation.coordinator.name.lower():
        raise SettingError("name", name, "another than the coordinator's")
    require_positive("epsilon-cap", budget[0])
    require_delta(budget[1])
    refuse_url(data)
    if not data.is_file():
        raise FileError(f"there is no file {data}: --data names this site's table or query")
    identity, key = new_identity(name, locker), certificates.new_key()
    folder.make(folder.card, folder.policy, folder.ledger, folder.node_key, folder.roster)
    if folder.invitation.exists() and folder.read_invitation() != invitation:
        raise FileError(f"{folder.invitation} is another invitation, and is not overwritten")
    point = certificates.public_point(key)
    card = SiteCard(card=identity.card, node_key=point, invitation=invitation.fingerprint)
    ledger = Ledger(folder.ledger, name, *budget, witness=folder.folder)
    documents.replace({folder.invitation: invitation, folder.identity: identity, folder.card: card})
    start_journal(folder.journal)
    write_atomically(folder.policy, strict_policy(ledger, data, passphrase_file), 0o600)
    with ledger.transaction() as account:
        account.open()
    write_atomically(folder.node_key, certificates.private_openssh(key), 0o600)
    return card


def accept_roster(folder: SiteFolder, path: Path, fingerprint: str) -> bool:
    """Check a roster and pin it. Tell whether it replaced another, whose approvals are now void."""
    try:
        roster = read(path, Roster)
        _check(folder, roster, path, fingerprint)
    except FileError:
        log_refusal(folder, "start", WRONG_ROSTER)
        raise
    before = read(folder.roster, Roster) if folder.roster.exists() else None
    if before != roster:
        folder.adopt(roster)
    pin_roster(folder, roster)
    approvals = open_policy(folder).approvals
    if before in (None, roster) or approvals is None:
        return False
    with changing_approvals(approvals):
        for void in approvals.glob("*.json"):
            void.unlink()
    return True


def log_refusal(folder: SiteFolder, command: str, code: str) -> None:
    """Record that one of the site's commands refused what it was given."""
    SiteLog(folder.refusals, True, folder.folder, run=0, node=0).plain(command, code)


def _check(folder: SiteFolder, roster: Roster, path: Path, fingerprint: str) -> None:
    advice = "do not use it until the hospitals have found out why"
    if roster.fingerprint != re.sub(r"[\s:-]", "", fingerprint).lower():
        raise FileError(f"the roster {path} does not have the fingerprint that was given: {advice}")
    access, own, invitation = (
        access_of(roster, path),
        read(folder.card, SiteCard),
        folder.read_invitation(),
    )
    if own.card not in roster.full or access.node_keys[own.card.name] != own.node_key:
        raise FileError(
            f"the roster {path} does not list this site's card as it was sent: {advice}"
        )
    offered = access.address, access.authority, roster.coordinator
    if offered != (invitation.address, invitation.authority, invitation.coordinator):
        raise FileError(
            f"the roster {path} lacks the invitation's address, CA or coordinator: {advice}"
        )

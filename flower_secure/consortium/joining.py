"""A site's part in forming a consortium: its card, its policy, and its check of the roster.

It gets a strict policy when it joins. Some lines of that follow its keys from then on.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import tomli_w

from flower_secure.consortium.folders import SiteFolder, access_of
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.files import refuse_url, require_writable, write_atomically
from flower_secure.flower.uplink import NO_PROXY, environments_proxy, read_proxy
from flower_secure.privacy.ledger import Ledger
from flower_secure.privacy.witness import SUFFIX
from flower_secure.protocol.link import WRONG_ROSTER
from flower_secure.setting_checks import require_delta, require_positive
from flower_secure.trust import certificates, documents
from flower_secure.trust.approval import changing_approvals, nonces_of
from flower_secure.trust.audit.writing import SiteLog
from flower_secure.trust.documents import read, read_bytes
from flower_secure.trust.identity import Locker, new_identity, unlock_identity
from flower_secure.trust.journal import start_journal
from flower_secure.trust.policy import Policy, load_policy, read_policy_file
from flower_secure.trust.roster import Invitation, Roster, SiteCard, require_name
from flower_secure.trust.site_witness import SiteWitness

_SECRET_SHARING, _PAILLIER = ["secret-share"], ["packed", "lattice"]
_HEADING = "# This site's rules. They are read for each message, so an edit needs no restart.\n"


def join(
    invitation_file: Path,
    path: Path,
    name: str,
    data: Path,
    budget: tuple[float, float],
    locker: Locker,
    passphrase_file: Path | None,
    witnesses: Path | None = None,
) -> SiteCard:
    """Make a site's keys, policy and ledger. `budget` is the ledger's cap and its δ."""
    invitation, folder = read(invitation_file, Invitation), SiteFolder(path.absolute())
    require_name(name)
    if name.lower() == invitation.coordinator.name.lower():
        raise SettingError("name", name, "another than the coordinator's")
    require_positive("epsilon-cap", budget[0])
    require_delta(budget[1])
    refuse_url(data)
    if not data.exists():
        raise FileError(f"there is no file {data}: --data names this site's table, query or images")
    identity, key = new_identity(name, locker), certificates.new_key()
    witness = folder.witness_under(witnesses, identity.card)
    folder.make(folder.card, folder.policy, folder.ledger, folder.node_key, folder.roster)
    if folder.invitation.exists() and folder.read_invitation() != invitation:
        raise FileError(f"{folder.invitation} is another invitation, and is not overwritten")
    require_writable(witness / folder.journal.name)
    point = certificates.public_point(key)
    card = SiteCard(card=identity.card, node_key=point, invitation=invitation.fingerprint)
    ledger = Ledger(folder.ledger, name, *budget)
    documents.replace({folder.invitation: invitation, folder.identity: identity, folder.card: card})
    start_journal(folder.journal)
    write_atomically(folder.policy, strict_policy(ledger, data, passphrase_file), 0o600)
    _give_witness(folder, witness)
    with replace(ledger, witness=witness / f"{ledger.path.name}{SUFFIX}").transaction() as account:
        account.open()
    write_atomically(folder.node_key, certificates.private_openssh(key), 0o600)
    return card


def accept_roster(folder: SiteFolder, path: Path, fingerprint: str) -> bool:
    """Check a roster and pin it. Tell whether it replaced another, whose approvals are now void."""
    try:
        roster = read(path, Roster)
        _check_roster(folder, roster, path, fingerprint)
    except FileError:
        log_refusal(folder, "start", WRONG_ROSTER)
        raise
    before = read(folder.roster, Roster) if folder.roster.exists() else None
    if before != roster:
        folder.adopt(roster)
    pin_roster(folder, roster)
    witness = SiteWitness(policy := open_policy(folder))
    if is_changed := before not in (None, roster):
        witness.note_ended(void_approvals(policy))
    witness.note_roster()
    return is_changed


def void_approvals(policy: Policy) -> list[str]:
    """Remove every approval, with its snapshot. Give their nonces, for the witness."""
    assert policy.approvals is not None
    with changing_approvals(policy.approvals):
        nonces = nonces_of(files := list(policy.approvals.glob("*.json")))
        for void in files:
            void.unlink()
    return nonces


def log_refusal(folder: SiteFolder, command: str, code: str) -> None:
    """Record that one of the site's commands refused what it was given."""
    SiteLog(folder.refusals, True, folder.folder, run=0, node=0).plain(command, code)


def _check_roster(folder: SiteFolder, roster: Roster, path: Path, fingerprint: str) -> None:
    advice = "do not use it until the hospitals have found out why"
    if roster.fingerprint != re.sub(r"[\s:-]", "", fingerprint).lower():
        raise FileError(
            "check the typing of the fingerprint, which is the line of 64 characters. If that is "
            f"right, the roster {path} does not have the fingerprint that was given: {advice}"
        )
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


def strict_policy(ledger: Ledger, data: Path, passphrase_file: Path | None) -> bytes:
    """Return a policy that answers nothing until a roster is pinned and a job approved."""
    rules = {
        "format": 1,
        "roster": "roster.json",
        "roster-fingerprint": "0" * 64,
        "identity": "identity.json",
        **({} if passphrase_file is None else {"passphrase-file": str(passphrase_file.absolute())}),
        "data": str(data.absolute()),
        "approvals": "approvals",
        "schemes": _SECRET_SHARING,
        "compression": False,
        "metrics": ["study", "statistics", "loss", "accuracy"],
        "dp": {
            "ledger": ledger.path.name,
            "dataset": ledger.dataset,
            "epsilon-cap": ledger.cap,
            "delta": ledger.delta,
            "noise": ["local", "distributed"],
            "evaluate": "noised",
            "changed-update": "refuse",
        },
    }
    return (_HEADING + tomli_w.dumps(rules)).encode()


def pin_roster(folder: SiteFolder, roster: Roster) -> None:
    """Make the policy that of this roster, and leave the rest of it as the site wrote it."""
    _edit_policy(folder.policy, {"roster-fingerprint": roster.fingerprint})


def name_passphrase_file(folder: SiteFolder, file: Path) -> None:
    """Have the node read its passphrase from this file from now on, if it is the right one."""
    unlock_identity(folder.identity, file)
    _edit_policy(folder.policy, {"passphrase-file": str(file.absolute())})


def keep_proxy(folder: SiteFolder, given: str | None) -> str | None:
    """Save the proxy in the policy, since a service has no shell's variables. Give its address."""
    kept = read_policy_file(folder.policy).proxy
    text = given or kept or environments_proxy(folder.read_invitation().address)
    proxy = read_proxy(text)
    if given or text not in (kept, NO_PROXY):
        _edit_policy(folder.policy, {"proxy": text})
    return None if proxy is None else proxy.url.netloc.decode()


def open_policy(folder: SiteFolder) -> Policy:
    """Load the policy, after letting it follow a Paillier key that was installed or retired.

    Each of a site's commands does this, so it also removes a snapshot that a crash left behind.
    """
    if not folder.roster.exists():
        raise FileError(
            f"{folder.folder} has no roster yet: run `site start` with --roster and --fingerprint"
        )
    has_key, names_key = folder.key.exists(), read_policy_file(folder.policy).key is not None
    if has_key and not names_key:
        _edit_policy(
            folder.policy, {"key": folder.key.name, "schemes": _SECRET_SHARING + _PAILLIER}
        )
    elif names_key and not has_key:
        _edit_policy(folder.policy, {"key": None, "schemes": _SECRET_SHARING})
    if is_first := read_policy_file(folder.policy).witness is None:  # Release 0.1.0 made it.
        _give_witness(folder, folder.witness_under(None, read(folder.card, SiteCard).card))
    policy = load_policy(folder.policy)
    assert policy.witness is not None
    folder.require_outside(policy.witness)
    if policy.approvals is None or policy.roster != read(folder.roster, Roster):
        raise FileError(f"the policy {policy.path} must keep its keys 'approvals' and 'roster'")
    if is_first:
        # The witness learns what has been spent so far. Whatever uses a bad ledger names it.
        with suppress(Refusal), ledger_of(policy).transaction(create=False):
            pass
    if policy.approvals.exists():
        with changing_approvals(policy.approvals):
            pass
    return policy


def ledger_of(policy: Policy, data_set: str = "") -> Ledger:
    """Return a data set's ledger, by default the first's, with the witness that the node has."""
    ledger = policy.rules({}, data_set).ledger
    assert ledger is not None
    return replace(ledger, witness=policy.witness_of(ledger.path))


def _give_witness(folder: SiteFolder, witness: Path) -> None:
    """The policy keeps its path, since a service's home may not be that of a command."""
    start_journal(witness / folder.journal.name)
    _edit_policy(folder.policy, {"witness": str(witness)})


def _edit_policy(path: Path, values: dict[str, object]) -> None:
    text = read_bytes(path).decode("utf-8-sig", errors="surrogateescape")
    for key, value in values.items():
        line = "" if value is None else tomli_w.dumps({key: value})
        old = re.search(rf"(?m)^[ \t]*{key}[ \t]*=[ \t]*(\[[^\]]*\])?.*\n", text)
        # A new key goes before the first table.
        at = old.span() if old else (len(_HEADING) * text.startswith(_HEADING),) * 2
        text = text[: at[0]] + line + text[at[1] :]
    write_atomically(path, text.encode(errors="surrogateescape"), 0o600)

"""The public content of the consortium's files, for people to compare."""

from pathlib import Path

from flower_secure.trust.documents import Document, read
from flower_secure.trust.identity import IdentityFile, TokenLock
from flower_secure.trust.keyring import Keyring, ShareFile
from flower_secure.trust.policy import Policy
from flower_secure.trust.roster import Card, Invitation, KeyFile, Roster, SiteCard

_KINDS: tuple[type[Document], ...] = (
    Card,
    IdentityFile,
    Roster,
    KeyFile,
    ShareFile,
    SiteCard,
    Invitation,
)


def describe_path(path: Path) -> str:
    """Describe a file of any kind, or a folder of keys."""
    return describe_keyring(Keyring(path)) if path.is_dir() else describe(read(path, *_KINDS))


def describe(document: Document) -> str:
    """Describe one file."""
    rows: list[tuple[str, object]]
    match document:
        case Card():
            title, rows = f"Card of {document.name}", [("fingerprint", document.fingerprint)]
        case SiteCard(card=card):
            title = f"Card of {card.name}"
            rows = [("fingerprint", card.fingerprint), ("invitation", document.invitation)]
        case Invitation():
            title = "Invitation"
            rows = [("fingerprint", document.fingerprint), ("address", document.address)]
        case IdentityFile(card=card, lock=lock):
            by = f"the token {lock.token!r}" if isinstance(lock, TokenLock) else "a passphrase"
            title, rows = f"Identity of {card.name}", [("card", card.fingerprint), ("lock", by)]
        case Roster():
            title = "Roster"
            rows = [("fingerprint", document.fingerprint), ("colluders", document.colluders)]
            rows += [("address", document.access.address)] if document.access else []
            roles = [("member", card) for card in document.full]
            roles += [("light", card) for card in document.light]
            roles += [("coordinator", document.coordinator)] if document.coordinator else []
            rows += [(role, f"{card.fingerprint}  {card.name}") for role, card in roles]
        case KeyFile():
            title = f"Key of epoch {document.epoch}, {document.bits} bits"
            rows = [("fingerprint", document.fingerprint), ("roster", document.roster)]
            rows += [("threshold", f"{document.threshold} of {', '.join(document.holders)}")]
        case _:
            assert isinstance(document, ShareFile)
            title = f"Share of epoch {document.epoch}, sealed to {document.holder}"
            rows = [("key", document.key)]
    return _table(title, rows)


def describe_keyring(keyring: Keyring) -> str:
    """Describe what a party has installed, and what it has retired."""
    present = [path for path in (keyring.roster, keyring.key, keyring.share) if path.exists()]
    sections = [describe(read(path, *_KINDS)) for path in [keyring.identity, *present]]
    if retired := sorted(keyring.retired.glob("*.json")):
        sections.append("\n  ".join(["Retired, and kept for old audit logs", *map(str, retired)]))
    return "\n".join(sections)


def describe_policy(policy: Policy) -> str:
    """Describe a policy, with its defaults filled in."""
    rows: list[tuple[str, object]] = [
        ("roster", policy.roster.fingerprint),
        ("key", policy.key and f"{policy.key.fingerprint}  epoch {policy.key.epoch}"),
        ("schemes", ", ".join(policy.schemes)),
        ("relay", policy.relay),
        ("relays for", ", ".join(policy.relays_for)),
        ("colluders", str(policy.consortium.colluders)),
        ("min-sites", policy.min_sites),
        ("compression", "allowed" if policy.compression else "refused"),
        ("metrics", ", ".join(policy.metrics)),
        ("allow", ", ".join(policy.allow)),
        ("dp", _describe_dp(policy)),
        ("audit-log", policy.audit_log),
        ("bundles", ", ".join(policy.approved_bundles)),
        ("approvals", policy.approvals),
    ]
    return _table(f"Policy of {policy.name}", [(label, value or "none") for label, value in rows])


def _table(title: str, rows: list[tuple[str, object]]) -> str:
    return "\n".join([title, *(f"  {label:<12} {value}" for label, value in rows)])


def _describe_dp(policy: Policy) -> str:
    if policy.dp is None:
        return "not required"
    return " ".join(f"{key}={value!r}" for key, value in policy.dp.dp_keys().items())

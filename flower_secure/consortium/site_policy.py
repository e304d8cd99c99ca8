"""The strict policy that a site gets when it joins, and the lines of it that follow its keys."""

import re
from dataclasses import replace
from pathlib import Path

import tomli_w

from flower_secure.consortium.folders import SiteFolder
from flower_secure.errors import FileError
from flower_secure.files import write_atomically
from flower_secure.privacy.ledger import Ledger
from flower_secure.trust.approval import changing_approvals
from flower_secure.trust.documents import read, read_bytes
from flower_secure.trust.policy import Policy, load_policy, read_policy_file
from flower_secure.trust.roster import Roster

_SECRET_SHARING, _PAILLIER = ["secret-share"], ["packed", "lattice"]
_HEADING = "# This site's rules. They are read for each message, so an edit needs no restart.\n"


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
    _set(folder.policy, {"roster-fingerprint": roster.fingerprint})


def name_passphrase_file(folder: SiteFolder, file: Path) -> None:
    """Have the node read its passphrase from this file from now on."""
    read_bytes(file)
    _set(folder.policy, {"passphrase-file": str(file.absolute())})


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
        _set(folder.policy, {"key": folder.key.name, "schemes": _SECRET_SHARING + _PAILLIER})
    elif names_key and not has_key:
        _set(folder.policy, {"key": None, "schemes": _SECRET_SHARING})
    policy = load_policy(folder.policy)
    if policy.approvals is None or policy.roster != read(folder.roster, Roster):
        raise FileError(f"the policy {policy.path} must keep its keys 'approvals' and 'roster'")
    if policy.approvals.exists():
        with changing_approvals(policy.approvals):
            pass
    return policy


def ledger_of(policy: Policy) -> Ledger:
    """Return the site's ledger, with the witness that the node gives it."""
    assert policy.dp is not None
    assert policy.dp.ledger is not None
    return replace(policy.dp.ledger, witness=policy.audit_log.parent)


def _set(path: Path, values: dict[str, object]) -> None:
    text = read_bytes(path).decode("utf-8-sig", errors="surrogateescape")
    for key, value in values.items():
        line = "" if value is None else tomli_w.dumps({key: value})
        old = re.search(rf"(?m)^[ \t]*{key}[ \t]*=[ \t]*(\[[^\]]*\])?.*\n", text)
        # A new key goes before the first table.
        at = old.span() if old else (len(_HEADING) * text.startswith(_HEADING),) * 2
        text = text[: at[0]] + line + text[at[1] :]
    write_atomically(path, text.encode(errors="surrogateescape"), 0o600)

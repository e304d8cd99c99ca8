"""The coordinator's audit options, checked before a run begins."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flower_secure.errors import SettingError
from flower_secure.flower.home import run_folder
from flower_secure.protocol.pinning import Consortium
from flower_secure.trust.audit.coordinator_log import CoordinatorLog

if TYPE_CHECKING:
    from flower_secure.trust.identity import UnlockedIdentity


@dataclass(frozen=True)
class Auditing:
    """See `SecureStrategy` for their meaning."""

    path: Path | None = None
    identity: "UnlockedIdentity | None" = None
    transcripts: Path | None = None

    def log(self, run: int, consortium: Consortium | None) -> CoordinatorLog:
        """Return the log of a run."""
        path = self.path or run_folder(run) / "coordinator.jsonl"
        durable = self.path is not None or consortium is not None
        return CoordinatorLog(path, durable, run, consortium, self.identity, self.transcripts)


def unlock_signer(
    roster: Path | None, identity: Path | None, passphrase_file: Path | None
) -> "UnlockedIdentity | None":
    """Unlock the identity of the roster's coordinator, if it names one."""
    if identity is None and passphrase_file is not None:
        raise SettingError("passphrase_file", str(passphrase_file), "given with an identity")
    if roster is None:
        if identity is not None:
            raise SettingError("identity", str(identity), "given together with a roster")
        return None
    from flower_secure.trust.documents import read
    from flower_secure.trust.identity import IdentityFile, unlock_identity
    from flower_secure.trust.roster import Roster

    card = None if identity is None else read(identity, IdentityFile).card
    if card != read(roster, Roster).coordinator:
        allowed = "that of the roster's coordinator, who must sign the audit log"
        raise SettingError("identity", identity and str(identity), allowed)
    return None if identity is None else unlock_identity(identity, passphrase_file)

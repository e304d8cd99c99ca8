"""The coordinator's audit options, checked before a run begins."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flower_secure.errors import SettingError
from flower_secure.flower.home import run_folder
from flower_secure.protocol.pinning import Consortium
from flower_secure.trust.audit.coordinator_log import CoordinatorLog

if TYPE_CHECKING:
    from flower_secure.trust.identity import UnlockedIdentity

_log = logging.getLogger("flwr.secure")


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
    """Unlock the identity, which the roster must name as the coordinator's."""
    if identity is None:
        if passphrase_file is not None:
            raise SettingError("passphrase_file", str(passphrase_file), "given with an identity")
        if roster is not None:
            _log.warning("The audit log will not be signed: give the strategy an identity.")
        return None
    if roster is None:
        raise SettingError("identity", str(identity), "given together with a roster")
    from flower_secure.trust.documents import read
    from flower_secure.trust.identity import IdentityFile, unlock_identity
    from flower_secure.trust.roster import Roster

    card = read(roster, Roster).coordinator
    if card is None or read(identity, IdentityFile).card != card:
        raise SettingError("identity", str(identity), "that of the roster's coordinator")
    return unlock_identity(identity, passphrase_file)

"""The coordinator's identity and audit log, from a strategy's arguments or from its consortium."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from flower_secure.encoding.model import Model
from flower_secure.errors import FileError, SettingError
from flower_secure.flower.runtime import run_folder
from flower_secure.protocol.pinning import Consortium
from flower_secure.sums.coordinator import Coordinator
from flower_secure.sums.messages import Metrics
from flower_secure.trust.audit.writing import CoordinatorLog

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


@dataclass
class Results:
    """The latest global model of a job's strategies, and what their evaluations came to."""

    model: Model = field(default_factory=dict)
    evaluations: list[Metrics] = field(default_factory=list)


@dataclass(frozen=True)
class Membership:
    """The coordinator's files. Each strategy that is built adds itself to `coordinators`.

    `members` are named if the job has only a part of the roster.
    """

    roster: Path
    key: Path
    signer: "UnlockedIdentity"
    audit_log: Path
    members: tuple[str, ...] = ()
    coordinators: list[Coordinator] = field(default_factory=list)
    results: Results = field(default_factory=Results)
    is_own_app: bool = False
    max_weight: float | None = None
    """The one that the job's approvals show."""

    def limit(self, max_weight: float | None) -> float | None:
        """Return the job's `max_weight`. Every site would decline another."""
        if max_weight not in (None, self.max_weight):
            allowed = "the max-weight of the app's [tool.flower-secure], which sites approve"
            raise SettingError("max_weight", max_weight, allowed)
        return self.max_weight

    def key_for(self, protocol: str) -> Path | None:
        """Return the public key's file, if the protocol has one."""
        if protocol != "paillier":
            return None
        if self.members:
            raise SettingError(
                "protocol", protocol, "secret-share, since the job leaves members out"
            )
        require_ceremony(self.key)
        return self.key


def require_ceremony(key: Path) -> None:
    """Refuse Paillier in a folder that has no key for it."""
    if not key.exists():
        raise FileError(
            f"threshold Paillier needs a key, and {key.parent} has none: use secret sharing, or "
            "run `flower-secure keys ceremony` and then `keys install` at every party"
        )


MEMBERSHIP: ContextVar[Membership | None] = ContextVar("membership", default=None)
"""Set by `flower-secure consortium run`."""

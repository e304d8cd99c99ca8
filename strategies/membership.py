"""What a strategy takes from the consortium that runs it, in place of its own arguments."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from flower_secure.errors import FileError
from flower_secure.sums.coordinator import Coordinator

if TYPE_CHECKING:
    from flower_secure.trust.identity import UnlockedIdentity


@dataclass(frozen=True)
class Membership:
    """The coordinator's files. Each strategy that is built adds itself to `coordinators`."""

    roster: Path
    key: Path
    signer: "UnlockedIdentity"
    audit_log: Path
    coordinators: list[Coordinator] = field(default_factory=list)

    def key_for(self, protocol: str) -> Path | None:
        """Return the public key's file, if the protocol has one."""
        if protocol != "paillier":
            return None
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

"""The files in a coordinator's folder and in a site's. Each is also a folder of keys."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from flower_secure.errors import FileError
from flower_secure.files import make_folder, naming_failure
from flower_secure.flower.runtime import audit_folder
from flower_secure.trust.documents import read
from flower_secure.trust.keyring import Keyring
from flower_secure.trust.roster import Access, Card, Invitation, Roster

# A status command holds a lock for a moment, to find out whether it is free.
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 5, 0.05


@dataclass(frozen=True)
class PartyFolder(Keyring):
    """What both kinds have."""

    @property
    def invitation(self) -> Path:
        """The consortium's address and CA."""
        return self.folder / "invitation.json"

    @property
    def audit_log(self) -> Path:
        """The party's signed log."""
        return self.folder / "audit.jsonl"

    @property
    def service_lock(self) -> Path:
        """Is held while the SuperLink or the node runs."""
        return self.folder / "service.lock"

    def read_invitation(self) -> Invitation:
        """Read it, or raise FileError."""
        return read(self.invitation, Invitation)

    def witness_under(self, parent: Path | None, card: Card) -> Path:
        """Name a folder for its witness, after its keys, so that a copy anywhere has the same."""
        parent = parent or audit_folder().with_name("witness")
        return self.require_outside(parent.absolute() / f"{card.name}-{card.fingerprint[:16]}")

    def require_outside(self, witness: Path) -> Path:
        """Refuse a witness that would be backed up and restored with this folder."""
        if witness.resolve().is_relative_to(self.folder.resolve()):
            raise FileError(f"the witness {witness} must lie outside {self.folder}: name another")
        return witness

    def make(self, *paths: Path) -> None:
        """Make the folder, for its owner alone, unless any of these files is there."""
        for path in (self.identity, *paths):
            if os.path.lexists(path):
                raise FileError(f"{self.folder} is set up already, and {path.name} is kept")
        if not self.folder.exists():
            with naming_failure(self.folder):
                make_folder(self.folder)
                self.folder.chmod(0o700)


class CoordinatorFolder(PartyFolder):
    """What `consortium create` makes."""

    @classmethod
    def at(cls, folder: Path) -> Self:
        """Open one, or raise FileError."""
        if not (found := cls(folder.absolute())).authority_key.exists():
            raise FileError(f"{folder} is no consortium's folder: `consortium create` makes one")
        return found

    @property
    def authority_key(self) -> Path:
        """The CA's locked key."""
        return self.folder / "ca-key.json"

    @property
    def certificate(self) -> Path:
        """The SuperLink's certificate and its key, in one file so that they change together."""
        return self.folder / "superlink.pem"

    @property
    def passphrase_path(self) -> Path:
        """Names the file with the passphrase, if one was given."""
        return self.folder / "passphrase-path"

    @property
    def witness_path(self) -> Path:
        """Names the folder of its witness."""
        return self.folder / "witness-path"

    @property
    def control_address(self) -> Path:
        """Says where on loopback the running SuperLink takes runs."""
        return self.folder / "control-address"

    @property
    def jobs(self) -> Path:
        """The folder with a record of each execution."""
        return self.folder / "jobs"

    @property
    def heads(self) -> Path:
        """The folder with the head of each site's log, as the site last signed it."""
        return self.folder / "heads"

    def passphrase_file(self, given: Path | None) -> Path | None:
        """Return the file that was given now, or else the one that was given at the start."""
        if given is None and self.passphrase_path.exists():
            return Path(os.fsdecode(self.passphrase_path.read_bytes()))
        return given

    def read_roster(self) -> Roster:
        """Read it, or raise FileError."""
        if not self.roster.exists():
            raise FileError(f"{self.folder} has no members yet: run `consortium admit`")
        return read(self.roster, Roster)

    def running_at(self) -> str | None:
        """Return the SuperLink's address on loopback, or None if it is not running."""
        try:
            return self.control_address.read_text() if is_held(self.service_lock) else None
        except FileNotFoundError:
            return None


class SiteFolder(PartyFolder):
    """What `site join` makes."""

    @classmethod
    def at(cls, folder: Path) -> Self:
        """Open one, or raise FileError."""
        if not (found := cls(folder.absolute())).node_key.exists():
            raise FileError(f"{folder} is no site's folder: `site join` makes one")
        return found

    @property
    def node_key(self) -> Path:
        """The key by which the SuperLink knows the node."""
        return self.folder / "node-key"

    @property
    def policy(self) -> Path:
        """The site's rules."""
        return self.folder / "policy.toml"

    @property
    def ledger(self) -> Path:
        """What the data has spent."""
        return self.folder / "ledger.db"

    @property
    def approvals(self) -> Path:
        """The folder of the jobs that the site has agreed to."""
        return self.folder / "approvals"

    @property
    def results(self) -> Path:
        """The folder of the figures that stay at the site."""
        return self.folder / "results"

    @property
    def refusals(self) -> Path:
        """A log of what the site's commands refused. It is not signed: there may be no roster."""
        return self.folder / "refusals.jsonl"


def access_of(roster: Roster, path: Path) -> Access:
    """Return a roster's address, CA and node keys, or raise FileError."""
    if roster.access is None:
        raise FileError(f"{path} names no SuperLink: use the roster that `consortium admit` wrote")
    return roster.access


@contextmanager
def holding(lock: Path, if_taken: str) -> Iterator[None]:
    """Hold a lock, which ends with the process however that ends, or raise FileError."""
    with naming_failure(lock):
        file = lock.open("ab")
    with file:
        for _ in range(_LOCK_TRIES):
            if _takes(file.fileno(), fcntl.LOCK_EX):
                break
            time.sleep(_LOCK_PAUSE_SECONDS)
        else:
            raise FileError(if_taken)
        yield


def is_held(lock: Path) -> bool:
    """Tell whether some process holds it."""
    if not lock.exists():
        return False
    with lock.open("rb") as file:
        return not _takes(file.fileno(), fcntl.LOCK_SH)


def _takes(file: int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

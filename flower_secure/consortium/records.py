"""The coordinator's records: each execution, their witness, and the heads of the sites' logs."""

import logging
import os
import secrets
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from flower_secure.consortium.folders import CoordinatorFolder
from flower_secure.errors import FileError
from flower_secure.files import set_aside, write_atomically
from flower_secure.trust import documents
from flower_secure.trust.approval import JobTerms
from flower_secure.trust.documents import Document, Hex32, read, read_bytes
from flower_secure.trust.roster import Roster

_log = logging.getLogger("flwr.secure")


class JobRecord(Document):
    """One execution of a job. The sites bind their approvals to the number `execution`.

    An app has neither `epsilon` nor `exact` until its run has shown which the sites approved.
    """

    kind = "job"

    job: Hex32
    title: str
    epsilon: float | None
    roster: Hex32
    execution: int
    started: str
    finished: str | None = None
    exact: bool = False
    members: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    """Those that it gave exact figures of. Release 0.1.0 recorded neither these nor members."""

    def content(self) -> dict[str, Any]:
        """Leave out a key that is not set, so that an earlier record keeps its fingerprint."""
        return self.model_dump(exclude_defaults=True) | {"finished": self.finished}

    def path(self, folder: Path, suffix: str = ".json") -> Path:
        """Name its file, or one that belongs to it."""
        return folder / f"{self.job[:16]}-{self.execution}{suffix}"

    def finish(self, folder: Path, **shown: float | bool) -> None:
        """Note that the results are saved, so that the next command is a new execution."""
        finished = self.model_copy(update={"finished": now(), **shown})
        documents.replace({self.path(folder): finished})


def all_records(folder: Path) -> list[JobRecord]:
    """List them, oldest first."""
    found = (read(path, JobRecord) for path in folder.glob("*.json"))
    return sorted(found, key=lambda record: record.started)


def begin(folder: Path, terms: JobTerms, roster: Roster, *, anew: bool) -> JobRecord:
    """Take up a job's latest execution if that is unfinished, or else record a new one."""
    key = terms.job, roster.fingerprint
    earlier = [r for r in all_records(folder) if (r.job, r.roster) == key]
    if earlier and earlier[-1].finished is None and not anew:
        return earlier[-1]
    # A clock that has been set back must not put this execution before an earlier one.
    after = [datetime.fromisoformat(each.started) + timedelta(milliseconds=1) for each in earlier]
    record = JobRecord(
        job=terms.job,
        title=terms.title,
        epsilon=terms.epsilon,
        exact=terms.epsilon is None and bool(terms.app),
        roster=roster.fingerprint,
        members=terms.members or tuple(card.name for card in roster.full),
        columns=terms.columns if terms.exact else (),
        execution=secrets.randbits(52),
        started=max([now(), *(each.isoformat(timespec="milliseconds") for each in after)]),
    )
    documents.create({record.path(folder): record})
    return record


class CoordinatorWitness:
    """A copy of the roster and the job records, outside the folder, so that a restore is noticed.

    An older folder would admit a member that has left, and forget which exact figures are out.
    """

    def __init__(self, folder: CoordinatorFolder, parent: Path | None = None) -> None:
        if not folder.witness_path.exists():
            place = folder.witness_under(parent, folder.read_invitation().coordinator)
            write_atomically(folder.witness_path, os.fsencode(place))
        place = folder.require_outside(Path(os.fsdecode(read_bytes(folder.witness_path))))
        self._folder, self._copy = folder, CoordinatorFolder(place)

    def keep_up(self) -> None:
        """Refuse a folder that is older than the copy, and copy what is new in any other."""
        folder, copy = self._folder, self._copy
        if self._lost_roster() or _ahead(copy.jobs, folder.jobs):
            raise FileError(
                f"{folder.folder} is older than its witness {copy.folder}, as after a restore: "
                "run `flower-secure consortium repair`"
            )
        documents.replace({each.path(copy.jobs): each for each in _ahead(folder.jobs, copy.jobs)})
        if folder.roster.exists():
            roster = folder.read_roster()
            if not (copy.roster.exists() and copy.read_roster() == roster):
                documents.replace({copy.roster: roster})

    def repair(self) -> bool:
        """Put back what the folder lacks, and tell whether it lacked anything."""
        folder, roster = self._folder, self._lost_roster()
        if not ((lost := _ahead(self._copy.jobs, folder.jobs)) or roster):
            return False
        # Sites have seen lines that this log lacks, so it cannot go on under their numbers.
        set_aside(folder.audit_log)
        if roster is not None:
            folder.adopt(roster)
        documents.replace({each.path(folder.jobs): each for each in lost})
        return True

    def _lost_roster(self) -> Roster | None:
        if not self._copy.roster.exists():
            return None
        return None if self._folder.has_had(roster := self._copy.read_roster()) else roster


def _ahead(folder: Path, other: Path) -> list[JobRecord]:
    """List the records of one folder that the other lacks, or has as unfinished."""
    known = {(each.job, each.execution): each.finished or "" for each in all_records(other)}
    return [
        each
        for each in all_records(folder)
        if (each.job, each.execution) not in known
        or (each.finished and not known[each.job, each.execution])
    ]


class Heads:
    """The last head of its log that each site has signed. Only that site reads or checks it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, site: str) -> str:
        """Give a site's, or nothing."""
        with suppress(OSError, ValueError):
            return bytes.fromhex((self._folder / site).read_text()).hex()
        return ""

    def keep(self, site: str, head: str) -> None:
        """Put a new one on the disk. A failure must not lose the reply that brought it."""
        if head and head != self.of(site):
            try:
                write_atomically(self._folder / site, head.encode())
            except FileError as error:
                _log.error("The head of %s's log is not kept: %s", site, error)


def now() -> str:
    """Write the time so that it sorts."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")

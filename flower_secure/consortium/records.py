"""The coordinator's record of each execution of a job. An unfinished one is what a resume needs."""

import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from flower_secure.trust import documents
from flower_secure.trust.approval import JobTerms
from flower_secure.trust.documents import Document, Hex32, read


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


def begin(folder: Path, terms: JobTerms, roster: str, *, anew: bool) -> JobRecord:
    """Take up a job's latest execution if that is unfinished, or else record a new one."""
    earlier = [r for r in all_records(folder) if (r.job, r.roster) == (terms.job, roster)]
    if earlier and earlier[-1].finished is None and not anew:
        return earlier[-1]
    # A clock that has been set back must not put this execution before an earlier one.
    after = [datetime.fromisoformat(each.started) + timedelta(milliseconds=1) for each in earlier]
    record = JobRecord(
        job=terms.job,
        title=terms.title,
        epsilon=terms.epsilon,
        exact=terms.epsilon is None and bool(terms.app),
        roster=roster,
        execution=secrets.randbits(52),
        started=max([now(), *(each.isoformat(timespec="milliseconds") for each in after)]),
    )
    documents.create({record.path(folder): record})
    return record


def now() -> str:
    """Write the time so that it sorts."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")

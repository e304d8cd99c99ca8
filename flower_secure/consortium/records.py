"""The coordinator's record of each execution of a job. An unfinished one is what a resume needs."""

import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from flower_secure.trust import documents
from flower_secure.trust.approval import JobTerms
from flower_secure.trust.documents import Document, Hex32, read


class JobRecord(Document):
    """One execution of a job. The sites bind their approvals to the number `execution`."""

    kind = "job"

    job: Hex32
    title: str
    epsilon: float | None
    roster: Hex32
    execution: int
    started: str
    finished: str | None = None

    def path(self, folder: Path, suffix: str = ".json") -> Path:
        """Name its file, or one that belongs to it."""
        return folder / f"{self.job[:16]}-{self.execution}{suffix}"

    def finish(self, folder: Path) -> None:
        """Note that the results are saved, so that the next command is a new execution."""
        documents.replace({self.path(folder): self.model_copy(update={"finished": now()})})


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
        roster=roster,
        execution=secrets.randbits(52),
        started=max([now(), *(each.isoformat(timespec="milliseconds") for each in after)]),
    )
    documents.create({record.path(folder): record})
    return record


def now() -> str:
    """Write the time so that it sorts."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")

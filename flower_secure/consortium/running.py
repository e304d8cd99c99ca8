"""Carries out a job at the coordinator."""

from collections.abc import Callable
from contextlib import closing
from contextvars import copy_context
from pathlib import Path

from flower_secure.consortium import records
from flower_secure.consortium.folders import CoordinatorFolder, holding
from flower_secure.consortium.jobs.base import Job
from flower_secure.consortium.session import Session
from flower_secure.strategies.core import checked_timeout
from flower_secure.strategies.membership import MEMBERSHIP, Membership, require_ceremony
from flower_secure.trust.identity import UnlockedIdentity


def run_job(
    folder: CoordinatorFolder,
    job: Job,
    signer: UnlockedIdentity,
    out: Path,
    *,
    timeout: float,
    anew: bool,
    show: Callable[[str], object],
) -> list[str]:
    """Run a job, or go on with one that was interrupted. Return what `Job.conduct` does."""
    roster = folder.read_roster()
    membership = Membership(folder.roster, folder.key, signer, folder.audit_log)
    session = Session(folder, roster, membership, checked_timeout(timeout), show)
    if job.needs_ceremony:
        require_ceremony(folder.key)

    def conduct() -> list[str]:
        MEMBERSHIP.set(membership)
        record = records.begin(folder.jobs, job.terms, roster.fingerprint, anew=anew)
        failures = job.conduct(session, record, out)
        record.finish(folder.jobs)
        return failures

    busy = f"another job is running in {folder.folder}: wait for it to end"
    with holding(folder.folder / "job.lock", busy), closing(session):
        return copy_context().run(conduct)

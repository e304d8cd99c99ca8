"""From a path to its job, and carrying that out at the coordinator."""

from collections.abc import Callable
from contextlib import closing
from contextvars import copy_context
from pathlib import Path

from flower_secure.analyses.study.plan import read_plan_fields
from flower_secure.consortium import records
from flower_secure.consortium.differences import require_no_difference
from flower_secure.consortium.folders import CoordinatorFolder, holding
from flower_secure.consortium.jobs.base import Job, members_of
from flower_secure.consortium.session import Session
from flower_secure.errors import FileError, SettingError
from flower_secure.files import keep_outputs
from flower_secure.files.parsing import parse
from flower_secure.strategies.core import checked_timeout
from flower_secure.strategies.membership import MEMBERSHIP, Membership, require_ceremony
from flower_secure.trust.identity import UnlockedIdentity
from flower_secure.trust.roster import Roster


def read_job(path: Path, roster: Roster) -> Job:
    """Read an app's folder, a training's plan or a study's plan."""
    if path.is_dir():
        from flower_secure.consortium.jobs.bundle import BundleJob

        return BundleJob(path)
    if "training" in (fields := read_plan_fields(path)):
        from flower_secure.consortium.jobs.training import (
            ImageTraining,
            TableTraining,
            TrainingPlan,
        )

        plan = parse(TrainingPlan, fields, path)
        kind = ImageTraining if "backbone" in plan.training else TableTraining
        try:
            return kind(path, plan, roster)
        except SettingError as error:
            raise FileError(f"{path}: {error}") from None
    from flower_secure.consortium.jobs.study import StudyJob

    return StudyJob(path, roster)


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
    is_part = members_of(roster, job.terms.members).full < len(roster.full)
    members = job.terms.members if is_part else ()
    membership = Membership(
        folder.roster,
        folder.key,
        signer,
        folder.audit_log,
        members,
        is_own_app=job.terms.is_exact_app,
        max_weight=job.terms.max_weight,
    )
    session = Session(
        folder, roster, membership, checked_timeout(timeout), show, bool(job.terms.exact)
    )
    if job.needs_ceremony:
        require_ceremony(folder.key)

    def conduct() -> list[str]:
        MEMBERSHIP.set(membership)
        if job.terms.exact:
            require_no_difference(folder, session.members, job.terms.columns)
        record = records.begin(folder.jobs, job.terms, roster, anew=anew)
        (witness := records.CoordinatorWitness(folder)).keep_up()
        failures = job.conduct(session, record, out)
        record.finish(folder.jobs, **job.shown_cost(session))
        keep_outputs(out)
        witness.keep_up()
        return failures

    busy = f"another job is running in {folder.folder}: wait for it to end"
    with holding(folder.folder / "job.lock", busy), closing(session):
        return copy_context().run(conduct)

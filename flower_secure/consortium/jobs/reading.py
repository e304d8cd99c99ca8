"""From a path to its job."""

from pathlib import Path

from flower_secure.analyses.study.plan import read_plan_fields
from flower_secure.consortium.jobs.base import Job
from flower_secure.errors import FileError, SettingError
from flower_secure.files.parsing import parse
from flower_secure.trust.roster import Roster


def read_job(path: Path, roster: Roster) -> Job:
    """Read an app's folder, a training's plan or a study's plan."""
    if path.is_dir():
        from flower_secure.consortium.jobs.bundle import BundleJob

        return BundleJob(path)
    if "training" in (fields := read_plan_fields(path)):
        from flower_secure.consortium.jobs.images import ImageTraining
        from flower_secure.consortium.jobs.training import TableTraining, TrainingPlan

        plan = parse(TrainingPlan, fields, path)
        kind = ImageTraining if "backbone" in plan.training else TableTraining
        try:
            return kind(path, plan, roster)
        except SettingError as error:
            raise FileError(f"{path}: {error}") from None
    from flower_secure.consortium.jobs.study import StudyJob

    return StudyJob(path, roster)

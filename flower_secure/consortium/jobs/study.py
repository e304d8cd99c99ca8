"""A study's plan as a job."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flower_secure.analyses.derive import lineage
from flower_secure.analyses.registry import COHORT
from flower_secure.analyses.study.plan import naming_in_plan, read_plan, standalone_text
from flower_secure.analyses.study.results import (
    StudyResult,
    check_folder,
    write_results,
)
from flower_secure.analyses.study.study import RULES, STUDY, Study, conduct
from flower_secure.analyses.study.wording import cautions, guarantee
from flower_secure.consortium.jobs.base import (
    Checked,
    Job,
    members_of,
    require_colluders,
    shared_schema,
)
from flower_secure.consortium.records import JobRecord
from flower_secure.consortium.wording import quoted
from flower_secure.report.page import REPORT_FILE
from flower_secure.sums.bounded.inquiry import Ask, Execution, Sum
from flower_secure.tables.schema import schema_text
from flower_secure.tables.snapshot import pack_table
from flower_secure.tables.table import read_columns
from flower_secure.trust.approval import JOB_KEY, STUDY_APP, JobTerms
from flower_secure.trust.roster import Roster

if TYPE_CHECKING:
    from flower_secure.consortium.session import Session


class StudyJob(Job):
    """A study, which needs each of its members and goes on by itself after any was away."""

    def __init__(self, path: Path, roster: Roster) -> None:
        plan = read_plan(path)
        schema = shared_schema(path, plan.schema_file, plan.protection.epsilon)
        members = members_of(roster, plan.members, plan.aggregation)
        self.study, self._sites = Study(plan, schema), members.full
        self._inputs = plan.files(path)
        protection = plan.protection
        if protection.epsilon is not None and protection.noise == "distributed":
            require_colluders(protection.colluders, members)
        self.needs_ceremony = plan.aggregation == "paillier"
        self.terms = JobTerms(
            job=self.study.job.hex(),
            title=plan.title,
            epsilon=protection.epsilon,
            delta=protection.delta,
            noise=protection.noise,
            members=plan.members,
            colluders=protection.colluders,
            min_sites=self._sites,
            exact=(STUDY,) * (protection.epsilon is None),
            columns=tuple(self.study.columns),
            app=STUDY_APP,
            node_config={"rules": RULES},
            files={"plan": standalone_text(path, plan), "schema": schema_text(schema)},
        )

    def describe(self) -> Iterator[str]:
        """List the columns, each analysis's sums, and the guarantee."""
        study = self.study
        yield f"It reads these columns: {', '.join(map(quoted, study.columns))}."
        if (patient := study.schema.patient_column) is not None:
            yield f"{quoted(patient)} only tells patients apart, and never leaves."
        for made in study.derived:
            yield f"From each row it works out a column: {quoted(made.definition)}"
        for column, values in study.plan.include.items():
            yield f"It takes the rows whose {quoted(column)} is {', '.join(map(quoted, values))}."
        yield (
            f"These leave, only as totals over all {self._sites} hospitals, in at most "
            f"{study.most_sums} sums:"
        )
        for name, analysis in study.analyses.items():
            yield f"  {quoted(name)}: {analysis.releases}."
            if (own := study.selections[name]).rules:
                yield f"    It takes only the rows where {quoted(str(own))}, and counts the others."
        for made in (made for made in study.derived if made.outside):
            yield f"  How many patients lack {quoted(made.name)} as {quoted(str(made.outside))}."
        if study.overlap:
            yield "  To compare the analyses: how many patients their groups have in common."
        yield from guarantee(study, has_declarations=True)
        yield from cautions(study, has_declarations=True)

    def check_data(self, path: Path) -> Checked:
        """Count the rows that it will use."""
        return check_study(self.study, path)

    def naming_patients(self, column: str | None) -> str:
        """Name the plan's key."""
        return f"have the coordinator put {naming_in_plan(self.study.schema, column)}"

    def conduct(self, session: "Session", record: JobRecord, out: Path) -> list[str]:
        """Open the sums, and write the results."""
        from flwr.app import ConfigRecord

        from flower_secure.flower import fab
        from flower_secure.strategies import SecureStrategy

        study, bundle = self.study, fab.without_code({JOB_KEY: ""})
        check_folder(out, study, self._inputs)
        strategy = SecureStrategy(protocol=study.plan.aggregation, timeout=session.timeout)
        # One that was interrupted under other rules starts over.
        execution = Execution(number=record.execution + RULES, resumable=True)

        def add_up(asks: Sequence[Ask]) -> Sequence[Sum]:
            return session.attempt(
                bundle,
                {JOB_KEY: self.terms.job},
                lambda grid, _: strategy.add_up(grid, ConfigRecord(), study, execution, asks),
                least=self._sites,
            )

        result = StudyResult(study, *conduct(study, add_up, session.show), self._sites)
        write_results(out, result)
        for warning in result.warnings:
            session.show(warning)
        session.show(f"The report is {(out / REPORT_FILE).absolute()}")
        return [f"{name}: {error}" for name, error in result.errors.items()]


def check_study(study: Study, path: Path) -> Checked:
    """Read a site's data for a study."""
    table = read_columns(path, study.schema, study.reading, as_one_site=True)
    analyses = study.analyses
    study.require_room(table)
    included = study.included(table).rows

    def pack() -> bytes:
        # Of a row that is left out, the study reads only why.
        rules = {c.name for c in lineage(analyses[COHORT].columns if COHORT in analyses else ())}
        is_left_out = ~np.isin(table.rows, included)
        unread = {name: is_left_out for name in study.columns if name not in rules}
        with_lots = any(each.draws_lots for each in analyses.values())
        return pack_table(table, with_lots=with_lots, unread=unread)

    line = (
        f"{path} fits the schema. The study includes {len(included):,} of its {len(table):,} rows."
    )
    columns = [column for each in analyses.values() for column in each.columns]
    return Checked.of(table, line, sum(len(column.levels) or 1 for column in columns), pack)

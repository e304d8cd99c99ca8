"""A study in one process: each file is a virtual hospital, and the protocol is the real one."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from flower_secure.analyses.pooled import run_pooled
from flower_secure.analyses.rehearsing import execution_of, virtual_federation
from flower_secure.analyses.study.draft import draft_for, without_rare_levels
from flower_secure.analyses.study.plan import naming_in_plan, read_plan
from flower_secure.analyses.study.results import Outside, StudyResult, check_folder, write_results
from flower_secure.analyses.study.study import AddUp, Study, as_findings, conduct
from flower_secure.errors import SettingError
from flower_secure.files import require_distinct
from flower_secure.report.findings import Findings
from flower_secure.sums.bounded.inquiry import Ask, Execution, Protection, Sum
from flower_secure.tables.database import running_queries_once
from flower_secure.tables.identifiers import require_separate_patients
from flower_secure.tables.schema import load_schema
from flower_secure.tables.sites import as_sites, divide
from flower_secure.tables.table import Table, read_columns

FilePath = str | os.PathLike[str]
# The noise matters least where a trial costs most.
_MOST_TRIALS, _ROWS_IN_ALL_TRIALS, _SITES_IN_ALL_TRIALS = 10, 50_000, 200


def rehearse_study(
    plan: FilePath,
    data: Sequence[FilePath],
    *,
    out: FilePath | None = None,
    ledger: FilePath | None = None,
    ledger_cap: float | None = None,
    one_row_per_patient: bool = False,
    show: Callable[[str], object] = lambda line: None,
) -> StudyResult:
    """Run a plan on files at hand.

    Parameters
    ----------
    plan, data
        The plan's file, and one table for each hospital, or one that the plan divides.
    out
        A folder for the report and the other files. Without it, nothing is written.
    ledger, ledger_cap
        A folder that keeps the virtual hospitals' ledgers, and the cap of new ones. With it, the
        same plan on the same rows resumes, and pays and draws noise only once.
    one_row_per_patient
        Declares that the rows are separate patients, though a column that looks like an id repeats.
    show
        Is given each line of progress.
    """
    if isinstance(data, str | os.PathLike):
        raise SettingError("data", str(data), "a list of files")
    files = [Path(file) for file in data]
    study, sites = load_rehearsal(Path(plan), files, one_row_per_patient)
    if out is not None:
        check_folder(Path(out), study, [*study.plan.files(Path(plan)), *files])
    ledgers = None if ledger is None else Path(ledger)
    federation = virtual_federation(study, len(sites), study.plan.aggregation, ledgers, ledger_cap)
    respondents = [study.respondent(site) for site in sites]
    execution = Execution(number=execution_of(study, sites), resumable=ledgers is not None)
    add_up = partial(federation.add_up, respondents, study, execution)
    result = rehearse_with(study, sites, add_up, show)
    if out is not None:
        write_results(Path(out), result)
    return result


def rehearse_with(
    study: Study, sites: Sequence[Table], add_up: AddUp, show: Callable[[str], object]
) -> StudyResult:
    """Forecast, run and compare."""
    study.protection.require_honest_site(len(sites))
    for note in (note for site in sites for note in site.notes):
        show(note)
    lines, pooled = ([], {}) if study.protection.epsilon is None else forecast(study, sites)
    if lines:
        show(f"What ε = {study.protection.epsilon:g} will do, from trials that spend nothing:")
        for line in lines:
            show(f"  {line}")
    answered: list[Ask] = []

    def noting(asks: Sequence[Ask]) -> Sequence[Sum]:
        answered.extend(asks)
        return add_up(asks)

    findings, sums = conduct(study, noting, show)
    kept = {site.name: own for site in sites if (own := study.own_figures(site, answered))}
    outside = Outside(lines, _comparisons(study, sites, findings, pooled), kept)
    result = StudyResult(study, findings, sums, len(sites), outside)
    for warning in result.warnings:
        show(warning)
    return result


@running_queries_once()
def load_rehearsal(
    path: Path, files: Sequence[Path], one_row_per_patient: bool = False
) -> tuple[Study, list[Table]]:
    """Read a plan, its schema or else a draft, and the virtual hospitals' tables."""
    plan = read_plan(path)
    if not files:
        raise SettingError("data", [], "one file or more, to rehearse, or else give --consortium")
    require_distinct(files)
    if plan.schema_file is None:
        study = Study(plan, draft_for(plan, files))
    else:
        study = Study(plan, load_schema(path.parent / plan.schema_file))
    tables = [read_columns(file, study.schema, study.reading) for file in files]
    if plan.schema_file is None and (pooled := without_rare_levels(study, tables)) is not study:
        study = pooled
        tables = [read_columns(file, study.schema, study.reading) for file in files]
    for table in tables:
        study.require_room(table)
    for table in () if one_row_per_patient else tables:
        how = f"put {naming_in_plan(study.schema, table.repeated_id)}"
        require_separate_patients(table.path, table.repeated_id, how)
    sites = as_sites(tables, study.schema)
    if len(sites) == 1 and plan.sites is not None:
        return study, divide(sites[0], plan.sites, seed=0)
    if len(sites) == 1:
        allowed = (
            "one file for each hospital, or one file that the plan's site-column or sites divides"
        )
        raise SettingError("data", str(files[0]), allowed)
    if plan.sites not in (None, len(sites)):
        raise SettingError("sites", plan.sites, f"left out, since the files make {len(sites)}")
    return study, sites


def forecast(study: Study, sites: Sequence[Table]) -> tuple[list[str], dict[str, Findings]]:
    """Say what ε will do, before anything is spent. Also give the pooled rows' exact results."""
    exact = as_findings(run_pooled(Study(study.plan, study.given_schema, Protection()), sites))
    rows = max(1, sum(map(len, sites)))
    count = min(_MOST_TRIALS, _ROWS_IN_ALL_TRIALS // rows, _SITES_IN_ALL_TRIALS // len(sites))
    generator = np.random.default_rng()
    trials = [as_findings(run_pooled(study, sites, generator)) for _ in range(max(1, count))]
    lines, included = [], [study.included(site) for site in sites]
    for name, analysis in study.analyses.items():
        errors = [error for trial in trials if (error := trial[name].error)]
        noised = [trial[name] for trial in trials if not trial[name].error]
        if exact[name].error:
            lines.append(f"{name}: even without noise there is no result: {exact[name].error}")
        elif noised:
            own = [*map(study.selections[name].of, included)]
            best, *judged = (analysis.judge(found, own) for found in (exact[name], *noised))
            lines += [f"{name}: {line}" for line in analysis.forecast(best, judged)]
        else:
            lines.append(f"{name}: warning: expect no result, or one no better than chance.")
        if errors:
            lines.append(f"{name}: {len(errors)} of {len(trials)} trials failed: {errors[0]}")
    return lines, exact


def _comparisons(
    study: Study,
    sites: Sequence[Table],
    findings: Mapping[str, Findings],
    pooled: Mapping[str, Findings],
) -> dict[str, list[Findings]]:
    """Set beside each result the pooled one, if that is another, and the analysis's own."""
    included, compared = [study.included(site) for site in sites], {}
    for name, analysis in study.analyses.items():
        tables = [*map(study.selections[name].of, included)]
        own = None if findings[name].error else analysis.compare(findings[name], tables)
        if found := [each for each in (pooled.get(name), own) if each is not None]:
            compared[name] = found
    return compared

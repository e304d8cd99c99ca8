"""Joint statistics of files at hand, each a virtual site, through the real secure sum."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from flower_secure.analyses.rehearsing import virtual_federation
from flower_secure.analyses.statistics import STATISTICS, Figure, Question, figures_of, of_question
from flower_secure.errors import SettingError
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.sums.bounded.inquiry import Ask, Execution
from flower_secure.tables.table import Table


def statistics_of(
    sites: Sequence[Table],
    question: Question,
    ledgers: Path | None = None,
    cap: float | None = None,
) -> list[Figure]:
    """Sum all the sites' answers. `ledgers` is a folder that `simulate --ledger` can share."""
    if ledgers is not None and question.epsilon is None:
        raise SettingError("epsilon", None, "given, since a ledger can be charged for nothing else")
    study = of_question(question, sites[0].schema)
    federation = virtual_federation(study, len(sites), ledgers=ledgers, cap=cap)
    for ledger in (rules.ledger for rules in federation.rules.values() if rules.ledger):
        # Here, unlike in a sum, a refusal can give its detail, and comes before any spend.
        spend = [GaussianEvent(study.protection.multiplier)]
        ledger.charge(federation.run, [], unit="patient", mode="local", reserve=spend)
    respondents = [study.respondent(table) for table in sites]
    execution = Execution(number=federation.run)
    results = study.run(partial(federation.add_up, respondents, study, execution))
    return figures_of(study, results)


def as_frame(figures: Sequence[Figure]) -> pd.DataFrame:
    """Lay the figures out as text, one a row."""
    rows = [(*figure[:3], _text(figure.value)) for figure in figures]
    return pd.DataFrame(rows, columns=Figure._fields)


def describe(sites: Sequence[Table], question: Question) -> list[str]:
    """Say what protects the figures."""
    schema = sites[0].schema
    lines = [f"{len(sites)} sites. Cells of under {question.min_cell} patients are suppressed."]
    lines += ["Of a patient's rows, the first counts."] * bool(schema.patient_column)
    if question.epsilon is None:
        return [*lines, "No noise: the figures are exact, and have no ε."]
    study = of_question(question, schema)
    shape = study.shape(Ask(part="counts", analysis=STATISTICS))
    deviation = study.protection.site_deviation(shape, len(sites)) * math.sqrt(len(sites))
    unit = "patient" if schema.patient_column else "row"
    lines.append(
        f"ε = {question.epsilon:g}, δ = {question.delta:g} per {unit}. "
        f"Each count has noise with a standard deviation of {deviation:.0f}."
    )
    if schema.drafted:
        lines.append("The schema was drafted from the rows, a step that ε does not cover.")
    return lines


def _text(value: float | None) -> str:
    return (
        "suppressed" if value is None else str(value) if isinstance(value, int) else f"{value:.6g}"
    )

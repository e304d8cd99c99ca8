"""Joint statistics of files at hand, each a virtual site, through the real secure sum."""

import math
import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from flower_secure.analyses.figures import Figure
from flower_secure.analyses.programme import of_question
from flower_secure.analyses.statistics import STATISTICS, Question
from flower_secure.averaging.options import AveragingOptions
from flower_secure.errors import SettingError
from flower_secure.privacy.accounting import GaussianEvent
from flower_secure.protocol.secret_share.coordinator import SecretShareCoordinator
from flower_secure.protocol.sizing import Risks
from flower_secure.simulations.app.ledgers import kept_ledger
from flower_secure.simulations.launch.in_memory import InMemory
from flower_secure.sums.bounded.inquiry import Ask
from flower_secure.sums.rules import SiteRules
from flower_secure.tables.table import Table


def statistics_of(
    sites: Sequence[Table],
    question: Question,
    ledgers: Path | None = None,
    cap: float | None = None,
) -> list[Figure]:
    """Sum all the sites' answers. `ledgers` is a folder that `simulate --ledger` can share."""
    if len(sites) < 2:
        raise SettingError(
            "the number of sites", len(sites), "2 or more, as files or by a site column"
        )
    if ledgers is not None and question.epsilon is None:
        raise SettingError("epsilon", None, "given, since a ledger can be charged for nothing else")
    if cap is not None and ledgers is None:
        raise SettingError("ledger-cap", cap, "given together with a ledger")
    programme = of_question(question, sites[0].schema)
    federation = InMemory(SecretShareCoordinator(Risks()), AveragingOptions())
    federation.run = secrets.randbits(63)
    if ledgers is not None and question.epsilon is not None:
        spend = [GaussianEvent(programme.protection.multiplier)]
        for number in range(len(sites)):
            ledger = kept_ledger(ledgers, number, cap, question.epsilon, question.delta)
            # Here, unlike in a sum, a refusal can give its detail, and comes before any spend.
            ledger.charge(federation.run, [], unit="patient", mode="local", reserve=spend)
            federation.rules[number + 1] = SiteRules.strict(ledger, "local")
    respondents = [programme.respondent(table) for table in sites]
    results = programme.run(partial(federation.add_up, respondents, programme, federation.run))
    figures: list[Figure] = results[STATISTICS]
    return figures


def as_frame(figures: Sequence[Figure]) -> pd.DataFrame:
    """Lay the figures out as text, one a row."""
    rows = [(*figure[:3], _text(figure.value)) for figure in figures]
    return pd.DataFrame(rows, columns=Figure._fields)


def describe(sites: Sequence[Table], question: Question) -> list[str]:
    """Say what protects the figures."""
    schema = sites[0].schema
    lines = [f"{len(sites)} sites. Cells of under {question.min_cell} patients are suppressed."]
    if question.epsilon is None:
        return [*lines, "No noise: the figures are exact, and have no ε."]
    programme = of_question(question, schema)
    shape = programme.shape(Ask(analysis=STATISTICS))
    deviation = programme.protection.site_deviation(shape, len(sites)) * math.sqrt(len(sites))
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

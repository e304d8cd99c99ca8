"""A report's own words: its titles, what protects the patients, and who was left out."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from flower_secure import __version__
from flower_secure.analyses.registry import COHORT
from flower_secure.analyses.study.study import Study
from flower_secure.report.findings import Findings, Flow

_AGGREGATIONS = {"secret-share": "secret sharing", "paillier": "threshold Paillier encryption"}
# Above these, the formal guarantee says little.
_LARGE_EPSILON, _LARGE_DELTA = 4, 1e-4
_TRUSTED = (
    "This study is exact: no noise is added, and it has no formal privacy guarantee. In an exact "
    "study the coordinator is trusted with the rows, since it can work out single patients from "
    "exact sums."
)
_TITLES = {
    "describe": "Characteristics of the patients",
    "regression": "Regression model for {outcome}",
    "survival": "Time to event",
    "prediction": "Risk model for {outcome}",
    "validation": "External validation",
}


def titles(study: Study) -> dict[str, str]:
    """Give each analysis's title: the plan's, or its kind's, with its name if two are alike."""
    given = {}
    for each in study.plan.analysis:
        outcome = study.labels.column(str((each.model_extra or {}).get("outcome", "")))
        given[each.name] = each.title or _TITLES.get(each.kind, each.name).format(outcome=outcome)
    uses = Counter(given.values())
    return {name: text + f" ({name})" * (uses[text] > 1) for name, text in given.items()}


def flow(study: Study, findings: Mapping[str, Findings]) -> Flow:
    """Trace the patients from the tables to each analysis, by counts that are printed anyway.

    The tables' total is not among those: it would give away a hidden count.
    """

    def size(count: float | None, role: str = "") -> list[str]:
        sign = "=" if study.protection.epsilon is None else "≈"
        return [] if count is None else [f"n {sign} {max(0, round(count)):,}{role}"]

    def reasons(found: Findings) -> list[str]:
        pairs = [(re.sub("^Not: (.*)", r"Did not meet “\1”", why), n) for why, n in found.excluded]
        return [f"{why}: {count}" for why, count in pairs if count != "0"]

    named, ends = titles(study), []
    for each in study.plan.analysis:
        found, role = findings[each.name], " for training" * (each.kind == "prediction")
        lines = ["No result"] if found.error else size(found.data.get("n"), role)
        ends.append(([named[each.name], *lines], reasons(found)))
    steps: list[tuple[list[str], list[str]]] = [(["Patients in the hospitals' tables"], [])]
    if cohort := findings.get(COHORT):
        steps.append((["Included in the study", *size(cohort.data["included"])], reasons(cohort)))
    return Flow("Who was left out", steps, ends)


def guarantee(study: Study, has_declarations: bool = False) -> list[str]:
    """Say what ε means here and against whom it holds, or what protects an exact study."""
    protection = study.protection
    if protection.epsilon is None:
        return [
            f"Readers are not trusted: no count under {study.plan.min_cell} is printed, and "
            "figures are rounded or withheld where two analyses would give a patient away. Two "
            "studies that differ a little still reveal the difference."
        ]
    sure = min(0.999, 1 / (1 + math.exp(-protection.epsilon)))
    belief = "all but sure" if sure == 0.999 else f"at most about {sure:.0%} sure"
    # The accountant loads SciPy, which an exact study does not need.
    from flower_secure.privacy.accounting import GaussianEvent, epsilon_at_two_sites

    spend = [GaussianEvent(protection.multiplier)]
    twice = epsilon_at_two_sites(spend, protection.delta, protection.noise)
    unit = "patient" if has_declarations else _unit(study)
    return [
        f"The whole study has ε = {protection.epsilon:g} and δ = {protection.delta:g} for each "
        f"{unit}. A patient who is in two hospitals' data has ε = {twice:.2f} in all.",
        f"Someone who thinks it an even chance that a given {unit} is in the data can be "
        f"{belief} after seeing every result, even knowing all the other rows.",
        f"This holds against {_adversary(study)}.",
    ]


def cautions(study: Study, has_declarations: bool) -> list[str]:
    """List what weakens the guarantee. Real hospitals without ids declare one row per patient."""
    protection, lines = study.protection, []
    if study.schema.drafted:
        lines.append(
            "The schema was drafted from the patients' rows. Its ranges and common categories are "
            "outside any ε, and they show in these results."
        )
    if protection.epsilon is None:
        return [_TRUSTED, *lines]
    if study.schema.patient_column is None:
        rest = "the hospitals declare that" if has_declarations else "ε protects a patient only if"
        lines.append(f"No patient column is named, so {rest} each patient has one row.")
    if protection.epsilon > _LARGE_EPSILON or protection.delta > _LARGE_DELTA:
        lines.append("This ε or δ is so large that the guarantee says little.")
    return lines


def methods(study: Study, sites: int, sums: int) -> str:
    """Describe how the sites' figures were joined, for a paper."""
    protection = study.protection
    joined = (
        f"Data from {sites} hospitals were analysed with flower-secure {__version__}, without "
        f"pooling any rows. The analysis used {sums} secure sum{'s' * (sums != 1)} by "
        f"{_AGGREGATIONS[study.plan.aggregation]}, in which only totals over all hospitals were "
        "revealed. "
    )
    if protection.epsilon is None:
        least = study.plan.min_cell
        return f"{joined}No noise was added. Counts of fewer than {least} patients are suppressed."
    return (
        f"{joined}Each {_unit(study)}'s part in a sum was bounded and Gaussian noise was added, so "
        f"that all results together are differentially private with ε = {protection.epsilon:g} and "
        f"δ = {protection.delta:g} per {_unit(study)}, against {_adversary(study)}. Intervals and "
        "tests allow for this noise."
    )


def _unit(study: Study) -> str:
    return "row" if study.schema.patient_column is None else "patient"


def _adversary(study: Study) -> str:
    protection = study.protection
    if protection.noise == "local":
        return "everyone, the coordinator and the other hospitals included"
    if protection.colluders == 0:
        return "the coordinator and readers, but not a hospital that takes part"
    others = (
        "any one hospital" if protection.colluders == 1 else f"any {protection.colluders} hospitals"
    )
    return f"the coordinator together with {others}"

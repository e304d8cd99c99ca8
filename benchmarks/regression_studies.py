"""Generated studies for the regression's benchmark and tests, held in memory at five sites."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from flower_secure.analyses.pooled import run_pooled
from flower_secure.analyses.study.plan import StudyPlan
from flower_secure.analyses.study.study import Study, as_findings
from flower_secure.report.findings import Findings
from flower_secure.tables.draft_columns import describe_number
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

SITES = 5


@dataclass(frozen=True)
class Generated:
    """Rows with an outcome `y`, a `patient`, perhaps `years`, and the terms' true effects."""

    family: str
    rows: pd.DataFrame
    effects: Mapping[str, float]
    keys: Mapping[str, Any] = field(default_factory=dict)


Design = Callable[[str, np.random.Generator, int], Generated]


def plain(family: str, rng: np.random.Generator, patients: int) -> Generated:
    """Five normal and three yes-or-no covariates, independent, with moderate effects."""
    numbers = rng.normal(size=(patients, 5))
    terms = np.c_[numbers, rng.random((patients, 3)) < (0.5, 0.3, 0.15)]
    return draw(family, rng, terms, [0.5, -0.3, 0.2, 0, 0.1, 0.4, -0.5, 0.3], -1.2)


def strong(family: str, rng: np.random.Generator, patients: int) -> Generated:
    """A ratio of 12 and other strong effects, with a rare outcome."""
    terms = np.c_[rng.normal(size=(patients, 2)), rng.random((patients, 2)) < (0.15, 0.5)]
    return draw(family, rng, terms, [0.8, -0.4, np.log(12), 0.3], -4.5)


def skewed(family: str, rng: np.random.Generator, patients: int) -> Generated:
    """Correlated and skewed covariates, skewed errors, and overdispersed counts."""
    shared = 0.6**0.5 * rng.normal(size=(patients, 1)) + 0.4**0.5 * rng.normal(size=(patients, 6))
    terms = np.c_[shared[:, :2], np.exp(0.6 * shared[:, 2:4]), shared[:, 4:] > (0, 1.3)]
    effects = [0.4, -0.4, 0.2, -0.3, 0.5, 0.4]
    return draw(family, rng, terms, effects, -0.5, frailty=rng.gamma(2, 0.5, patients))


def repeated(family: str, rng: np.random.Generator, patients: int) -> Generated:
    """One to six rows a patient, whose outcomes are correlated."""
    owners = np.repeat(np.arange(patients), rng.integers(1, 7, patients))
    own = np.c_[rng.normal(size=patients), rng.random(patients) < 0.4][owners]
    terms = np.c_[own, rng.normal(size=len(owners)), rng.random(len(owners)) < 0.3]
    frailty = rng.gamma(2, 0.5, patients)[owners]
    return draw(family, rng, terms, [0.4, 0.5, -0.3, 0.2], -1.0, owners, frailty)


def uneven(family: str, rng: np.random.Generator, patients: int) -> Generated:
    """Heavy-tailed covariates, a rare level, and outcomes whose skew grows with a covariate."""
    numbers = rng.standard_t(5, (patients, 3)).clip(-6, 6)
    numbers[:, 1] += numbers[:, 0]
    terms = np.c_[numbers, rng.random((patients, 3)) < (0.5, 0.2, 0.05)]
    shapes = np.where(terms[:, 3], 1.0, 4.0)
    effects = [0.6, -0.25, 0.3, 1.0, -0.8, 1.2]
    return draw(family, rng, terms, effects, -2.5, frailty=rng.gamma(shapes, 1 / shapes))


def draw(
    family: str,
    rng: np.random.Generator,
    terms: np.ndarray,
    effects: list[float],
    level: float,
    owners: np.ndarray | None = None,
    frailty: np.ndarray | None = None,
) -> Generated:
    """Draw outcomes. A frailty has a mean of 1, and leaves the effects true of the mean outcome."""
    count = len(terms)
    owners = np.arange(count) if owners is None else owners
    rows = pd.DataFrame(terms, columns=[f"x{n}" for n in range(len(effects))], dtype=float)
    truth = dict(zip(rows, effects, strict=True))
    predicted, keys = level + terms @ effects, {}
    frailty = np.ones(count) if frailty is None else frailty
    if family == "logistic":
        lots = np.where(rng.random(count) < 0.7, rng.random(count)[owners], rng.random(count))
        rows["y"], keys["positive"] = 1.0 * (lots < expit(predicted)), ">0"
    elif family == "linear":
        rows["y"] = 120 + 15 * (predicted + 2 * frailty + rng.normal(size=count))
        truth = {name: 15 * effect for name, effect in truth.items()}
    else:
        rows["years"], keys["exposure"] = rng.uniform(0.2, 4, count), "years"
        rows["y"] = 1.0 * rng.poisson(rows["years"] * frailty * np.exp(predicted))
    return Generated(family, rows.assign(patient=owners), truth, keys)


def study_of(
    generated: Generated, epsilon: float | str, **columns: Mapping[str, Any]
) -> tuple[Study, list[Table]]:
    """Draft a schema, but for the keys that `columns` gives, and deal the patients to the sites."""
    numbers = {name: values.to_numpy() for name, values in generated.rows.items()}
    patients = numbers.pop("patient").astype(np.uint64)
    described = [
        {"name": name} | describe_number(values, True) | dict(columns.get(name, {}))
        for name, values in numbers.items()
    ]
    schema = Schema.model_validate({"columns": described})
    analysis = {"name": "fit", "kind": "regression", "family": generated.family, "outcome": "y"}
    analysis |= {"covariates": list(generated.effects), **generated.keys}
    plan = StudyPlan.model_validate({"format": 1, "epsilon": epsilon, "analysis": [analysis]})
    table = Table(schema, Path(), "", np.arange(len(patients)), patients, None, (), numbers, {})
    sites = [table.take(np.flatnonzero(patients % SITES == site)) for site in range(SITES)]
    return Study(plan, schema), sites


def fit(generated: Generated, epsilon: float | str, rng: np.random.Generator) -> Findings:
    """Run with the engine's clipping and noise, and no protocol."""
    return as_findings(run_pooled(*study_of(generated, epsilon), rng))["fit"]


@dataclass(frozen=True)
class Coverage:
    """Of the intervals that were offered, the share that held the truth. And the share offered."""

    covered: float
    offered: float
    width: float
    by_term: dict[str, float]
    nulls: list[bool]
    """For each offered term that has no effect, whether its p was under 0.05."""


def coverage(
    design: Design, family: str, studies: int, patients: int = 5000, epsilon: float = 1.0
) -> Coverage:
    """Run seeded studies. `width` is the median against the exact fits of the first ten."""
    held, widths, nulls = [], [], []
    for seed in range(studies):
        rng = np.random.default_rng(seed)
        generated = design(family, rng, patients)
        truth = generated.effects
        terms = fit(generated, epsilon, rng).data.get("terms", [])
        given = {t["term"]: t for t in terms if t["term"] in truth and t["se"] is not None}
        held.append({name: t["low"] <= truth[name] <= t["high"] for name, t in given.items()})
        nulls += [term["p"] < 0.05 for name, term in given.items() if not truth[name]]
        if seed < 10:
            exact = fit(generated, "exact", rng).data.get("terms", [])
            widths += [given[t["term"]]["se"] / t["se"] for t in exact if t["term"] in given]
    table = pd.DataFrame(held, columns=list(truth), dtype=float)
    width = float(np.median(widths)) if widths else np.nan
    offered = float(table.notna().to_numpy().mean())
    return Coverage(float(table.stack().mean()), offered, width, table.mean().to_dict(), nulls)

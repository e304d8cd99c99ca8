"""Every analysis still gives the results in recorded.json. All rows are generated.

Whoever changes a result on purpose raises `RULES`, and records them again with
`python -m tests.analyses.test_recorded`.
"""

import json
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_secure.analyses.pooled import run_pooled
from flower_secure.analyses.statistics import Question, figures_of, of_question
from flower_secure.tables.schema import load_schema
from flower_secure.tables.sites import read_sites
from tests.studies import load, pooled, write_study

RECORD = Path(__file__).with_name("recorded.json")
SCHEMA = """
format = 1
columns = [
    { name = "id", type = "unused", tier = "identifier" },
    { name = "arm", type = "category", categories = ["A", "B"], shares = [0.6, 0.4] },
    { name = "ward", type = "category", categories = ["east", "west", "annex"] },
    { name = "died", type = "category", categories = ["no", "yes"] },
    { name = "age", type = "number", range = [18, 100], centre = 60, spread = 12 },
    { name = "crp", type = "number", range = [0, 30], centre = 5, spread = 3, missing_share = 0.1 },
    { name = "years", type = "number", range = [0, 12] },
    { name = "visits", type = "number", range = [0, 15], centre = 2, spread = 2 },
]
"""
TERMS = {"covariates": ["age", "crp", "arm"]}
ODDS = {"kind": "regression", "outcome": "died", **TERMS}
RATES = ODDS | {"family": "poisson", "outcome": "visits", "exposure": "years"}
CURVES = {"kind": "survival", "time": "years", "event": "died", "horizon": 4, "by": "arm"}
CURVES |= {"rows": "first"}
RISK = {"kind": "prediction", "outcome": "died", "covariates": ["age", "crp", "arm", "ward"]}
ANALYSES = [
    {"kind": "describe", "by": "arm", "columns": ["age", "crp", "ward"], "rows": "first"},
    ODDS | {"reference": {"arm": "B"}},
    ODDS | {"family": "linear", "outcome": "visits"},
    RATES,
    CURVES | TERMS,
    RISK,
    RISK | {"covariates": ["age"], "curves": True, "held-out": 0},
]
EXACT_ONLY = [
    ODDS | {"site-effects": True},
    ODDS | {"family": "linear", "outcome": "visits", "site-effects": True, "robust": True},
    RATES | {"site-effects": True},
    CURVES | TERMS | {"strata": "site"},
]
CASES = [f"{what} {how} {ids}" for what in ("study", "stats") for how in ("exact", "noised")
         for ids in ("ids", "rows")]  # fmt: skip


def visits(count=2400):
    rng = np.random.default_rng(0)
    age, arm = rng.normal(60, 12, count).round(), rng.random(count) < 0.4
    risk = np.exp(0.04 * (age - 60) + 0.5 * arm)
    death, lost = rng.exponential(6 / risk), rng.uniform(0, 12, count)
    years = np.ceil(2 * np.minimum(death, lost)) / 2
    return pd.DataFrame(
        {
            "id": np.minimum(np.arange(count), rng.integers(0, 4 * count, count)),
            "arm": np.where(arm, "B", "A"),
            "ward": rng.choice(["east", "west", "annex"], count, p=[0.6, 0.397, 0.003]),
            "died": np.where(rng.random(count) < 0.02, None, np.where(death < lost, "yes", "no")),
            "age": age,
            "crp": np.where(rng.random(count) < 0.1, np.nan, rng.lognormal(1.5, 0.6, count)),
            "years": years,
            "visits": rng.poisson(0.5 * years * risk),
        }
    ).round(1)


def results(folder, case):
    what, how, ids = case.split()
    is_exact, top = how == "exact", 'patient_column = "id"\n' * (ids == "ids")
    frame = visits() if ids == "ids" else visits().assign(id=lambda rows: rows.index)
    (folder / "schema.toml").write_text(f'label = "died"\n{top}{SCHEMA}')
    keys = {"schema": "schema.toml", "epsilon": "exact" if is_exact else 12.0}
    keys |= {"patient_column": "id"} if top else {}
    if what == "stats":
        schema = load_schema(folder / "schema.toml")
        sites = read_sites(write_study(folder, frame, **keys)[1], schema)
        question = Question(by="arm", bins=3, epsilon=None if is_exact else 2.0, exact=is_exact)
        study = of_question(question, schema)
        return {"statistics": figures_of(study, run_pooled(study, sites, np.random.default_rng(0)))}
    analyses = ANALYSES + EXACT_ONLY * is_exact
    study, sites = load(folder, frame, *analyses, include={"age": ">=35"}, **keys)
    # Each analysis is recorded with all its digits, whatever the others are.
    study.overlap = None
    found = pooled(study, sites)
    assert not any(each.error for each in found.values())
    return {
        name: [each.data, each.methods, each.warnings, each.excluded]
        for name, each in found.items()
    }


def summary(result):
    """Give a result's numbers in order, and a checksum of its keys and texts."""
    numbers = []

    def note(text):
        numbers.append(float(f"{float(text):.12g}"))

    rest = json.loads(json.dumps(result), parse_float=note, parse_int=note)
    return {"texts": zlib.crc32(json.dumps(rest).encode()), "numbers": numbers}


recorded = cache(lambda: json.loads(RECORD.read_text()))


@pytest.mark.parametrize("case", CASES)
def test_the_results_are_the_recorded_ones(tmp_path, case):
    found = {name: summary(result) for name, result in results(tmp_path, case).items()}
    assert found.keys() == recorded()[case].keys()
    # Under DP a site cuts its factors to seven digits, which can magnify the last bit of a sum.
    tolerance = 1e-9 if "exact" in case else 1e-6
    for name, then in recorded()[case].items():
        assert found[name]["texts"] == then["texts"], name
        assert found[name]["numbers"] == pytest.approx(then["numbers"], tolerance, tolerance), name


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record = {
            case: {name: summary(each) for name, each in results(Path(scratch), case).items()}
            for case in CASES
        }
    RECORD.write_text(json.dumps(record, separators=",:").replace("]},", "]},\n") + "\n")

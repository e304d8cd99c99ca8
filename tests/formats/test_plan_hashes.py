"""Plans keep the hashes that release 0.1.0 gave them, by which approvals and records know them."""

from pathlib import Path

import pytest
from pydantic import create_model

from flower_secure.analyses.registry import KINDS
from flower_secure.analyses.study.plan import PlannedAnalysis, StudyPlan
from flower_secure.analyses.study.study import Study
from flower_secure.tables.schema import parse_schema

SCHEMA = """
format = 1
decimal = "."
label = "died"
columns = [
    { name = "mrn", type = "unused", tier = "identifier" },
    { name = "ward", type = "unused" },
    { name = "seen", type = "unused" },
    { name = "left", type = "unused" },
    { name = "âge", type = "number", range = [0, 110] },
    { name = "days", type = "number", range = [0, 900] },
    { name = "arm", type = "category", categories = ["1", "2", "3"] },
    { name = "died", type = "category", categories = ["no", "yes"] },
]
"""
BARE = [
    {"kind": "describe"},
    {"kind": "regression", "outcome": "died", "covariates": ["âge"]},
    {"kind": "survival", "time": "days", "event": "died", "horizon": 365},
    {"kind": "prediction", "outcome": "died"},
]
FULL = [
    {"kind": "describe", "reference": 2, "by": "arm", "columns": ["âge"], "share": 0.1},
    BARE[1]
    | {"robust": True, "family": "poisson", "positive": "yes", "exposure": "days"}
    | {"covariates": ["arm"], "reference": {"arm": 2}, "site-effects": True},
    BARE[2]
    | {"time": {"to": "left", "from": "seen"}, "horizon": 1e-5, "positive": ["yes"], "by": "arm"}
    | {"covariates": ["arm"], "reference": {"arm": "2"}, "strata": "site"},
    BARE[3] | {"curves": True, "held-out": 0, "covariates": ["âge"], "positive": ["yes"]},
]
TOP = {"title": "Étude", "schema": "s.toml", "site-column": "ward", "patient-column": "mrn"}
TOP |= {"sites": 3, "delta": 1e-7, "noise": "local", "colluders": 2, "aggregation": "paillier"}
TOP |= {"min-cell": 5, "encoding": "cp1252", "date-format": "%d/%m/%Y"}
TOP |= {"include": {"âge": ">=18", "arm": [1, 2]}}
# A plan's own keys, its analyses, and the start of its hash and of its job's.
PLANS = [
    ({"epsilon": 1}, BARE, "6e30631a74624efa", "e6363553a18a5bd4"),
    ({"epsilon": "exact"}, BARE[:1], "40f19b302bac2e88", "72563f09c06efe27"),
    ({"epsilon": 0.5, **TOP}, BARE, "9f064090fb035714", "c58d2c229d40ea32"),
    ({"epsilon": "exact", **TOP}, FULL, "2611d1fcb5cbacf6", "0e4a95bf93308fe7"),
]


def hashes(keys, analyses, model=StudyPlan):
    named = [{**each, "name": f"a{at}"} for at, each in enumerate(analyses)]
    plan = model.model_validate({"format": 1, **keys, "analysis": named})
    study = Study(plan, parse_schema(SCHEMA, Path("s.toml")))
    return plan.digest.hex()[:16], study.job.hex()[:16]


@pytest.fixture
def later_plan(monkeypatch):
    """Give every table of a plan a new key, and some old keys other defaults."""
    for name in {each["kind"] for each in BARE}:
        changed = {"robust": (bool, True)} if name == "regression" else {}
        later = create_model("Later", __base__=KINDS[name].options_type, later=(int, 1), **changed)
        monkeypatch.setattr(KINDS[name], "options_type", later)
    analysis = create_model("Later", __base__=PlannedAnalysis, heading=(str, ""))
    keys = {"members": (list[str], []), "title": (str, "A study")}
    return create_model("Later", __base__=StudyPlan, analysis=tuple[analysis, ...], **keys)


@pytest.mark.parametrize("sample", PLANS)
def test_a_plan_has_the_hashes_that_it_had(sample):
    assert hashes(*sample[:2]) == sample[2:]


@pytest.mark.parametrize("sample", PLANS)
def test_new_keys_and_new_defaults_change_no_hash(sample, later_plan):
    assert hashes(*sample[:2], later_plan) == sample[2:]


@pytest.mark.parametrize(
    ("top", "own"),
    [({"members": ["north"]}, {}), ({}, {"heading": "Table 1"}), ({}, {"later": 10})],
)
def test_a_new_key_is_hashed_once_it_is_set(later_plan, top, own):
    keys, (analysis,), *before = PLANS[1]
    assert not {*hashes(keys | top, [analysis | own], later_plan)} & {*before}
